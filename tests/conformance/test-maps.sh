#!/bin/bash
# Maps give the recorded answers.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

replay=$top_builddir/tests/conformance/replay-maps
traces=$top_srcdir/tests/conformance/map-traces.txt

test_traces() {
	run "$replay" "$traces"
	assert_status 0
	assert_output '^embedded: 120 cases passed'
	assert_output '^remote: 120 cases passed'
}

tap_main "$@"
