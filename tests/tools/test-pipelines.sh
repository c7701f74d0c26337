#!/bin/bash
# Groups, lease terms, drops, the latest key and batches, from stagectl.
# shellcheck disable=SC2016 # the commands of --run expand their own variables
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

metric_is() {
	[ "$(metric "$1")" = "$2" ]
}

# numpy STATEMENTS
numpy() {
	/usr/bin/python3 -c "from numpy import *; $1"
}

test_create_takes_every_option() {
	serve
	bytes_map m --field y:int8 --group a=y --group b=1,y --group c --capacity 2 --ttl 90s \
		--overflow drop-oldest --lease-timeout 2s --max-deliveries 3
	expect 0 ' y:int8 x:uint8 ttl=1.5m lease_timeout=2s overflow=drop_oldest max_deliveries=3 groups=a,b,c$' ls
	expect 2 '"soon" is none of wait, drop_oldest' create n -f int8 --overflow soon
	expect 2 '"z" is none of the fields' create n -f int8 --group a=z
	expect 2 '"" is none of the fields' create n -f int8 --group a=
	expect 2 'limited to 63 bytes' create n -f int8 --group "$(printf '%064d' 0)"
	expect 2 'out of range' create n -f int8 --max-deliveries 4294967296
	expect 2 'join-timeout is above 0' create n -f int8 -f int8 --join-timeout 0
	expect 1 'capacity' create n -f int8 --overflow drop_oldest
}

test_groups_and_an_ack_that_adds() {
	serve
	bytes_map m --field y:uint8 --group score=x --group train
	stagectl put m 7 x=data
	expect 0 '^ *7 +incomplete +x +8B .* 0 +score, train +-$' keys m
	expect 1 'score.*train' popitem m x=out
	expect 1 'has no group "other"' popitem m --group other x=out
	expect 1 '"y" is not one of the group' popitem m --group score y=out
	expect 3 '' popitem m --group train x=out y=rest --no-wait
	expect 1 'absent: No such file' lease m --group score --run : --add y=absent
	stagectl lease m --group score x=in --run 'echo $STAGE_KEY $STAGE_DELIVERIES $(cat in) >new' --add y=new
	expect 0 '^m +score +0 +0 +0 +0 +1 +0$' stat
	assert_output '^m +train +0 +1 +0 +0 +0 +0$'
	expect 0 '^ *7 +taken +y, x .* train +-$' keys m --group score
	expect 2 'also takes y' popitem m --group train x=out
	expect 0 '^7$' popitem m --group train x=out y=rest
	assert_eq '7 2 payload' "$(cat rest)"
	assert_eq 0 "$(metric map_bytes)"
	assert_eq 1 "$(metric map_taken_total)"
}

test_a_poisonous_key_is_set_aside() {
	serve
	bytes_map m --max-deliveries 2
	stagectl put m 1 x=data
	stagectl put m 2 x=data
	expect 1 'ended with status 9' lease m --run 'exit 9'
	expect 1 'ended with signal 15' lease m --run 'kill $$'
	expect 1 'key 2 is given back' lease m --run false --delay 1h
	expect 0 '^ *2 +delayed ' keys m
	expect 3 '' lease m --run : --no-wait
	expect 0 '^ *1 +dead +x +8B .* 2 +-$' keys m --dead
	assert_eq '1 1 1 0' "$(for name in set_aside_total dead_keys delayed_keys leased_keys; do metric "map_$name"; done | xargs)"
	expect 0 '^1$' popitem m --dead x=out
	cmp data out
	assert_eq 0 "$(metric map_dead_keys)"
	expect 2 'needs --group' lease m --run : --add x=data
	expect 2 'give --run' lease m
}

test_a_lease_times_out_unless_it_is_renewed() {
	serve
	bytes_map short --lease-timeout 10ms
	stagectl put short 1 x=data
	expect 1 'has ended or was voided' lease short --key 1 --run 'stagectl get short 1 >/dev/null'
	assert_eq 1 "$(metric map_lease_timeouts_total)"
	stagectl rm short
	bytes_map m --lease-timeout 1s
	stagectl put m 1 x=data
	stagectl lease m --renew --run '! stagectl get m 1 --timeout 1300ms 2>/dev/null'
	assert_eq 1 "$(metric map_taken_total)"
}

test_each_way_to_leave_is_counted() {
	serve
	bytes_map m --capacity 20 --overflow drop_oldest
	head -c 26 /dev/zero >rows
	stagectl put m 0 --batch x=rows
	expect 0 '^1$' drop m 25
	expect 0 '^0$' drop m 25
	expect 0 '^3$' drop m --below 9
	expect 1 'stale' put m 8 x=data
	stagectl popitem m --count 2 --discard-rest >/dev/null
	stagectl clear m
	expect 0 '^m +2 +1 +3 +0 +6 +0 +14 +0 +0$' stat
	stagectl rm m
	bytes_map brief --ttl 1ms
	stagectl put brief 1 x=data
	wait_until metric_is map_expired_total 1
}

