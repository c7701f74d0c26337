#!/bin/bash
# stat, top and waits, on pipelines that parked requests hold in a known state.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# A map for each verdict.
pipeline() {
	serve
	bytes_map slow-producer --capacity 4
	bytes_map slow-consumer --capacity 1
	bytes_map out-of-order --capacity 1
	bytes_map unused
	stagectl put slow-consumer 0 x=data
	stagectl put out-of-order 5 x=data
	park 1 popitem slow-producer x=out
	park 2 put slow-consumer 1 x=data
	park 3 put out-of-order 6 x=data
	park 4 put out-of-order 7 x=data
	park 5 pop out-of-order 0 x=out
}

assert_verdicts() {
	assert_output '^slow-producer +\[\.{8}\] +0/4 .* 0% +100% +producers'
	assert_output '^slow-consumer +\[#{8}\] +1/1 .* 100% +0% +consumers'
	assert_output '^out-of-order .* 100% +100% +stalled'
	assert_output '^unused +no bound .* idle'
}

test_stat_at_intervals_names_the_slow_side() {
	pipeline
	expect 0 '^[0-9T:-]+Z ./server.sock: process' stat --interval 10ms --count 2
	assert_verdicts
	assert_eq 2 "$(grep -c '^MAP' <<<"$output")"
}

test_waits_explains_a_stall() {
	pipeline
	expect 0 "^ *$! +out-of-order +lease +0 .* absent" waits
	assert_output ' slow-consumer +put +1 .* full: no slot is free$'
	assert_output ' slow-producer +lease +next .* empty'
	assert_output '^Map "out-of-order" is stalled: every parked put is of a key that nobody wants'
	assert_output '^  Readers wait for: +0$'
	assert_output '^  Writers are parked on: +6, 7$'
	assert_output '^Map "slow-consumer" is full, and no reader waits'
	refute_output '^Map "slow-producer"'
	stagectl put out-of-order 0 x=data
	await $! 0
	expect 0 '^Map "out-of-order" is full' waits
}

test_waits_names_missing_fields_and_bytes() {
	serve
	expect 0 '^No request is parked' waits
	bytes_map m --field image:uint8 --field uint8 --memory-limit 10
	stagectl put m -4 x=data
	park 1 get m -4 --timeout 90m
	park 2 put m 2 x=data
	expect 0 ' m +get +-4 .* 1\.5h +incomplete: missing image, 1$' waits
	assert_output ' m +put +2 .* - +full: no room for 8B$'
}

known_workload() {
	serve --pool-limit 1G "$@"
	bytes_map m --capacity 2 --memory-limit 1K --ordered
	stagectl put m 1 x=data
	stagectl put m 2 x=data
	expect 3 '' put m 3 x=data --timeout 200ms
	stagectl get m 1 x=out
	expect 1 '' pop m 1 x=/dev/full
	stagectl pop m 1 x=out
}

test_json_has_the_counters() {
	need_built JANSSON
	need_python json
	known_workload
	stagectl stat --json >stats
	stagectl stat --json --interval 1ms --count 2 >lines
	/usr/bin/python3 - "$server" <<-'EOF'
		import json, sys
		stats = json.load(open("stats"))
		assert list(stats) == ["server", "rings", "maps", "pools"]
		assert [list(json.loads(line)) for line in open("lines")] == [list(stats)] * 2
		def has(found, **expected):
		    assert {key: found[key] for key in expected} == expected, found
		pid = int(sys.argv[1])
		has(stats["server"], endpoint="./server.sock", pid=pid, clients=1, rings=1, maps=1)
		[ring], [m], [pool] = stats["rings"], stats["maps"], stats["pools"]
		has(ring, pid=pid, submitted=0, parked=0)
		has(m, name="m", state="open", ordered=True, capacity=2, memory_limit=1024, keys=1,
		    bytes=8, peak_keys=2, peak_bytes=16, puts=2, gets=1, pops=0, leases=2, acks=1,
		    nacks=1, bytes_put=16, handles=0, starved_ns=0, blocked_ns=m["put_waits"]["total_ns"])
		has(m["read_waits"], count=0, total_ns=0, buckets=[0] * 16)
		has(pool, id=0, limit=1 << 30, buffers=1, holders=[{"map": "m", "bytes": 8}])
	EOF
}

