#!/bin/bash
# Finding servers. Cases that look for them have a network namespace to themselves.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

test_finds_named_servers_even_stopped_ones() {
	isolate --net
	expect 0 '^ENDPOINT' servers
	assert_eq 1 "$(wc -l <<<"$output")"
	serve -e ./file.sock
	serve -e $'two words\nand\e[1m'
	serve -e train
	bytes_map m -e train
	stagectl pop -e train m 1 x=out &
	STAGE_ENDPOINT=train wait_until nr_parked_is 1
	expect 0 "^train +$server +[a-z-]*stagectl .* 2 +1 +[0-9A-Z.]+ +ok\$" servers -t 1m
	assert_output '^two words\\nand\\x1b\[1m .* ok$'
	assert_eq 3 "$(wc -l <<<"$output")"
	kill -STOP "$server"
	expect 0 "^train +$server +[a-z-]*stagectl .* no answer\$" servers -t 50ms
	assert_output '^two words'
}

test_finds_an_embedded_server() {
	local endpoint

	isolate --net
	coproc job { exec "$top_builddir/tests/tools/embedded"; }
	read -r endpoint <&"${job[0]}"
	expect 0 "^$endpoint +$! +embedded .* ok\$" servers -t 1m
	assert_eq "$endpoint" "$(stagectl servers --names)"
	expect 0 '^notes ' ls -e "$endpoint"
	# No .npy file can bring such a string, so this is where one comes from.
	expect 1 'string 1 ends with a NUL, which .npy cannot express' \
		pop -e "$endpoint" notes 0 out.npy
	expect 0 '^0 +string +2 ' get -e "$endpoint" notes 0 --no-wait
}

test_the_endpoint_is_default_by_default() {
	isolate --net
	unset STAGE_ENDPOINT
	serve
	expect 0 '^default: process' stat
	STAGE_ENDPOINT='' expect 0 '^default: process' stat
}

test_a_socket_file_is_shown_when_named() {
	serve
	expect 0 "^./server.sock +$server .* ok\$" servers ./server.sock --timeout 1m
	expect 1 '^./none.sock .* no server is at' servers ./none.sock --timeout 1m
	kill -STOP "$server"
	expect 3 "^./server.sock +$server .* no answer\$" servers ./server.sock --timeout 10ms
}

tap_main "$@"
