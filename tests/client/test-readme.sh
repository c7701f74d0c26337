#!/bin/bash
# The README's C program, built and run as written.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

test_program_prints_what_it_was_sent() {
	run "$top_builddir/tests/client/readme"
	assert_status 0
	assert_eq 'key 7 ends with 2.5' "$output"
}

test_program_ends_when_its_child_dies() {
	run "$top_builddir/tests/client/readme-dying"
	assert_status 1
}

tap_main "$@"
