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

test_alternates_and_takes_the_median_of_the_rounds() {
	recites ours rings items_per_s 9e6 1.2e6 6e6 8e6 5e6
	recites peers/zeromq zeromq items_per_s 1e6 1e6 1e6 1e6 1e6
	recites peers/boost spsc items_per_s 30e6 12e6 1e6 12e6 50e6
	driver ring_vs_
	assert_status 0
	assert_eq "$(printf 'zeromq spsc rings %.0s' {1..5})" "$(tr '\n' ' ' <calls)"
	assert_json '{"ring_vs_spsc": 0.3, "ring_vs_zeromq": 6.0}' ratios
	assert_json '[0.1, 6.0]' ranges ring_vs_spsc
	assert_json 50000000.0 sides spsc items_per_s most
	assert_output 'ring_vs_zeromq +\| 6.00 M/s \(1.20-9.00\) .*\| 6.00 .*\| 4 +\| met'
	assert_output 'ring_vs_spsc .*\| 0.300 .*\| 1 +\| short'
}

test_less_latency_is_better() {
	recites ours latency_asleep p50_us 10
	recites limits wake p50_us 8
	driver --rounds 1 asleep
	assert_json '{"latency_asleep_vs_wake": 0.8}' ratios
	assert_output '10.0 µs .*p99 77.0 .*met'
}

test_the_faster_peer_counts() {
	recites hosts ours bytes_per_s 12
	recites hosts ucx bytes_per_s 2
	recites hosts ucx-tuned bytes_per_s 3
	driver --rounds 1 1m_vs_ucx
	assert_json '{"hosts_1m_vs_ucx": 4.0}' ratios
}

test_a_peers_server_ends() {
	recites ours standalone items_per_s 12
	recites peers/redis redis items_per_s 3
	mkdir bin
	cat >bin/redis-server <<-EOF
		#!/bin/bash
		[ \$1 = --port ] && echo \$\$ >>'$PWD/pid' && echo Ready to accept connections && exec sleep 60
	EOF
	chmod +x bin/redis-server
	driver --rounds 1 _vs_redis
	assert_json '{"standalone_vs_redis": 4.0}' ratios
	assert_eq 1 "$(wc -l <pid)"
	[ ! -e "/proc/$(<pid)" ] || fail "the server still runs"
}

test_missing_peers_are_reported() {
	recites ours rings items_per_s 8
	recites ours standalone items_per_s 8
	recites peers/redis redis items_per_s 1
	recites peers/boost spsc items_per_s 2
	driver --rounds 1 ring_vs_ _vs_redis ucx
	assert_status 0
	assert_json 4.0 ratios ring_vs_spsc
	assert_json '"tools/bench/peers/zeromq is not built"' missing ring_vs_zeromq
	assert_json '"redis-server is not installed"' missing standalone_vs_redis
	assert_output 'hosts_1m_vs_ucx .*\| missing'
}

test_a_failure_of_ours_fails_the_run() {
	recites ours threads_posted items_per_s 8
	recites limits condvar items_per_s 2 2
	driver --rounds 2 _vs_condvar
	assert_status 1
	assert_output 'threads_posted: bench: an item was lost'
	assert_json '{}' ratios
}

test_merges_runs_into_the_docs() {
	recites limits condvar items_per_s 2
	for rate in 18 2 6; do
		recites ours threads_posted items_per_s $rate
		driver --rounds 1 _vs_condvar
		mv run.json $rate.json
	done
	cp "$top_srcdir/docs/performance.md" page.md
	chmod +w page.md
	driver --merge {18,2,6}.json --docs page.md
	assert_status 0
	assert_json '{"threads_blocking_vs_condvar": 3.0}' ratios
	assert_eq 1 "$(grep -c '_vs_condvar .*| 3.00 (1.00-9.00) | 1 *| met' page.md)"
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
