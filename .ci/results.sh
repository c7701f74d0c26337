# shellcheck shell=bash
# Runs the stages of .ci/run and counts their results.

work=$PWD/.build/ci
declare -A queued
last_queued=
passed=0
failed=0
skipped=0
failures=()

add_failure() {
	failed=$((failed + 1))
	failures+=("$1")
}

# timed NAME COMMAND...
timed() {
	local start=$SECONDS status=0

	echo "==== $1"
	"${@:2}" || status=$?
	echo "==== $1: status $status after $((SECONDS - start)) s, at $SECONDS s" |
		tee -a "$work/times"
	return "$status"
}

# step NAME COMMAND...: prepares for later stages, and counts only if it fails.
step() {
	timed "$@" || add_failure "$1"
}

# check NAME COMMAND...: counts as one result.
check() {
	if "${@:2}"; then
		passed=$((passed + 1))
	else
		add_failure "$1"
	fi
}

# may_skip LINE: only tests that need a real card may.
may_skip() {
	[[ $1 == 'SKIP: tests/gpu/'* || $1 == 'SKIP: tests/python/'*'needs a real GPU' ]]
}

# count_results SUITE: adds up the lines that Automake's TAP driver printed.
count_results() {
	local line

	while read -r line; do
		if [[ $line == PASS:* || $line == XFAIL:* ]]; then
			passed=$((passed + 1))
		elif may_skip "$line"; then
			skipped=$((skipped + 1))
		else
			add_failure "$1: $line"
		fi
	done < <(grep -aE '^(X?PASS|X?FAIL|SKIP|ERROR): ' "$work/$1.out")
}

# without_passes NAME COMMAND...: keeps all of its output, and shows what is news.
without_passes() {
	"${@:2}" 2>&1 | tee "$work/$1.out" | grep -av --line-buffered '^PASS: '
	return "${PIPESTATUS[0]}"
}

# suite NAME FOLDER COMMAND...: COMMAND runs `make -O check` in FOLDER, or somewhere below it.
# distcheck removes its build, so the results are read from the output.
suite() {
	local status=0 passed_before=$passed failed_before=$failed

	STAGE_TEST_TIMES=$work/$1.times timed "$1" without_passes "$1" "${@:3}" || status=$?
	count_results "$1"
	if [ "$failed" -ne "$failed_before" ]; then
		find "$2" -name test-suite.log -exec grep -ahEv '^(PASS: |ok )' {} +
	elif [ "$status" -ne 0 ]; then
		add_failure "$1: make failed"
	elif [ "$passed" -eq "$passed_before" ]; then
		add_failure "$1: no test ran"
	fi
}

# tap_script SCRIPT FOLDER: runs it as `make check` would, with its log in FOLDER.
tap_script() {
	mkdir -p "$2" && build-aux/tap-driver.sh --test-name "$1" --log-file "$2/test-suite.log" \
		--trs-file "$2/results" -- "$1"
}

# queue NAME COMMAND...: runs it in the background after the job in $last_queued, with the
# processor time that the tests leave over.
queue() {
	(
		chrt --idle --pid 0 "$BASHPID"
		[ -z "$last_queued" ] || tail --pid="$last_queued" -s 0.1 -f /dev/null
		timed "$@"
	) >"$work/$1.queued" 2>&1 &
	last_queued=$!
	queued[$1]=$!
}

# collect NAME: waits for it, shows its output and returns its status.
collect() {
	local status=0

	wait "${queued[$1]}" || status=$?
	cat "$work/$1.queued"
	return "$status"
}

finish() {
	echo "==== The tests that took the most processor time, in seconds"
	find "$work" -maxdepth 1 -name '*.times' -execdir awk '{ print $2 + $3, FILENAME, $4 }' {} + |
		sed 's|\./\(.*\)\.times|\1|' | sort -rn | head -n 30
	echo "==== All stages. Queued ones overlap the others."
	cat "$work/times"
	[ "$failed" -eq 0 ] || printf 'FAILED %s\n' "${failures[@]}" | uniq
	echo "$passed passed, $failed failed, $skipped skipped"
	[ "$failed" -eq 0 ]
}
