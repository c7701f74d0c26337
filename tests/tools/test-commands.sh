#!/bin/bash
# stagectl's command line, and each command that changes a map.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

test_wrong_usage_is_status_2() {
	expect 2 '^usage: '
	expect 2 '"frob" is not a command' frob
	expect 2 '--bogus is not an option of ls' ls --bogus
	expect 2 '-e needs a value' ls -e
	expect 2 '"extra" is one operand too many' ls extra
	expect 2 'usage: stagectl put' put m 1
	expect 2 '"2X" is not a size' serve --pool-limit 2X
	expect 2 '"soon" is not a time' pop m 1 x=f --timeout soon
	expect 2 '"-1" is not a count' create m -f int8 --capacity -1
	expect 2 '"9223372036854775808" is not a key' get m 9223372036854775808
	expect 2 'at least one --field' create m
	expect 2 'the dtypes are bool, .*float32' create m --field x:float33
	expect 2 'does not end in a shape' create m --field x:int8:3,,4
	expect 2 '--discard-rest' pop m 1
	expect 2 'neither --json' stat --json --prometheus
	expect 2 'at least 1ms' stat --interval 0
}

test_serve_ends_cleanly_on_a_signal() {
	local signal

	for signal in INT TERM; do
		serve
		bytes_map m
		park 1 pop m 1 x=out
		kill "-$signal" "$server"
		await "$server" 0
		await $! 1
		[ ! -e server.sock ] || fail "the socket file is left"
	done
}

test_serve_takes_its_options() {
	serve --pool-limit 8M --mode 660 --job worker --replica 1 --task 2 --no-spin
	assert_eq 660 "$(stat -c %a server.sock)"
	assert_eq 8388608 "$(metric pool_limit_bytes)"
	expect 0 '^/job:worker/replica:1/task:2/device:CPU:0 +60 +8M +- +0 +- +-$' devices
	expect 1 'is taken' serve
	bytes_map m
	truncate -s 9M big
	expect 1 '^stagectl: big: .*limit' put m 1 x=big
}

test_the_option_outranks_the_variable() {
	serve -e ./other.sock
	expect 1 'no server is at "./server.sock"' ls
	expect 0 '^MAP' ls -e ./other.sock
	expect 0 '^MAP' -e ./other.sock ls
	expect 0 '^MAP' --endpoint=./other.sock ls
}

test_wait_makes_the_order_of_starting_free() {
	expect 3 'timed out' ls --wait --timeout 10ms
	stagectl pop --wait m 1 x=out &
	local reader=$!
	serve
	wait_until nr_parked_is 1
	expect 0 'open +- .* the map does not exist' waits
	bytes_map m
	stagectl put m 1 x=data
	await "$reader" 0
	cmp data out
}

test_create_finds_an_equal_map_and_refuses_another() {
	local options=(-f 'x:float32:?,3' -f a:b:int64:scalar -f uint8 --capacity 8 --memory-limit 2G)

	serve
	stagectl create c/m "${options[@]}" --ordered
	stagectl create c/m "${options[@]}" --ordered
	expect 1 'exists as' create c/m "${options[@]}"
	expect 0 '^c/m +0/8 +0 +0/2G +key +open +CPU:0 +x:float32:\?,3 a:b:int64:scalar 2:uint8$' ls
}

test_keys_may_be_negative_or_automatic() {
	serve
	bytes_map m --ordered
	stagectl put m -7 x=data -t 1m
	stagectl put -t 1m m -9223372036854775808 data
	stagectl put m -- 9223372036854775807 0=data
	expect 0 '^0$' put m auto x=data
	expect 1 'already complete' put m -7 x=data
	expect 0 '^x +uint8 +8 +8$' get m -7
	assert_eq '-9223372036854775808 -7 0 9223372036854775807' \
		"$(for _ in 1 2 3 4; do stagectl popitem m x=out; done | xargs)"
}

test_waiting_too_long_is_status_3() {
	serve
	bytes_map m --capacity 1
	expect 3 'absent' pop m 1 x=out --timeout 20ms
	expect 3 '' get m 1 x=out --no-wait
	expect 3 '' popitem m x=out --timeout 0
	stagectl put m 1 x=data
	expect 3 'full' put m 2 x=data --timeout 20ms
	[ ! -e out ] || fail "a read that failed left a file"
	expect 0 '' pop m 1 x=out --timeout 1ns
}

test_finish_abort_reset_clear() {
	serve
	bytes_map m --writers 2
	stagectl finish m
	stagectl put m 1 x=data
	stagectl finish m
	expect 4 'finished' put m 2 x=data
	expect 0 '^1$' popitem m x=out
	expect 4 'finished' popitem m x=out
	stagectl reset m
	park 1 pop m 1 x=out 2>said
	stagectl abort m 'shard 3 is bad'
	await $! 1
	grep 'shard 3 is bad' said
	stagectl reset m
	stagectl put m 1 x=data
	stagectl clear m
	assert_eq 0 "$(metric map_keys)"
}

test_rm_carries_on_past_a_failure() {
	serve
	for name in a b c/1 c/2 d; do
		bytes_map "$name"
	done
	expect 1 'missing' rm a missing b
	stagectl rm --container c
	assert_eq d "$(stagectl ls --names)"
}

test_fields_must_be_the_maps() {
	serve
	bytes_map m
	expect 1 '"y=data" matches no field of the map, which has x' put m 1 y=data
	expect 2 'given twice' put m 1 x=data 0=data
	expect 1 '^stagectl: absent: No such file' put m 1 x=absent
}

test_resolve_shows_its_steps() {
	local cpu=/job:worker/replica:0/task:3/device:CPU:0

	serve --job worker --task 3
	expect 0 "^winner: +$cpu\$" resolve cpu
	assert_output "^match: +$cpu\$"
	expect 1 "no device matches .* the devices are: $cpu" resolve CPU:7
	assert_output '^merged: +/job:worker/replica:0/task:3/device:CPU:7$'
	expect 0 '^softened: +/job:worker/replica:0/task:3/device:CPU:\*$' \
		resolve CPU:7 --soft-placement
	expect 0 "^$cpu\$" create m -f int8 --device CPU:7 --soft-placement
	expect 1 "not this server's" resolve /job:ps/cpu:0
	expect 1 'offset' resolve /device:GPU:-1
}

test_doctor_gives_a_cure_for_each_warning() {
	ulimit -Sn 256
	STAGE_IO=epoll expect 0 '^server +ok' doctor
	for topic in 'io_uring +warning' CUSE CUDA memory 'descriptors +warning +256 '; do
		assert_output "^$topic"
	done
	assert_eq "$(grep -c ' warning ' <<<"$output")" "$(grep -c '^  cure: ' <<<"$output")"
	STAGE_IO=bogus expect 1 '^server +failed .*bogus' doctor
}

test_a_failed_write_of_a_report_is_a_failure() {
	serve
	run bash -c 'stagectl stat >/dev/full'
	assert_status 1
	assert_output 'standard output: No space left'
}

tap_main "$@"
