#!/bin/bash
# Programs that know nothing of the network, with their server on another host.
# shellcheck source=tests/net/common.sh
. "${top_srcdir:-.}/tests/net/common.sh"

case_map_traces() {
	listen
	on node1
	run "${on[@]}" "$top_builddir/tests/conformance/replay-maps" \
		--endpoint "$scheme://${trainer_from[1]}:$port" "$top_srcdir/tests/conformance/map-traces.txt"
	assert_status 0
	assert_output "^$scheme://.*: 120 cases passed"
	stop_server
}

test_fashion_mnist_on_three_hosts() {
	local example=$top_builddir/tools/examples/fashion-mnist images labels

	need_built ZLIB
	[ -d /usr/share/datasets/fashion-mnist ] ||
		skip "the package dataset-fashion-mnist is not installed"
	find_port
	on node1
	"${on[@]}" "$example" --images "$scheme://${trainer_from[1]}:$port" &
	images=$!
	on node2
	"${on[@]}" "$example" --labels "$scheme://${trainer_from[2]}:$port" &
	labels=$!
	run "$example" --listen "$scheme://$anywhere:$port"
	assert_status 0
	assert_output '^correct: 6768 of 10000$'
	grep '^rate' <<<"$output"
	await "$images" 0
	await "$labels" 0
}

# over_the_network PROGRAM OPTION...: runs those of its cases whose server is another process.
over_the_network() {
	export STAGE_NET_MODULE=$top_builddir/libstage/.libs/libstage-net.so
	STAGE_TEST_ENDPOINT=$scheme://127.0.0.1:$port run "$top_builddir/tests/client/$1" -v remote "${@:2}"
	assert_status 0
	assert_output '^ok [0-9]+ [a-z]+\.remote\.'
}

# Those that are left out count the rings, queues or buffers in the server.
case_cases_of_the_client() {
	local forking=()

	# There a child cannot use UCX if its parent has.
	[[ ${SANITIZER_CFLAGS-} != *thread* || $scheme != ucx ]] ||
		forking=(-T interrupted_pops_lose_nothing)
	find_port
	over_the_network test-ring -T result_is_taken_once_and_dropped_if_not -T counts_its_requests
	over_the_network test-calls -T ring_passes_from_thread_to_thread "${forking[@]}"
	over_the_network test-buffers -t are_aligned -t one_of_another_server_is_copied \
		-t large_copy_arrives_whole -t tensor_outlives_its_tuple_map_and_context
}

# A context on this host that reconnects has a pool and a thread as a remote one does.
test_cases_of_a_context_that_reconnects() {
	local program

	export STAGE_NET_MODULE=$top_builddir/libstage/.libs/libstage-net.so STAGE_TEST_RECONNECT=1
	for program in 'client/test-ring -T result_is_taken_once_and_dropped_if_not -T counts_its_requests' \
		'client/test-calls -T ring_passes_from_thread_to_thread' client/test-posted \
		'pipelines/test-batches -T rows_that_lie_side_by_side_are_never_copied' \
		pipelines/test-keys; do
		read -ra program <<<"$program"
		run "$top_builddir/tests/${program[0]}" -v remote "${program[@]:1}"
		assert_status 0
		assert_output '^ok [0-9]+ [a-z]+\.remote\.'
	done
}

case_posted_puts() {
	local forking=()

	[[ ${SANITIZER_CFLAGS-} != *thread* || $scheme != ucx ]] ||
		forking=(-T no_orderly_end_loses_a_put_even_to_a_stopped_server
			-T a_stopped_or_killed_producer_leaves_no_gap)
	find_port
	over_the_network test-posted "${forking[@]}"
}

