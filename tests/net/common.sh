# shellcheck shell=bash disable=SC2034
# Three hosts for a script: this one, trainer, and node1 and node2, each joined to it by a veth pair.
# The namespaces have names only within the script's own, so they end with its processes. Where
# namespaces are refused, all three are loopback.
if [ -z "${STAGE_TEST_HOSTS-}" ]; then
	apart=(unshare --net --mount)
	[ "$(id -u)" -eq 0 ] || apart+=(--map-root-user)
	! "${apart[@]}" mount -t sysfs sysfs /sys 2>/dev/null ||
		STAGE_TEST_HOSTS=apart exec "${apart[@]}" "$0" "$@"
	STAGE_TEST_HOSTS=loopback
fi

# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

PATH=$PATH:/sbin
export UCX_TLS=tcp STAGE_SECRET_FILE=secret
unset TF_CONFIG STAGE_CLUSTER_FILE STAGE_PEER_TIMEOUT UCX_NET_DEVICES

schemes=()
! grep -q '^#define HAVE_OPENSSL ' "$top_builddir/config.h" || schemes+=(tls)
! grep -q '^#define HAVE_UCX ' "$top_builddir/config.h" || schemes+=(ucx)
[ -z "${STAGE_TEST_UCX_VERSION-}" ] || schemes=(ucx)
scheme=${schemes[0]}

# Makes a test of each function case_NAME for each carrier, which it finds in $scheme.
on_each_carrier() {
	local name each

	for name in $(compgen -A function case_); do
		for each in "${schemes[@]}"; do
			eval "test_${name#case_}_over_$each() { scheme=$each && $name; }"
		done
	done
}

has_carrier() {
	[[ $("$@") == *'state UP'* ]]
}

# add_node NUMBER
add_node() {
	ip netns add "node$1"
	ip link add "to$1" index "1$1" type veth peer name uplink index 20 netns "node$1"
	ip address add "10.77.$1.1/24" dev "to$1"
	ip link set "to$1" up
	ip -n "node$1" -batch - <<-EOF
		address add 10.77.$1.2/24 dev uplink
		link set uplink up
		link set lo up
		route add default via 10.77.$1.1
	EOF
	wait_until has_carrier ip link show "to$1"
	wait_until has_carrier ip -n "node$1" link show uplink
}

if [ "$STAGE_TEST_HOSTS" = apart ]; then
	set -e
	mount -t sysfs sysfs /sys
	mount -t tmpfs tmpfs /run
	printf '127.0.0.1 localhost\n10.77.1.1 trainer\n10.77.1.2 node1\n' >/run/hosts
	mount --bind /run/hosts /etc/hosts
	ip link set lo up
	add_node 1
	add_node 2
	set +e
	anywhere=0.0.0.0 trainer_from=(127.0.0.1 10.77.1.1 10.77.2.1)
else
	export UCX_NET_DEVICES=lo
	anywhere=127.0.0.1 trainer_from=(127.0.0.1 127.0.0.1 127.0.0.1)
fi

# on HOST: sets $on to the words that run a command there.
on() {
	on=(env)
	[[ $STAGE_TEST_HOSTS != apart || $1 == trainer ]] || on=(ip netns exec "$1")
}

make_secret() {
	head -c 32 /dev/urandom | base64 >secret
}

# Starts a server on trainer, and sets $server and $port.
listen() {
	local line

	make_secret
	mkfifo ready
	stagectl serve --listen "$scheme://$anywhere:0" >ready &
	server=$!
	read -r line <ready || fail "the server did not start"
	rm ready
	[[ $line =~ ^ready:.*\ $scheme://$anywhere:([1-9][0-9]*)\  ]] || fail "the server said: $line"
	port=${BASH_REMATCH[1]}
}

stop_server() {
	kill "$server"
	await "$server" 0
}

# Sets $port to one that was free a moment ago.
find_port() {
	listen
	stop_server
}
