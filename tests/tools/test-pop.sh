#!/bin/bash
# shellcheck disable=SC2119 # serve needs no option
# A pop loses nothing, however its output fails.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# One key, 1, with a small field, x, and a large one, y.
two_fields() {
	serve
	stagectl create m --field x:uint8 --field y:uint8
	echo small >x
	head -c 1M /dev/urandom >y
	stagectl put m 1 x=x y=y
}

assert_intact() {
	stagectl pop m 1 x=x.kept y=y.kept --timeout 1m
	cmp x x.kept
	cmp y y.kept
	assert_eq '' "$(find . -name '.stagectl-*')"
}

is_leased() {
	[ "$(metric map_leased_keys)" = 1 ]
}

test_a_full_device() {
	two_fields
	echo old >x.out
	expect 1 '^stagectl: /dev/full: No space left' pop m 1 x=x.out y=/dev/full
	assert_output 'key 1 stays in the map'
	assert_eq old "$(cat x.out)"
	assert_intact
}

test_a_full_disk() {
	isolate --mount
	two_fields
	mkdir disk
	mount -t tmpfs -o size=64k small disk
	echo old >disk/y
	expect 1 '^stagectl: disk/y: No space left' popitem m x=disk/x y=disk/y
	assert_eq y "$(ls -A disk)"
	assert_eq old "$(cat disk/y)"
	umount disk
	assert_intact
}

test_a_limit_on_file_size() {
	two_fields
	run bash -c 'ulimit -f 8; exec stagectl pop m 1 x=x.out y=y.out'
	assert_status 1
	assert_output 'y.out: File too large'
	assert_intact
}

test_a_pipe_that_closes_midway() {
	two_fields
	run bash -o pipefail -c 'stagectl pop m 1 x=x.out y=- | head -c 10'
	assert_status 1
	assert_output 'standard output: Broken pipe'
	assert_intact
}

test_a_pipe_that_closes_with_everything_in_its_buffer() {
	two_fields
	run bash -o pipefail -c 'stagectl pop m 1 x=- y=y.out | dd bs=1 count=130 status=none'
	assert_status 1
	assert_output 'closed with 4 bytes unread'
	assert_intact
}

test_a_closed_stdout() {
	two_fields
	run bash -c 'stagectl popitem m x=x.out y=y.out >&-'
	assert_status 1
	assert_intact
}

test_a_kill_while_writing() {
	two_fields
	mkfifo pipe
	stagectl pop m 1 x=x.out y=pipe &
	exec 3<pipe
	wait_until is_leased
	kill -KILL $!
	await $! 137
	[ ! -e x.out ] || fail "one output appeared without the other"
	assert_intact
}

test_bad_outputs_are_found_before_the_lease() {
	two_fields
	expect 1 '^stagectl: absent/y: No such file' pop m 1 x=x.out y=absent/y
	expect 1 '^stagectl: \.: Is a directory' pop m 1 x=x.out y=.
	expect 2 'two fields cannot go to one file' pop m 1 x=out y=./out
	assert_eq 0 "$(metric map_leases_total)"
	assert_intact
}

test_syncs_come_before_the_rename_and_after_it() {
	need_program strace
	two_fields
	ASAN_OPTIONS=detect_leaks=0 strace -f -o trace -e trace=fsync,/^rename \
		stagectl pop m 1 x=x.out y=y.out
	assert_eq 'fsync fsync rename fsync rename fsync' \
		"$(grep -Eo '^[0-9]+ +(fsync|rename)' trace | awk '{ print $2 }' | xargs)"
}

test_a_failed_sync() {
	need_program strace
	two_fields
	ASAN_OPTIONS=detect_leaks=0 run strace -f -o trace -e inject=fsync:error=EIO:when=2 \
		stagectl pop m 1 x=x.out y=y.out
	assert_status 1
	assert_output 'y.out: Input/output error'
	assert_intact
}

test_fields_without_a_file_stay() {
	two_fields
	stagectl pop m 1 y=y.out
	assert_eq 6 "$(metric map_bytes)"
	expect 1 'key 1 .*field 1 \(y\) was already popped' pop m 1 x=x.out y=again
	expect 0 '^1$' popitem m x=x.out
	cmp x x.out
	cmp y y.out
	assert_eq 0 "$(metric map_keys)"
}

test_a_reader_that_was_waiting_gets_the_rest_of_a_partly_saved_key() {
	local first

	two_fields
	mkfifo pipe
	stagectl pop m 1 y=pipe &
	first=$!
	exec 3<pipe
	wait_until is_leased
	park 1 pop m 1 x=x.kept
	cmp y - <&3
	await "$first" 0
	await $! 0
	cmp x x.kept
	assert_eq 0 "$(metric map_keys)"
}

test_popitem_passes_a_key_that_has_lost_the_field() {
	two_fields
	stagectl put m 2 x=x y=y
	expect 0 '^1$' popitem m x=x.out
	expect 0 '^2$' popitem m x=x.out
}

test_a_stopped_server_is_given_up_on_and_keeps_the_key() {
	local waiter

	two_fields
	park 1 pop m 2 x=x.out y=y.out --timeout 1s
	waiter=$!
	kill -STOP "$server"
	await "$waiter" 3
	kill -CONT "$server"
	stagectl put m 2 x=x y=y
	assert_eq 2 "$(metric map_keys)"
	assert_eq 0 "$(metric map_leases_total)"
}

test_a_key_that_is_put_anew_meanwhile_is_not_taken() {
	two_fields
	mkfifo pipe
	stagectl pop m 1 y=pipe &
	exec 3<pipe
	wait_until is_leased
	stagectl clear m
	stagectl put m 1 x=x y=y
	cmp y - <&3
	await $! 1
	assert_intact
}

test_discard_rest_drops_the_key() {
	two_fields
	stagectl pop m 1 x=x.out --discard-rest
	assert_eq 0 "$(metric map_keys)"
}

test_a_replaced_file_keeps_its_mode_and_its_links() {
	two_fields
	install -m 600 /dev/null target
	ln -s target link
	stagectl get m 1 x=link
	cmp x target
	assert_eq 'symbolic link 600' "$(stat -c %F link) $(stat -c %a target)"
}

tap_main "$@"
