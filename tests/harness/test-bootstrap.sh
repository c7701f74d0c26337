#!/bin/bash
# tools/bootstrap, copied into an empty tree, with a PATH on which every tool that acts is a fake.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

# fake FILE: a program that records its call, then runs the code on stdin.
fake() {
	mkdir -p "${1%/*}"
	{
		echo '#!/bin/bash'
		echo "echo \"\${0##*/} \$*\" >>'$PWD/calls'"
		cat
	} >"$1"
	chmod +x "$1"
}

# machine UID [PACKAGE...]: a Debian machine that lacks those packages.
machine() {
	mkdir -p bin tree/tools
	cp "$top_srcdir/tools/bootstrap" tree/tools/
	for tool in cat cp env nproc readlink; do
		ln -s "$(type -P "$tool")" bin/
	done
	fake bin/id <<<"echo $1"
	fake bin/dpkg-query <<<"[[ ' ${*:2} ' != *\" \${!#} \"* ]] && echo installed"
	fake bin/apt-cache <<<'echo Package: known'
	fake bin/apt-get <<<"[ \"\$DEBIAN_FRONTEND\" = noninteractive ]"
	fake bin/sudo <<<'exec "$@"'
	fake bin/make </dev/null
	fake bin/autoreconf <<<"cp '$PWD/spare/configure' ."
	fake spare/configure <<<': >Makefile'
	fake tree/tools/examples/fashion-mnist </dev/null
}

bootstrap() {
	: >calls
	run env PATH="$PWD/bin" tree/tools/bootstrap "$@"
}

# The calls that change something, less the options that do not matter here.
assert_calls() {
	assert_eq "$1" "$(grep -Ev '^(id|dpkg-query|apt-cache) ' calls |
		sed -E 's/^sudo .*/sudo/; s/ -(q|o [^ ]+|j[0-9]+|-no-install-recommends)//g; s/ $//' |
		paste -sd ,)"
}

test_nothing_missing() {
	machine 1000 shellcheck
	bootstrap deps
	assert_status 0
	assert_calls ''
}

test_root_installs_what_is_missing() {
	machine 0 liburing-dev strace
	bootstrap deps
	assert_status 0
	assert_output 'missing packages: liburing-dev strace$'
	assert_calls 'apt-get update,apt-get install -y liburing-dev strace'
}

test_others_go_through_sudo() {
	machine 1000 libtool
	bootstrap deps
	assert_status 0
	assert_calls 'sudo,apt-get update,sudo,apt-get install -y libtool'
}

test_no_sudo() {
	machine 1000 libtool
	rm bin/sudo
	bootstrap check
	assert_status 1
	assert_output 'missing packages: libtool$'
	assert_output 'as root'
	assert_calls ''
}

test_failed_install_stops() {
	machine 0 libtool
	fake bin/apt-get <<<'exit 100'
	bootstrap check
	assert_status 1
	assert_output 'could not install: libtool$'
	assert_calls 'apt-get update,apt-get install -y libtool'
}

test_extras() {
	machine 0 clang libclang-rt-dev
	bootstrap deps --all
	assert_status 0
	assert_calls 'apt-get update,apt-get install -y clang libclang-rt-dev'
}

test_extras_on_an_older_release() {
	machine 0 clang libclang-rt-dev
	fake bin/apt-cache <<<'exit 100'
	bootstrap deps --all
	assert_status 0
	assert_calls 'apt-get update,apt-get install -y clang'
}

test_commands_configure_once_then_run() {
	machine 0
	bootstrap demo
	assert_status 0
	assert_calls 'autoreconf -i,configure,make,fashion-mnist'
	bootstrap check
	assert_status 0
	assert_calls 'make,make check'
	bootstrap bench
	assert_status 0
	assert_calls 'make,make bench'
}

test_failures_reach_the_exit_status() {
	machine 0
	fake bin/make <<<"[ \"\${!#}\" != check ] || exit 7"
	bootstrap check
	assert_status 7
	fake bin/make <<<'exit 8'
	bootstrap demo
	assert_status 8
	assert_calls make
}

test_other_system_lists_and_carries_on() {
	machine 0
	rm bin/dpkg-query bin/apt-get
	bootstrap check
	assert_status 0
	assert_output 'not Debian or Ubuntu.* liburing-dev .* strace$'
	assert_calls 'autoreconf -i,configure,make,make check'
}

test_other_system_without_autotools() {
	machine 0
	rm bin/dpkg-query bin/apt-get bin/autoreconf
	bootstrap demo
	assert_status 1
	assert_output 'cannot build without autoconf'
}

test_bad_usage() {
	machine 0 libtool
	for arguments in '' bogus 'deps --bogus' 'check --all'; do
		read -ra words <<<"$arguments"
		bootstrap "${words[@]}"
		assert_status 2
		assert_output '^usage:'
		assert_calls ''
	done
}

tap_main "$@"
