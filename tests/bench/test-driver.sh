#!/bin/bash
# The benchmark's driver, on a build folder whose programs only recite figures.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

python=$(python3 -c 'import sys; sys.version_info >= (3, 11) and print(sys.executable)')
[ -n "$python" ] || tap_skip_all "the driver needs Python 3.11 or later"

# recites PROGRAM CASE METRIC VALUE...: each run of it gives the next value, and then it fails.
recites() {
	local program=build/tools/bench/$1

	mkdir -p "${program%/*}"
	printf "{\"$3\": %s, \"p99_us\": 77}\n" "${@:4}" >"$2.lines"
	cat >"$program" <<-EOF
		#!/bin/bash
		cd '$PWD' && echo "\$1" >>calls
		sed -n "\$(grep -cx "\$1" calls)p" "\$1.lines" | grep . && exit
		echo 'bench: an item was lost' >&2
		exit 1
	EOF
	chmod +x "$program"
}

# No real server or framework is within its reach.
driver() {
	: >calls
	mkdir -p bin
	ln -sf "$(type -P sed)" "$(type -P grep)" "$(type -P sleep)" bin
	run env PATH="$PWD/bin" XDG_CACHE_HOME="$PWD" STAGE_PYTHON=absent BENCH_JSON=run.json \
		"$python" -B "$top_srcdir/tools/bench/bench.py" --build build "$@"
}

# assert_json VALUE KEY...: what run.json has under those keys.
assert_json() {
	assert_eq "$1" "$("$python" -c 'import functools, json, sys
print(json.dumps(functools.reduce(dict.get, sys.argv[1:], json.load(sys.stdin))))' \
		"${@:2}" <run.json)"
}

test_alternates_and_takes_the_ratio_of_medians() {
	recites ours threads_batched items_per_s 9e6 1e6 6e6 8e6 5e6
	recites ours threads_blocking items_per_s 1e6 1e6 1e6 1e6 1e6
	recites limits condvar items_per_s 3e6 2e6 1e6 2e6 50e6
	driver threads_
	assert_status 0
	assert_eq "$(printf 'threads_blocking threads_batched condvar %.0s' {1..5})" \
		"$(tr '\n' ' ' <calls)"
	assert_json '{"threads_batched_vs_condvar": 3.0, "threads_blocking_vs_condvar": 0.5}' ratios
	assert_json '[0.1, 6.0]' ranges threads_batched_vs_condvar
	assert_json 50000000.0 sides condvar items_per_s most
	assert_output 'batched_vs_condvar +\| 6.00 M/s \(1.00-9.00\) .*\| 3.00 .*\| 2 +\| met'
	assert_output 'blocking_vs_condvar .*\| 0.500 .*\| 1 +\| short'
}

test_less_latency_is_better() {
	recites ours latency_asleep p50_us 10
	recites limits wake p50_us 8
	driver --rounds 1 asleep
	assert_json '{"latency_asleep_vs_wake": 0.8}' ratios
	assert_output '10.0 µs .*p99 77.0 .*met'
}

test_the_faster_peer_counts_and_its_server_ends() {
	recites ours zero_copy_64k items_per_s 12
	recites peers/iceoryx polling_64k items_per_s 2
	recites peers/iceoryx waitset_64k items_per_s 3
	mkdir bin
	cat >bin/iox-roudi <<-EOF
		#!/bin/bash
		[ \$1 = -c ] && echo \$\$ >>'$PWD/pid' && echo RouDi is ready for clients && exec sleep 60
	EOF
	chmod +x bin/iox-roudi
	driver --rounds 1 64k_vs_iceoryx
	assert_json '{"zero_copy_64k_vs_iceoryx": 4.0}' ratios
	assert_eq 1 "$(wc -l <pid)"
	[ ! -e "/proc/$(<pid)" ] || fail "the server still runs"
}

test_missing_peers_are_reported() {
	recites ours processes_batched items_per_s 8
	recites ours standalone_batched items_per_s 8
	recites peers/redis stream_64 items_per_s 1
	recites limits condvar items_per_s 2
	driver --rounds 1 processes_batched_vs_{condvar,zeromq} redis ucx
	assert_status 0
	assert_json '{"processes_batched_vs_condvar": 4.0}' ratios
	assert_json '"tools/bench/peers/zeromq is not built"' missing processes_batched_vs_zeromq
	assert_json '"redis-server is not installed"' missing standalone_batched_vs_redis
	assert_output 'hosts_1m_vs_ucx .*\| missing'
}

test_a_failure_of_ours_fails_the_run() {
	recites ours threads_batched items_per_s 8
	recites limits condvar items_per_s 2 2
	driver --rounds 2 threads_batched_vs
	assert_status 1
	assert_output 'threads_batched: bench: an item was lost'
	assert_json '{}' ratios
}

test_merges_runs_into_the_docs() {
	recites limits condvar items_per_s 2
	for rate in 18 2 6; do
		recites ours threads_batched items_per_s $rate
		driver --rounds 1 threads_batched_vs
		mv run.json $rate.json
	done
	cp "$top_srcdir/docs/performance.md" page.md
	chmod +w page.md
	driver --merge {18,2,6}.json --docs page.md
	assert_status 0
	assert_json '{"threads_batched_vs_condvar": 3.0}' ratios
	assert_eq 1 "$(grep -c '_vs_condvar .*| 3.00 (1.00-9.00) | 2 *| met' page.md)"
	assert_eq "$(grep '^#' "$top_srcdir/docs/performance.md")" "$(grep '^#' page.md)"
	"$python" -c 'import xml.dom.minidom as dom; dom.parse("page.svg")'
	grep -q '>3.00<' page.svg
}

test_an_unknown_name_is_refused() {
	driver bogus
	assert_status 2
	assert_output 'no ratio, figure or side is called "bogus"'
}

tap_main "$@"
