#!/bin/bash
# Runs tests/chardev/node against a real node: here as root if there is CUSE, or else in a guest.
# Arguments go to that program.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"
# shellcheck source=tests/chardev/guest.sh
. "$top_srcdir/tests/chardev/guest.sh"

host_has_cuse() {
	[ "$(id -u)" -eq 0 ] && (: </dev/cuse) 2>/dev/null &&
		[ "$(findmnt -fno FSTYPE /dev)" = devtmpfs ]
}

if host_has_cuse; then
	export top_srcdir top_builddir PATH=$top_builddir/tools/stagectl:$PATH
	exec "$top_builddir/tests/chardev/node" "$@"
fi

lacks=$(guest_lacks | paste -sd ,)
[ -z "$lacks" ] ||
	tap_skip_all "needs root and CUSE, or a guest (tools/bootstrap deps --all), which lacks $lacks"

work=$(mktemp -d) || exit 1
trap 'rm -rf "$work"' EXIT
for program in tests/chardev/node tools/stagectl/stagectl tools/examples/chardev-hello; do
	guest_add "$work/root" "$program" || exit 1
done
for file in tests/chardev/commands.sh docs/chardev.md; do
	install -D "$top_srcdir/$file" "$work/root/source/$file"
done
guest_run "$work/root" tests/chardev/node "$@"
