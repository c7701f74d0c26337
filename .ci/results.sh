# shellcheck shell=bash
# Runs the stages of .ci/run and counts their results.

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
	echo "==== $1: status $status after $((SECONDS - start)) s"
	return "$status"
}

# step NAME COMMAND...: prepares for later stages, and counts only if it fails.
step() {
	timed "$@" || add_failure "$1"
}

# check NAME COMMAND...: counts as one result.
check() {
	if timed "$@"; then
		passed=$((passed + 1))
	else
		add_failure "$1"
	fi
}

# may_skip TEST LOG: only tests that need a real card may.
may_skip() {
	[[ $1 == tests/gpu/* ]] ||
		{ [[ $1 == tests/python/* ]] && ! grep -Pq '^SKIP: (?!.*needs a real GPU$)' "$2"; }
}

# count_test SUITE TEST FILE: adds up one of Automake's .trs files, and shows the log of a failure.
count_test() {
	local result before=$failed log=${3%.trs}.log

	while read -r result; do
		if [[ $result == PASS || $result == XFAIL ]]; then
			passed=$((passed + 1))
		elif [[ $result == SKIP ]] && may_skip "$2" "$log"; then
			skipped=$((skipped + 1))
		else
			add_failure "$1: $2: $result"
		fi
	done < <(sed -n 's/^:test-result: *//p' "$3")
	if [ "$failed" -ne "$before" ]; then
		echo "---- $log"
		grep -Ev '^PASS: ' "$log"
	fi
}

# suite NAME FOLDER COMMAND...: COMMAND runs `make check` in the build FOLDER.
suite() {
	local name=$1 folder=$2 file status=0 passed_before=$passed failed_before=$failed

	find "$folder/tests" -name '*.trs' -delete 2>/dev/null
	timed "$name" "${@:3}" || status=$?
	while read -r file; do
		count_test "$name" "tests/${file%.trs}" "$folder/tests/$file"
	done < <(find "$folder/tests" -name '*.trs' -printf '%P\n' 2>/dev/null | sort)

	if [ "$failed" -ne "$failed_before" ]; then
		return
	elif [ "$status" -ne 0 ]; then
		add_failure "$name: the build failed"
	elif [ "$passed" -eq "$passed_before" ]; then
		add_failure "$name: no test ran"
	fi
}

finish() {
	[ "$failed" -eq 0 ] || printf 'FAILED %s\n' "${failures[@]}" | uniq
	echo "$passed passed, $failed failed, $skipped skipped"
	[ "$failed" -eq 0 ]
}
