#!/bin/bash
# The verdicts that the harness gives to the cases of specimen.c.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

specimen=$top_builddir/tests/harness/specimen
ulimit -c 0

passes() {
	run "$specimen" -r "$1"
	assert_status 0
	assert_output "^ok 1 $1${2-}\$"
}

fails() {
	run "$specimen" -r "$1"
	assert_status 1
	assert_output "^not ok 1 $1${2-}\$"
}

assert_steps() {
	assert_eq "$1" "$(sed -n 's/^# step //p' <<<"$output" | xargs)"
}

assert_child_is_gone() {
	assert_output '^# child [0-9]+$'
	[ ! -e "/proc/$(sed -n 's/^# child //p' <<<"$output")" ] || fail 'the child lives on'
}

lists() {
	run "$specimen" -l "${@:2}"
	assert_status 0
	assert_eq "$1" "$(xargs <<<"$output")"
}

test_tap_output() {
	run "$specimen" -t passes -t assertion -t skips
	assert_status 1
	assert_eq 'TAP version 13
1..3
ok 1 global.passes
not ok 2 global.assertion
ok 3 global.skips # SKIP no card' "$(grep -v '^# ' <<<"$output")"
}

test_block_waits_for_a_failure() {
	passes global.passes
	refute_output 'block ran'
}

test_assertion_stops() {
	fails global.assertion
	assert_output '^# .*specimen.c:[0-9]+: expected 42 \(42\) == answer \(41\)$'
	assert_output 'block ran'
	refute_output 'carried on'
}

test_expectation_carries_on() {
	fails global.expectation
	assert_output '-1 \(-1\) == UINT64_MAX \(18446744073709551615\)$'
	assert_output 'block ran'
	assert_output 'carried on'
}

test_every_check_can_fail() {
	fails global.every_check_fails
	assert_eq 14 "$(grep -c ': expected ' <<<"$output")"
}

test_assertion_outside_the_body() {
	for place in helper thread child; do
		fails "global.in_$place"
		refute_output 'carried on|timed out'
	done
}

test_crash() {
	fails global.crashes
}

test_hang_and_timeout_scale() {
	STAGE_TEST_TIMEOUT_SCALE='' fails global.hangs
	assert_output 'timed out after 0.05 s'
	STAGE_TEST_TIMEOUT_SCALE=2 fails global.hangs
	assert_output 'timed out after 0.1 s'
	run env STAGE_TEST_TIMEOUT_SCALE=soon "$specimen" -t passes
	assert_status 1
	assert_output '^Bail out! STAGE_TEST_TIMEOUT_SCALE'
}

test_bad_exits() {
	fails global.exits_early
	assert_output 'exited early with status 0'
	fails global.fails_at_exit
	assert_output 'finished, but exited with status 23'
}

test_no_child_outlives_its_case() {
	passes global.leaves_child
	assert_child_is_gone
	run "$specimen" -t interrupts_runner
	assert_status 1
	assert_output '^Bail out! interrupted'
	assert_child_is_gone
}

test_output_cannot_forge_tap() {
	passes global.prints_tap
	refute_output '^(not ok|Bail)'
	assert_output '^# no newline$'
	assert_eq 20000 "$(grep -c '^# more than a pipe holds$' <<<"$output")"
}

test_skip() {
	passes global.skips ' # SKIP no card'
	refute_output 'carried on'
	fails global.fails_then_skips
}

test_signals() {
	passes global.right_signal
	fails global.wrong_signal
	assert_output 'killed by signal 6'
	fails global.no_signal
	assert_output 'did not die of signal 11'
}

test_teardown_follows_a_finished_setup_once() {
	passes steps.clean.run
	assert_steps 'setup0 body1 teardown2'
	passes steps.body_forks.run
	assert_steps 'setup0 body1 teardown2'
	fails steps.body_asserts.run
	assert_steps 'setup0 body1 teardown2'
	fails steps.teardown_asserts.run
	assert_steps 'setup0 body1 teardown2'
	fails steps.setup_expects.run
	assert_steps 'setup0 teardown1'
}

test_no_teardown_after_an_unfinished_setup() {
	fails steps.setup_asserts.run
	assert_steps setup0
	passes steps.setup_skips.run ' # SKIP in setup'
	assert_steps setup0
}

test_parent_teardown() {
	passes outside.aborts
	assert_steps outside
	fails outside.killed
	assert_steps outside
	fails outside.spoils
	assert_steps outside
}

test_xfail() {
	passes known.broken.bug ' # XFAIL .*'
	fails known.mended.bug ' # XPASS .*'
	fails known.unmarked.bug
	fails known.broken.stall
}

test_selection() {
	lists 'known.broken.bug known.mended.bug known.unmarked.bug' -t bug
	lists 'known.mended.bug known.mended.stall' -v mended
	lists 'outside.aborts outside.killed' -f outside -T spoils
	lists 'known.unmarked.bug' -t bug -V broken -V mended
	lists 'global.passes' -t passes -t bug -F known
	lists 'global.passes steps.clean.run' -r steps.clean.run -r global.passes
}

test_bad_command_lines() {
	run "$specimen" -r no.such.case
	assert_status 1
	assert_output '^Bail out! no case'
	for argument in -x stray; do
		run "$specimen" "$argument"
		assert_status 1
		assert_output '^usage:'
	done
	run "$specimen" -h
	assert_status 0
	assert_output '^usage:'
}

# Each of these exists only in a build that has its sanitizer.
if [[ ${SANITIZER_CFLAGS-} == *address* ]]; then
	test_leak() {
		fails global.leaks
		assert_output LeakSanitizer
	}
fi

if [[ ${SANITIZER_CFLAGS-} == *undefined* ]]; then
	test_undefined_behaviour_in_a_child() {
		fails global.child_overflows
		assert_output 'signed integer overflow'
	}
fi

if [[ ${SANITIZER_CFLAGS-} == *thread* ]]; then
	test_race_in_a_child() {
		fails global.child_races
		assert_output 'data race'
	}
fi

tap_main "$@"
