#!/bin/bash
# The benchmark's own cases run, and notice an item that is not theirs. No timing is judged.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

bench=$top_builddir/tools/bench
stagectl=$top_builddir/tools/stagectl/stagectl

# assert_runs PROGRAM CASE ITEMS FIGURE: it prints FIGURE, and has moved at least ITEMS.
assert_runs() {
	run "$bench/$1" "$2" --items "$3"
	assert_status 0
	assert_output "^\{.*\"$4\": [0-9].*\}$"
	[[ $output =~ \"items\":\ ([0-9]+) ]]
	[ "${BASH_REMATCH[1]}" -ge "$3" ] || fail "it moved fewer than $3 items"
}

test_streams() {
	for name in batches {,threads_}{rings,posted,blocking} rings_taking standalone one_producer \
		eight_producers {whole,copied}_64k; do
		assert_runs ours "$name" 3000 items_per_s
	done
}

test_large_items() {
	assert_runs ours copied_4m 8 bytes_per_s
	assert_runs ours whole_32m 2 bytes_per_s
	assert_runs ours copied_32m 2 bytes_per_s
}

test_low_rates() {
	assert_runs ours low_rate 20 cpu_us
	assert_runs ours low_rate_no_spin 20 cpu_us
}

test_latencies() {
	for name in latency_{busy,asleep,blocking}; do
		assert_runs ours "$name" 100 p99_us
	done
}

test_crowds() {
	assert_runs ours keys_100k 1000 bytes_each
	assert_runs ours waiters_5k 1000 bytes_each
}

test_neighbour() {
	assert_runs ours neighbour_ordered 20000 worst_late_ms
}

test_snapshots() {
	export STAGE_BENCH_FOLDER=.
	for name in save restore disk_{write,read}; do
		assert_runs ours "$name" 4 bytes_per_s
	done
}

test_limits() {
	assert_runs limits bare_ring 100 items_per_s
	assert_runs limits condvar 3000 items_per_s
}

test_runs_against_the_clock() {
	run "$bench/ours" rings --seconds 0.01 --one-cpu --crowded
	assert_status 0
	assert_output '"items_per_s": [1-9]'
	run "$bench/ours" idle --seconds 0.01
	assert_status 0
	assert_output '"cpu_percent": [0-9].*"resident_mib": [1-9]'
}

# assert_notices FILE MESSAGE: a run that would otherwise go on is given FILE under the key -1.
assert_notices() {
	"$bench/ours" one_producer --seconds 60 >out 2>&1 &
	# The run may end before it has answered.
	run "$stagectl" put --wait --timeout 60 --endpoint "bench-$!" -- items -1 "$1"
	! wait $! || fail "the run succeeded"
	assert_eq "bench: $2" "$(head -n 1 out)"
}

test_notices_the_wrong_size() {
	head -c 63 /dev/zero >item
	assert_notices item 'an item arrived with the wrong size'
}

test_notices_the_wrong_key() {
	head -c 64 /dev/zero >item
	assert_notices item 'an item arrived damaged, or under the wrong key'
}

test_bad_usage() {
	for arguments in '' bogus 'idle idle' 'idle --seconds 0' 'idle --items x'; do
		read -ra words <<<"$arguments"
		run "$bench/ours" "${words[@]}"
		assert_status 2
		assert_output '^usage:'
	done
}

tap_main "$@"
