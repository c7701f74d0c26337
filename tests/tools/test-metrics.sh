#!/bin/bash
# serve --metrics and stat --metrics, as an HTTP client on the loopback interface sees them.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# start ARGUMENT...: runs stagectl until it is ready, and sets $exporter and $port.
start() {
	need_built MICROHTTPD
	stagectl "$@" --metrics 127.0.0.1:0 >said 2>&1 &
	exporter=$!
	wait_until grep -qs '/metrics$' said
	port=$(sed -n 's|^ready: .*http://127.0.0.1:\([0-9]*\)/metrics$|\1|p' said)
}

# fetch METHOD PATH: prints the response.
fetch() {
	exec 3<>"/dev/tcp/127.0.0.1/$port"
	printf '%s %s HTTP/1.0\r\n\r\n' "$1" "$2" >&3
	tr -d '\r' <&3
	exec 3>&-
}

test_a_server_serves_its_own() {
	start serve
	bytes_map m
	stagectl put m 1 x=data
	output=$(fetch GET /metrics)
	assert_output '^HTTP/1.. 200 '
	assert_output '^Content-Type: text/plain; version=0.0.4'
	assert_output '^stage_map_puts_total\{server="./server.sock",map="m"\} 1$'
	stagectl put m 2 x=data
	output=$(fetch GET /metrics)
	assert_output '^stage_map_puts_total.* 2$'
	output=$(fetch GET /)
	assert_output '^HTTP/1.. 404 '
	output=$(fetch DELETE /metrics)
	assert_output '^HTTP/1.. 405 '
	kill "$exporter"
	await "$exporter" 0
}

test_a_server_without_them_loads_no_tls_library() {
	serve
	output=$(<"/proc/$server/maps")
	assert_output 'libstage\.so'
	assert_eq '' "$(sed -En '/lib(microhttpd|zip|gnutls|crypto)/p' <<<"$output")"
}

test_prometheus_accepts_the_response() {
	need_program promtool
	start serve
	bytes_map m
	fetch GET /metrics | sed '1,/^$/d' >body
	grep -q '^stage_map_keys' body
	promtool check metrics <body
}

test_stat_serves_another_process_and_ends_with_it() {
	serve --no-spin
	bytes_map m
	start stat
	output=$(fetch GET /metrics)
	assert_output '^stage_map_keys.*map="m"\} 0$'
	assert_output "^stage_server_info.*pid=\"$server\""
	kill "$server"
	await "$exporter" 1
}

test_it_listens_only_where_it_is_told() {
	local where

	start serve
	if (: <>"/dev/tcp/127.0.0.2/$port") 2>/dev/null; then
		fail "it also listens at 127.0.0.2"
	fi
	for where in 9464 :9464 127.0.0.1 127.0.0.1:65536 ::1:9464; do
		expect 2 'is not such as 127.0.0.1:9464' stat --metrics "$where"
	done
	expect 1 'Address already in use' stat --metrics "127.0.0.1:$port"
	expect 1 'Address already in use' serve -e ./other.sock --metrics "127.0.0.1:$port"
	expect 2 'goes with no other' stat --json --metrics 127.0.0.1:0
}

tap_main "$@"
