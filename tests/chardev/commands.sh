#!/bin/sh
# commands.sh CASE NAME: the cases of access.c that run programs. /dev/NAME is being served.
set -eu
cd "${top_builddir:?}"

# expect TEXT OUTPUT
expect() {
	case $2 in
	*"$1"*) ;;
	*) echo "expected '$1' in: $2" && exit 1 ;;
	esac
}

# refused SETUP NAME TEXT: in a private and empty /dev, SETUP leaves serve to fail and say TEXT.
refused() {
	output=$(unshare -m sh -c "mount -t tmpfs none /dev && $1 &&
		exec stagectl serve -e $2-again --chardev $2" 2>&1) && exit 1
	expect "$3" "$output"
}

case $1 in
manual)
	commands=$(awk '/^```/ { on = $0 == "```sh"; next } on' "${top_srcdir:?}/docs/chardev.md")
	output=$(sh -ec "$commands")
	expect 'key 7: 1.5 2.5 3.5' "$output"
	expect greetings "$output"
	[ ! -e /dev/stage-demo ]
	;;
example)
	output=$(tools/examples/chardev-hello "/dev/$2")
	expect 'key 7: 1.5 2.5 3.5' "$output"
	output=$(tools/examples/chardev-hello /dev/null 2>&1) && exit 1
	expect 'not a libstage device' "$output"
	;;
advice)
	cuse="mknod /dev/cuse c $(tr : ' ' </sys/class/misc/cuse/dev)"
	refused true "$2-new" 'modprobe cuse'
	refused "$cuse && mount -o remount,nodev none /dev" "$2-new" 'Run as root'
	refused "$cuse" "$2-new" "mount the host's /dev"
	refused "$cuse" "$2" 'choose another name'
	refused "$cuse" "/dev/$2" 'without /dev/'
	output=$(stagectl serve -e "$2-again" --chardev "$2" 2>&1) && exit 1
	expect 'choose another name' "$output"
	;;
*)
	exit 2
	;;
esac
