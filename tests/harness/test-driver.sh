#!/bin/bash
# What `make check` makes of a test, through the real Makefile, TAP driver and wrapper.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

specimen=\$top_builddir/tests/harness/specimen
tap=". \"\$top_srcdir/tests/harness/tap.sh\""
ulimit -c 0

# check_gives STATUS RESULT CODE: runs `make check` on one test, a script made of CODE.
check_gives() {
	local here

	# Automake would make a folder in the build tree for an absolute path.
	here=$(realpath --relative-to="$top_builddir" .)
	printf '#!/bin/bash\n%s\n' "$3" >probe.sh
	chmod +x probe.sh
	run env -u MAKEFLAGS -u MFLAGS make -C "$top_builddir" check-TESTS AM_COLOR_TESTS=no \
		TESTS="$here/probe.sh" TEST_SUITE_LOG="$here/suite.log"
	assert_status "$1"
	assert_output "^$2: .*probe.sh"
}

test_pass() {
	check_gives 0 PASS "\"$specimen\" -t passes"
}

test_expected_failure() {
	check_gives 0 PASS "\"$specimen\" -r known.broken.bug"
}

test_failed_assertion() {
	check_gives 2 FAIL "\"$specimen\" -t assertion"
}

test_crash() {
	check_gives 2 FAIL "\"$specimen\" -t crashes"
}

test_hang() {
	check_gives 2 FAIL "\"$specimen\" -t hangs"
}

test_failure_after_the_last_result() {
	check_gives 2 ERROR "\"$specimen\" -t passes; exit 1"
}

test_program_skipped_as_a_whole() {
	run env SPECIMEN_SKIP='no card' "$top_builddir/tests/harness/specimen"
	assert_status 4
	assert_output '^1\.\.0 # SKIP no card$'
	check_gives 0 SKIP "SPECIMEN_SKIP='no card' \"$specimen\""
}

test_shell_case_fails() {
	for body in 'false; true' 'assert_eq 1 2' 'run false; assert_status 0' \
		'run echo a; assert_output b' 'run echo a; refute_output a' \
		'tap_timeout=0.05 run sleep inf; assert_status 0'; do
		check_gives 2 FAIL "$tap; test_it() { $body; }; tap_main"
	done
}

test_shell_skips() {
	check_gives 0 SKIP "$tap; test_it() { skip why; false; }; tap_main"
	check_gives 0 SKIP "$tap; tap_skip_all why"
}

tap_main "$@"
