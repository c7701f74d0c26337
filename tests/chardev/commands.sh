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
taken)
	output=$(stagectl serve -e "$2-again" --chardev "$2" 2>&1) && exit 1
	expect 'choose another name' "$output"
	;;
*)
	exit 2
	;;
esac