test_json_has_groups_and_the_oldest_lease() {
	need_built JANSSON
	need_python json
	serve --quota a=1M
	bytes_map a/m --field y:uint8 --group g=x --group h
	stagectl put a/m -3 x=data
	stagectl lease a/m --group g --run 'echo $PPID >pid; stagectl stat --json >stats'
	/usr/bin/python3 - <<-'EOF'
		import json
		stats = json.load(open("stats"))
		[m], [quota] = stats["maps"], stats["pools"][0]["quotas"]
		assert m["oldest_lease"] == dict(key=-3, pid=int(open("pid").read()), host="", group="g"), m
		assert m["oldest_incomplete"] == dict(key=-3, missing=[0]), m
		assert m["oldest_incomplete_ns"] > 0 and (m["keys"], m["slots"]) == (0, 1), m
		seen = [(g["name"], g["leased_keys"], g["incomplete_keys"]) for g in m["groups"]]
		assert seen == [("g", 1, 0), ("h", 0, 1)], seen
		assert (quota["container"], quota["limit"]) == ("a", 1 << 20), quota
	EOF
}

test_the_latest_key() {
	serve
	bytes_map m
	stagectl put m -5 x=data
	expect 0 '^-5$' latest m
	park 1 latest m --after -5 x=out >key
	expect 0 ' m +latest +>-5 ' waits
	echo newer | stagectl put m 9 x=-
	await $! 0
	assert_eq '9 newer 2' "$(cat key) $(cat out) $(metric map_keys)"
	expect 3 '' latest m --after 9 --no-wait
	expect 2 'no key is larger' latest m --after 9223372036854775807
}

test_a_field_that_never_came() {
	serve
	bytes_map m --field y:uint8 --join-timeout 1ms
	stagectl put m 1 x=data
	expect 0 '^y +missing ' get m 1
	expect 1 '"y" of key 1 never came, so it can be in no batch' popitem m -c 2 x=out y=rest
	echo stale >rest
	expect 0 'never came, so its array is empty' popitem m x=out y=rest
	[ ! -s rest ] || fail "the old file is left"
	assert_eq '1 0' "$(metric map_join_timeouts_total) $(metric map_keys)"
}

test_keys_lists_several_pages() {
	serve
	bytes_map m
	head -c 700 /dev/zero >rows
	stagectl put m -100 --batch x=rows
	assert_eq "$(seq -100 599)" "$(stagectl keys m | awk 'NR > 1 { print $1 }' | sort -n)"
	assert_eq 301 "$(stagectl keys m --count 300 | wc -l)"
	expect 0 '^ *5 +leased +x +1B .* 1 +process [0-9]+ for ' lease m --key 5 --run 'stagectl keys m'
}

test_batches_go_in_and_come_out() {
	need_python numpy
	serve
	stagectl create m -f x:float32:2 -f t:int32:?,3 -f s:string
	numpy 'save("x", arange(6, dtype="f4").reshape(3, 2)); s = array([b"a", b"", b"long"])
save("s", s)
save("t", arange(15, dtype="i4").reshape(5, 3)); save("at", [0, 4, 4, 5]); save("few", [0, 5])'
	expect 1 '"t" has 1 rows, but field "x" has 3' put m 0 --batch x=x.npy t=t.npy --ragged t=few.npy
	expect 1 'its shape is \(5,3\)' put m 0 --batch t=t.npy
	expect 1 'past the largest' put m 9223372036854775806 --batch x=x.npy
	expect 2 'only for a batch' put m 0 t=t.npy --ragged t=at.npy
	stagectl put m 10 --batch x=x.npy t=t.npy --ragged t=at.npy
	stagectl put m 10 --batch s=s.npy
	expect 0 '^t +int32 +4,3 ' get m 10
	expect 2 'also takes t, s' popitem m --count 8 x=x2.npy
	expect 1 'is \(4,3\) in key 10 and \(0,3\) in key 11' popitem m -c 8 x2.npy t2.npy s2.npy
	assert_output 'the batch stays in the map'
	expect 1 'No space left' popitem m -c 8 x=/dev/full --discard-rest
	expect 0 '^ *10 +ready .* 0 +-$' keys m
	expect 3 '' popitem m -c 8 --min-count 4 --discard-rest --no-wait
	assert_eq '10 11 12' "$(stagectl popitem m -c 8 x2.npy t2.npy s2.npy --ragged t=at2.npy | xargs)"
	numpy 'assert all([array_equal(load(n + ".npy"), load(n + "2.npy")) for n in ("x", "t", "s", "at")])'
	assert_eq 0 "$(metric map_keys)"
}

test_a_batch_waits_for_its_min_count_and_says_how_far_a_put_came() {
	serve
	bytes_map m --capacity 2
	park 1 popitem m --count 4 --min-count 3 x=out >keys
	expect 0 ' lease-batch +next .* too few: it takes at least 3 keys$' waits
	printf abc | stagectl put m auto --batch x=-
	await $! 0
	assert_eq '0 1 2 abc' "$(xargs <keys) $(cat out)"
	expect 3 'the first 2 of the 8 rows were stored' put m auto --batch x=data --no-wait
}

tap_main "$@"
