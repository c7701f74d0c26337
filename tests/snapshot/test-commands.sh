#!/bin/bash
# stagectl save, restore and serve --state, and the systemd unit.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

stop() {
	kill "$server"
	await "$server" 0
}

# A server with the map m, and the snapshot out/good of its one key.
saved_once() {
	serve
	bytes_map m
	stagectl put m 1 x=data
	mkdir -p out
	expect 0 '^saved 1 map with 1 key ' save out/good
	cp out/good before
}

assert_only_the_good_file() {
	cmp out/good before
	assert_eq good "$(ls -A out)"
}

test_named_maps_come_back() {
	saved_once
	bytes_map other
	expect 0 '^saved 1 map ' save out/good m m
	expect 1 'there is no map "absent"' save out/good m absent
	expect 1 'map "m" is in use' restore out/good
	stagectl rm m other
	expect 0 '^restored 1 map with 1 key ' restore out/good
	assert_eq m "$(stagectl ls --names)"
	stagectl pop m 1 x=copy
	cmp data copy
	stagectl rm m
	stagectl create m --field x:int8
	expect 1 'map "m" exists as' restore out/good
}

test_what_is_no_snapshot_is_named() {
	saved_once
	mkfifo pipe
	gzip -k before
	expect 1 '"before.gz": the file is not a libstage snapshot' restore before.gz
	expect 1 '"absent": No such file' restore absent
	expect 1 'not a regular file' restore pipe
	expect 1 'not a regular file' restore out
	expect 1 'not a regular file' save pipe
	expect 1 '"absent/file": No such file' save absent/file
	expect 2 'standard input or output' save -
	expect 2 'standard input or output' restore -
}

test_a_link_and_a_mode_are_kept() {
	saved_once
	assert_eq 600 "$(stat -c %a out/good)"
	chmod 640 out/good
	ln -s out/good link
	stagectl put m 2 x=data
	stagectl save link
	assert_eq out/good "$(readlink link)"
	! cmp -s before out/good || fail "the link's target was not replaced"
	assert_eq 640 "$(stat -c %a out/good)"

	ln -s new out/dangling
	ln -s "$PWD/out/dangling" far
	stagectl save far
	[[ -L far && -L out/dangling && -s out/new ]] || fail "a link was replaced"
	ln -s loop loop
	expect 1 '"loop": .*[Ss]ymbolic link' save loop
}

# As when root saves over the file of a service, which must still be able to read it.
test_an_owner_is_kept() {
	local owner

	saved_once
	chown 1:1 out/good data 2>/dev/null || chgrp "$(id -G | awk '{ print $NF }')" out/good data
	owner=$(stat -c %u:%g out/good data)
	stagectl save out/good
	stagectl get m 1 x=data
	assert_eq "$owner" "$(stat -c %u:%g out/good data)"
}

test_a_full_disk_leaves_the_last_file() {
	isolate --mount
	mkdir out
	mount -t tmpfs -o size=1m none out
	saved_once
	head -c 9M /dev/zero | stagectl put m 2 x=-
	expect 1 '"out/good": .*No space left on device' save out/good
	assert_only_the_good_file
	stop
	umount out
}

test_a_server_keeps_its_maps_until_the_disk_takes_them() {
	local reader

	isolate --mount
	mkdir out
	mount -t tmpfs -o size=10m none out
	serve --state out 2>errors
	bytes_map m
	head -c 900001 /dev/urandom >data
	for key in {1..12}; do
		stagectl put m "$key" x=data
	done
	park 1 pop m 0 x=never
	reader=$!
	kill "$server"
	wait_until grep -q 'cannot save the maps.*No space left on device' errors
	await "$reader" 1
	kill "$server"
	# The old options name an owner, who is not known in an ordinary user's namespace.
	wait_until mount --options-mode ignore -o remount,ro out
	wait_until grep -q 'cannot save the maps.*Read-only' errors
	mount --options-mode ignore -o remount,rw,size=20m out
	await "$server" 0

	serve --state out
	for key in {1..12}; do
		stagectl pop m "$key" x=copy
		cmp data copy
	done
	stop
	umount out
}

test_a_folder_that_was_removed_is_made_again() {
	local first

	serve --state state 2>errors
	first=$server
	bytes_map m
	rmdir state
	serve -e ./other.sock --state state
	stop
	kill "$first"
	wait_until grep -q "holds another server's state" errors
	mv state other
	await "$first" 0
	serve --state state
	assert_eq m "$(stagectl ls --names)"
}

test_state_is_restored_once() {
	serve --state state 2>errors
	bytes_map m
	stagectl put m 1 x=data
	expect 1 'another server keeps its state' serve -e ./other.sock --state state
	stop
	grep -q 'saved 1 map with 1 key' errors

	serve --state state
	stagectl pop m 1 x=copy
	cmp data copy
	kill -KILL "$server"
	await "$server" 137
	serve --state state
	assert_eq '' "$(stagectl ls --names)"
}

test_a_start_that_fails_keeps_the_state() {
	saved_once
	mkdir state
	cp before state/maps.stage
	expect 1 'is taken' serve --state state
	cmp before state/maps.stage
	stop
	# The address is bad, or this build serves no metrics.
	run stagectl serve --state state --metrics nowhere
	[ "$status" -ne 0 ]
	[[ $output != *restored* ]] || fail "it restored the state for nothing"
	expect 1 'saved 1 map' serve --state state --chardev no/name
	serve --state state
	stagectl pop m 1 x=copy
	stop

	truncate -s -1 state/maps.stage
	expect 1 'maps.stage": the file is cut off.*move it away' serve --state state
	[ -e state/maps.stage ]
}

test_a_server_without_state_says_what_it_drops() {
	serve 2>errors
	stop
	[ ! -s errors ]
	serve 2>errors
	bytes_map m
	stagectl put m 1 x=data
	stagectl put m 2 x=data
	stop
	grep -q 'dropping 1 map with 2 keys (16B\?).*--state' errors
}

test_the_unit_runs_without_cuse_and_keeps_its_state() {
	local command line

	command=$(sed -n "/^ExecStart=/,/'\$/p" "$top_srcdir/tools/stagectl/stage.service.in" |
		sed -e "s|@bindir@|$top_builddir/tools/stagectl|; s/@has_chardev@/false/" \
			-e 's/^ExecStart=/exec /; s/\$\$/$/g; s/\\$//' | tr -d '\n')
	export STAGE_ENDPOINT=./socket RUNTIME_DIRECTORY=$PWD STATE_DIRECTORY=$PWD/state
	mkfifo ready
	for action in 'create m --field x:uint8' 'rm m'; do
		sh -c "$command" >ready &
		server=$!
		read -r line <ready
		[[ $line == ready:* ]] || fail "the unit said: $line"
		# shellcheck disable=SC2086
		stagectl $action
		stop
	done
}

tap_main "$@"
