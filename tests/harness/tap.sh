# shellcheck shell=bash
# TAP for tests of command-line programs. A test script looks like this:
#
#	#!/bin/bash
#	# shellcheck source=tests/harness/tap.sh
#	. "${top_srcdir:-.}/tests/harness/tap.sh"
#
#	test_refuses_bad_usage() {
#		run "$top_builddir/tools/stagectl" --bogus
#		assert_status 2
#		assert_output 'usage:'
#	}
#
#	tap_main "$@"
#
# Each test_* function is a case. It runs in a subshell under `set -e`, in an empty folder of its
# own, and its background jobs are killed when it ends. Arguments name the cases to run.

top_srcdir=$(cd "${top_srcdir:-.}" && pwd)
top_builddir=$(cd "${top_builddir:-.}" && pwd)

# run COMMAND...: sets $status, and $output to what it wrote on stdout and stderr. A command
# that hangs is killed with its children, and gives status 124.
run() {
	local limit

	limit=$(awk "BEGIN { print ${tap_timeout:-60} * ${STAGE_TEST_TIMEOUT_SCALE:-1} }")
	status=0
	timeout --kill-after=5 "$limit" "$@" >"$tap_dir/output" 2>&1 || status=$?
	output=$(tr -d '\0' <"$tap_dir/output")
	tap_command=$*
}

fail() {
	echo "$*"
	[ -z "${tap_command-}" ] || printf '$ %s\n%s\n' "$tap_command" "$output"
	exit 1
}

skip() {
	echo "$*" >"$tap_dir/skip"
	exit 0
}

assert_eq() {
	[ "$1" = "$2" ] || fail "expected '$1', saw '$2'"
}

assert_status() {
	[ "$1" = "$status" ] || fail "expected status $1, saw $status"
}

# assert_output REGEX, refute_output REGEX: some line of $output matches, or none does.
assert_output() {
	grep -Eq -- "$1" <<<"$output" || fail "no line matches '$1'"
}

refute_output() {
	! grep -E -- "$1" <<<"$output" || fail "a line matches '$1'"
}

tap_skip_all() {
	printf 'TAP version 13\n1..0 # SKIP %s\n' "$*"
	exit 4
}

# Not to be called as a condition, where bash would ignore `set -e`.
tap_run_case() (
	set -eE
	trap 'echo "failed with status $?: $BASH_COMMAND" >&2' ERR
	trap 'kill -KILL $(jobs -pr) 2>/dev/null || :' EXIT
	mkdir "$tap_dir/work"
	cd "$tap_dir/work"
	"test_$1"
)

# The last command of a script, since its status is the script's.
tap_main() {
	local cases=("$@") name number=0 failed=0 result

	set +e
	[ $# -gt 0 ] || mapfile -t cases < <(compgen -A function test_ | sed 's/^test_//')
	if [ ${#cases[@]} -eq 0 ]; then
		echo 'Bail out! no test_* function'
		exit 1
	fi
	printf 'TAP version 13\n1..%d\n' ${#cases[@]}
	for name in "${cases[@]}"; do
		number=$((number + 1))
		tap_dir=$(mktemp -d) || exit 1
		tap_run_case "$name" </dev/null >"$tap_dir/log" 2>&1
		result=$?
		awk '{ print "# " $0 }' "$tap_dir/log"
		if [ "$result" -ne 0 ]; then
			echo "not ok $number $name"
			failed=1
		elif [ -e "$tap_dir/skip" ]; then
			echo "ok $number $name # SKIP $(head -n 1 "$tap_dir/skip")"
		else
			echo "ok $number $name"
		fi
		rm -rf "$tap_dir"
	done
	return "$failed"
}
