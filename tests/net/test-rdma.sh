#!/bin/bash
# Runs tests/net/rdma in a guest that has Soft-RoCE and no network card. Arguments go to that program.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"
# shellcheck source=tests/chardev/guest.sh
. "$top_srcdir/tests/chardev/guest.sh"

guest_kernel=$unpacked/rdma
guest_modules=(crc32_generic udp_tunnel ip6_udp_tunnel veth ib_core ib_uverbs rdma_rxe)
PATH=$PATH:/sbin
libraries=$(pkg-config --variable=libdir ucx)
providers=("$libraries"/libibverbs/librxe-*.so)

lacks=$({
	guest_lacks
	command -v rdma >/dev/null || echo iproute2
	[ -e "${providers[0]}" ] || echo ibverbs-providers
} | paste -sd ,)
[ -z "$lacks" ] || tap_skip_all "needs a guest (tools/bootstrap extras, then ucx), which lacks $lacks"

work=$(mktemp -d) || exit 1
trap 'rm -rf "$work"' EXIT
root=$work/root

# add FILE PATH: a file of this system, with its libraries.
add() {
	install -D "$1" "$root$2" && guest_add_libraries "$root" "$1" || exit 1
}

guest_add "$root" tests/net/rdma && guest_add "$root" libstage/libstage-net.so || exit 1
add "$(command -v ip)" /sbin/ip
add "$(command -v rdma)" /sbin/rdma
add "$libraries/libucp.so.0" /lib/libucp.so.0
add "$libraries/ucx/libuct_ib.so.0" /lib/ucx/libuct_ib.so.0
add "${providers[0]}" "${providers[0]}"
install -D /etc/libibverbs.d/rxe.driver "$root/etc/libibverbs.d/rxe.driver"
cat >"$root/with-rdma" <<-'END'
	set -e
	/sbin/ip link set lo up
	for n in 0 1; do
		/sbin/ip link add veth$n index 1$n type veth peer name stub$n index 2$n
		/sbin/ip address add 10.77.$n.1/24 dev veth$n
		/sbin/ip link set stub$n up
		/sbin/ip link set veth$n up
		/sbin/rdma link add rxe$n type rxe netdev veth$n
	done
	exec "$@"
END
STAGE_NET_MODULE=/build/libstage/libstage-net.so STAGE_TEST_TIMEOUT_SCALE=4 \
	guest_run "$root" sh /with-rdma tests/net/rdma "$@"
