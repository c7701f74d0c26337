# shellcheck shell=bash
# What the tests of stagectl share. Each case's server listens at a socket file of its own.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

PATH=$top_builddir/tools/stagectl:$PATH
script=$(readlink -f "$0")
extras=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/root/usr/bin
export STAGE_ENDPOINT=./server.sock PYTHONDONTWRITEBYTECODE=1

# wait_until COMMAND...: for what happens by itself.
wait_until() {
	local end=$((SECONDS + 60))

	until "$@"; do
		[ "$SECONDS" -lt "$end" ] || fail "never happened: $*"
		sleep 0.02
	done
}

# serve [OPTION...]: starts a server, waits until it says that it is ready, and sets $server.
serve() {
	local line

	mkfifo ready
	stagectl serve "$@" >ready &
	# shellcheck disable=SC2034
	server=$!
	read -r line <ready || fail "the server did not start"
	rm ready
	[[ $line == ready:* ]] || fail "the server said: $line"
}

# expect STATUS REGEX ARGUMENT...: runs stagectl. An empty REGEX matches any output.
expect() {
	run stagectl "${@:3}"
	assert_status "$1"
	assert_output "$2"
}

commands() {
	stagectl --help | sed -n 's/^  \([a-z]\+\) .*/\1/p'
}

# await PID STATUS: a background job ends so.
await() {
	local result=0

	wait "$1" || result=$?
	assert_eq "$2" "$result"
}

nr_parked_is() {
	[ "$(stagectl waits | grep -Ec '^ *[0-9]+ ')" = "$1" ]
}

# park NR ARGUMENT...: runs stagectl in the background until NR requests in all are parked.
park() {
	stagectl "${@:2}" &
	wait_until nr_parked_is "$1"
}

# metric NAME: the value of the one series of that metric.
metric() {
	stagectl stat --prometheus | awk -v name="stage_$1{" 'index($0, name) == 1 { print $NF }'
}

# bytes_map NAME [OPTION...]: a map with one uint8 field, x; and a file, data, to put in it.
bytes_map() {
	stagectl create "$@" --field x:uint8
	echo payload >data
}

need_built() {
	grep -q "^#define HAVE_$1 " "$top_builddir/config.h" || skip "built without $1"
}

need_program() {
	PATH=$PATH:$extras
	command -v "$1" >/dev/null || skip "$1 is missing: run tools/bootstrap deps --all"
}

need_python() {
	/usr/bin/python3 -c "import $1" 2>/dev/null ||
		skip "/usr/bin/python3 lacks $1: run tools/bootstrap deps --all"
}

# isolate FLAG: moves the calling case into new namespaces, as given to unshare, by running it anew.
isolate() {
	[ -z "${STAGE_TEST_ISOLATED-}" ] || return 0
	unshare --map-root-user "$1" true 2>/dev/null || skip "unshare $1 is not allowed here"
	export top_srcdir top_builddir
	STAGE_TEST_ISOLATED=1 unshare --map-root-user "$1" "$script" "${FUNCNAME[1]#test_}"
	exit 0
}