test_tables_and_metrics_have_the_counters() {
	known_workload
	expect 0 '^m +1/2 +2 +0 +0 +8B/1K +16B +0 +open$' stat
	assert_output '^m +2 +1 +0 +2 +1 +1 '
	assert_output '^ +0 +8B +map m$'
	park 1 pop m 9 x=out
	stagectl put m 9 x=data
	await $! 0
	expect 0 '^stage_map_puts_total\{server="./server.sock",map="m"\} 3$' stat --prometheus
	assert_output '^stage_map_read_wait_seconds_bucket\{.*,le="0.000001024"\} 0$'
	assert_output '^stage_map_read_wait_seconds_bucket\{.*,le="\+Inf"\} 1$'
	assert_eq "$(metric map_starved_seconds_total)" "$(metric map_read_wait_seconds_sum)"
}

test_every_metric_is_documented() {
	local name

	known_workload --quota a=1M
	bytes_map grouped --group g
	for name in $(stagectl stat --prometheus | awk '$2 == "TYPE" { print $3 }'); do
		grep -q "\`$name\`" "$top_srcdir/docs/statistics.md" || fail "$name is not"
	done
}

# All but the times, and the sleeps of the threads.
steady_counters() {
	stagectl stat --prometheus | grep -Ev '_seconds(_total)?\{|_sleeps_|_resident_|_cached_'
}

test_watching_changes_nothing() {
	pipeline
	steady_counters >before
	for command in ls stat waits 'resolve cpu' 'stat -i 1ms -c 1' 'servers ./server.sock'; do
		# shellcheck disable=SC2086
		stagectl $command >/dev/null
	done
	steady_counters | diff before -
}

test_a_stopped_server_does_not_hang_stat() {
	serve
	kill -STOP "$server"
	expect 3 'does not answer' stat --timeout 1ms
}

terminal() {
	tmux -u -f /dev/null -S ./tmux.sock "$@"
}

screen_shows() {
	output=$(terminal capture-pane -p)
	grep -Eq -- "$1" <<<"$output"
}

# Runs top in a terminal of 80 columns. Its status goes to a file.
start_top() {
	need_built NCURSES
	need_program tmux
	tmux -D -u -f /dev/null -S ./tmux.sock &
	wait_until test -S tmux.sock
	# shellcheck disable=SC2016
	terminal new-session -d -x 80 -y 24 sh -c 'stagectl top -i 50ms 2>said; echo $? >ended'
	wait_until screen_shows '^MAP .*BOTTLENECK'
}

top_ends_with() {
	wait_until test -s ended
	assert_eq "$1" "$(cat ended)"
}

test_top_follows_the_pipeline_and_the_terminal() {
	pipeline
	bytes_map $'批处理\e[2J-with-a-name-that-is-much-too-long-一二三'
	start_top
	wait_until screen_shows '^批处理.*~.*二三 +no bound .* idle$'
	assert_verdicts
	refute_output 'BYTES'
	terminal resize-window -x 180 -y 24
	wait_until screen_shows 'BYTES.*WHY$'
	wait_until screen_shows '^批处理\\x1b\[2J-with-a-name-that-is-much-too-long-一二三 '
	terminal resize-window -x 50 -y 7
	wait_until screen_shows '^MAP +FILL +KEYS +BOTTLENECK$'
	terminal send-keys Down Down Down
	wait_until screen_shows '^unused .* idle$'
	terminal resize-window -x 80 -y 24
	for key in 0 1 2 3 4; do
		stagectl put slow-producer "$key" x=data
	done
	stagectl put slow-producer 5 x=data &
	wait_until screen_shows '^slow-producer +\[#{8}\] +4/4 .* 100% +0% +consumers$'
	terminal send-keys q
	top_ends_with 0
}

test_top_stays_alive_while_the_server_is_stopped() {
	serve
	start_top
	kill -STOP "$server"
	wait_until screen_shows '^no answer for'
	terminal send-keys q
	top_ends_with 0
}

test_top_ends_with_the_server() {
	serve
	start_top
	kill "$server"
	top_ends_with 1
	grep 'has ended' said
}

test_top_needs_a_terminal() {
	need_built NCURSES
	expect 1 'needs a terminal' top
}

tap_main "$@"
