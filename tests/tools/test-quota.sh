#!/bin/bash
# serve --quota: one container's backlog cannot take the memory of another.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# fill MAP FILE: puts until that fails, and leaves the message in $output.
fill() {
	while output=$(stagectl put "$1" auto x="$2" 2>&1); do :; done
}

test_a_backlog_stops_at_its_quota_and_others_carry_on() {
	serve --pool-limit 16M --quota a=4M --quota ab=1K
	for name in a/one a/two abc/m a; do
		bytes_map "$name"
	done
	head -c 1M /dev/zero >big
	stagectl put a/two 0 x=big
	fill a/one big
	assert_output 'map "a/one" would take container "a" to [0-9]+ bytes, past its quota of 4194304$'
	expect 0 '^a/one +2 ' ls
	stagectl put a/two 1 x=data
	for key in 1 2 3 4 5; do
		stagectl put abc/m "$key" x=big
		stagectl put a "$key" x=big
	done
	expect 0 '^a +4(\.0)?M +3\.0M +1$' stat
	stagectl pop a/two 0 x=out
	stagectl put a/one auto x=big
}

test_all_that_was_counted_is_given_back() {
	serve --quota a=64K
	bytes_map a/m --capacity 2
	head -c 5000 /dev/zero >big
	stagectl put a/m 1 x=big
	stagectl put a/m 2 x=data
	before=$(metric quota_in_use_bytes)
	[ "$before" -gt 8192 ] || fail "whole pages and records come to only $before"
	park 1 put a/m 3 x=big
	[ "$(metric quota_in_use_bytes)" -gt $((before + 8192)) ] || fail "a parked put is not counted"
	kill $!
	wait_until nr_parked_is 0
	expect 1 'already' put a/m 1 x=big
	assert_eq "$before" "$(metric quota_in_use_bytes)"
	stagectl rm a/m
	assert_eq 0 "$(metric quota_in_use_bytes)"
}

test_a_buffer_counts_once_and_until_its_last_row_goes() {
	serve --quota a=1500K
	stagectl create a/m -f x:uint8:4096
	head -c 1M /dev/zero >big
	stagectl put a/m 0 --batch x=big
	stagectl drop a/m --below 255 >/dev/null
	expect 1 'past its quota' put a/m 1000 --batch x=big
	stagectl drop a/m 255 >/dev/null
	assert_eq 0 "$(metric quota_in_use_bytes)"
}

test_an_ack_may_pass_the_quota() {
	serve --quota a=4K
	bytes_map a/m --field y:uint8 --group first=x --group second
	head -c 1M /dev/zero >big
	stagectl put a/m 0 x=data
	stagectl lease a/m --group first --run : --add y=big
	expect 1 'past its quota' put a/m 1 x=data
	stagectl pop a/m 0 --group second --discard-rest
	stagectl put a/m 1 x=data
}

test_the_monitor_names_the_container() {
	serve --quota a=1100K
	bytes_map a/backlog
	bytes_map a/idle
	bytes_map b/idle
	head -c 1M /dev/zero >big
	fill a/backlog big
	expect 0 '^Container "a" is at its quota: map a/backlog holds 1(\.0)?M\.$' stat -i 10ms -c 1
	assert_output '^a/idle .* memory'
	assert_output '^b/idle .* idle'
}

test_bad_quotas() {
	expect 2 '"a" is not such as team=2G' serve --quota a
	expect 2 'is not such as team=2G' serve --quota a=much
	expect 1 '"a/b" is not the name of a container' serve --quota a/b=1M
	expect 1 '"" is not the name of a container' serve --quota =1M
	expect 1 'has two quotas' serve --quota a=1M --quota a=2M
	expect 1 "from 1 byte to the pool's 16777216" serve --pool-limit 16M --quota a=17M
	expect 1 'from 1 byte' serve --quota a=0
}

tap_main "$@"