case_stagectl() {
	local there=(-e "$scheme://127.0.0.1:0" --secret-file elsewhere)

	listen
	mv secret elsewhere
	there[1]=$scheme://127.0.0.1:$port
	expect 1 '^stagectl: .*"secret": .*No such file' ls -e "${there[1]}"
	make_secret
	expect 1 'refused: .*another secret' ls -e "${there[1]}" --wait
	expect 1 'peer timeout' ls "${there[@]}" --peer-timeout 0
	expect 0 '' create "${there[@]}" m --field x:uint8
	head -c 3000000 /dev/urandom >data
	expect 0 '' put "${there[@]}" m 1 x=data
	expect 0 '' pop "${there[@]}" m 1 x=copy
	cmp data copy
	expect 3 'timed out' pop "${there[@]}" m 1 x=copy --timeout 300ms
	expect 0 '^stage_server_refused_total.* 1$' stat "${there[@]}" --prometheus
	assert_output '^stage_server_rings.* 1$'

	# shellcheck source=tools/stagectl/completion/stagectl
	. "$top_srcdir/tools/stagectl/completion/stagectl"
	COMP_WORDS=(stagectl pop -e "$scheme" : //127.0.0.1 : "$port" --secret-file elsewhere '')
	COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
	_stagectl stagectl '' elsewhere
	assert_eq m "${COMPREPLY[*]}"

	stop_server
	expect 1 "^stagectl: no server is at \"${there[1]}\"$" ls "${there[@]}"
	: >empty
	expect 1 '"empty" is empty' serve --listen "$scheme://127.0.0.1:0" --secret-file empty
}

case_ipv6() {
	[ "$STAGE_TEST_HOSTS" = apart ] || skip "loopback may have no IPv6"
	ip -6 address show lo | grep -q ::1 || skip "the kernel has no IPv6"
	find_port
	serve --listen "$scheme://[::]:$port"
	expect 0 '' create -e "$scheme://[::1]:$port" m --field x:uint8
	on node2
	run "${on[@]}" stagectl ls --names -e "$scheme://${trainer_from[2]}:$port"
	assert_output '^m$'
	stop_server
}

# The server's interface has an IPv4 address too.
case_client_with_only_ipv6() {
	[ "$STAGE_TEST_HOSTS" = apart ] || skip "loopback may have no IPv6"
	ip -6 address show lo | grep -q ::1 || skip "the kernel has no IPv6"
	trap 'ip link delete to3; ip netns delete node3' EXIT
	add_node 3
	ip address add fd77::1/64 dev to3 nodad
	ip -n node3 address flush dev uplink
	ip -n node3 address add fd77::2/64 dev uplink nodad
	find_port
	serve --listen "$scheme://[fd77::1]:$port"
	run ip netns exec node3 stagectl create -e "$scheme://[fd77::1]:$port" m --field x:uint8
	assert_status 0
	stop_server
}

case_server_on_a_bridge() {
	[ "$STAGE_TEST_HOSTS" = apart ] || skip "there are no namespaces"
	trap 'ip link delete span; ip link delete to4; ip netns delete node4' EXIT
	add_node 4
	ip -batch - <<-EOF
		link add span type bridge
		address flush dev to4
		link set to4 master span
		address add 10.77.4.1/24 dev span
		link set span up
	EOF
	wait_until has_carrier ip link show span
	listen
	run ip netns exec node4 stagectl create -e "$scheme://10.77.4.1:$port" m --field x:uint8
	assert_status 0
	stop_server
}

# The library is copied, as if it were installed under a prefix that has since been moved.
test_module_is_found_beside_the_library() {
	local libs=$top_builddir/libstage/.libs
	local replay=("$top_builddir/tests/conformance/replay-maps" --endpoint)

	unset STAGE_NET_MODULE
	listen
	mkdir -p lib/libstage
	cp "$libs/libstage.so.0" lib
	replay+=("$scheme://127.0.0.1:$port" "$top_srcdir/tests/conformance/map-traces.txt")
	LD_LIBRARY_PATH=$PWD/lib run "${replay[@]}"
	assert_status 1
	assert_output "needs the network module: there is no libstage-net.so in $PWD/lib"
	cp "$libs/libstage-net.so" lib/libstage
	STAGE_SECRET_FILE=absent LD_LIBRARY_PATH=$PWD/lib run "${replay[@]}"
	assert_output 'the secret file "absent"'
	stop_server

	run readelf -d "$libs/libstage.so" "$libs/libstage-net.so"
	assert_output 'NEEDED.*libjansson'
	refute_output 'NEEDED.*lib(uc[mpst]|stage)'
	run readelf -d "$libs/libstage.so"
	refute_output 'NEEDED.*lib(sodium|jansson|ssl|crypto)'
	run nm -Dj --defined-only "$libs/libstage-net.so"
	assert_output '^stage_net_module$'
	refute_output '^(link|channel|lib|stage_[^n])'
}

on_each_carrier
tap_main "$@"
