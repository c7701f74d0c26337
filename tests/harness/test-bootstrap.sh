#!/bin/bash
# tools/bootstrap, copied into an empty tree, with a PATH on which every tool that acts is a fake.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

unpacked=cache/libstage/root
venv=cache/libstage/venv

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
	for tool in cat cp env find flock mkdir mktemp mv nproc readlink rm sed; do
		ln -s "$(type -P "$tool")" bin/
	done
	fake bin/id <<<"echo $1"
	fake bin/dpkg-query <<<"[[ ' ${*:2} ' != *\" \${!#} \"* ]] && echo installed"
	fake bin/apt-cache <<<'echo Package: known'
	fake bin/apt-get <<<"[ \"\$DEBIAN_FRONTEND\" = noninteractive ]"
	fake bin/dpkg <<<'echo amd64'
	fake bin/sudo <<<'exec "$@"'
	fake bin/make </dev/null
	fake bin/python3 <<<"[ \$1 = -c ] || { mkdir -p \$3 && cp -r '$PWD/spare/bin' \$3; }"
	fake spare/bin/pip </dev/null
	fake spare/bin/uv </dev/null
	fake bin/autoreconf <<<"cp '$PWD/spare/configure' ."
	fake spare/configure <<<': >Makefile'
	fake tree/tools/examples/fashion-mnist </dev/null
	mkdir -p "$unpacked"/{boot,usr/bin}
	touch "$unpacked"/{boot/vmlinuz,usr/bin/{busybox,promtool,redis-server}}
}

# package NAME DEPENDENCY FILE...: adds to the archive. Each file holds the package's name.
package() {
	local file

	mkdir -p "archive/$1"
	echo "  Depends: $2" >"archive/$1.depends"
	for file in "${@:3}"; do
		mkdir -p "archive/$1/${file%/*}"
		echo "$1" >"archive/$1/$file"
	done
}

# A machine that has unpacked nothing yet, and whose apt knows the archive alone.
machine_with_archive() {
	machine 0
	rm -r cache
	package busybox-static libc6 bin/busybox
	package prometheus adduser usr/bin/prometheus usr/bin/promtool
	fake bin/apt-cache <<<"cat '$PWD/archive/'\$2.depends"
	fake bin/apt-get <<-EOF
		[[ \$* == *download* ]] || exit 0
		for name in \${*:5}; do [ -d '$PWD/archive/'\$name ] && : >\$name.deb || exit 100; done
	EOF
	fake bin/dpkg <<<"[ \$1 = -x ] || { echo amd64; exit; }; cp -r '$PWD/archive/'\${2%.deb}/. \$3"
	fake bin/xz <<<"mv \$2 \${2%.xz}"
	fake bin/zstd <<<"cp \$2 \${2%.zst}"
}

# assert_unpacked PATH:PACKAGE...: those files are all that was kept.
assert_unpacked() {
	assert_eq "$*" "$(cd "$unpacked" && grep -r '' | sort | paste -sd ' ')"
}

bootstrap() {
	: >calls
	run env PATH="$PWD/bin" XDG_CACHE_HOME="$PWD/cache" tree/tools/bootstrap "$@"
}

# The calls that change something outside the venv, less the options that do not matter here.
assert_calls() {
	assert_eq "$1" "$(grep -Ev '^(id|dpkg|dpkg-query|apt-cache|xz|zstd|python3|pip|uv) ' calls |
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

test_libcuda_comes_through_micromamba_or_is_left_out() {
	machine 0
	bootstrap extras
	assert_status 0
	assert_output 'no micromamba.* skipped'
	fake bin/micromamba <<<'mkdir -p env/cuda-compat && echo real >env/cuda-compat/libcuda.so.1'
	bootstrap extras
	assert_status 0
	assert_eq real "$(cat $unpacked/usr/lib/libcuda.so.1)"
}

test_extras_on_an_older_release() {
	machine 0 clang libclang-rt-dev
	fake bin/apt-cache <<<'exit 100'
	bootstrap deps --all
	assert_status 0
	assert_calls 'apt-get update,apt-get install -y clang'
}

test_unpacks_debians_kernel_once() {
	local modules=usr/lib/modules/6.12/kernel/fs

	machine_with_archive
	package linux-image-cloud-amd64 linux-image-6.12
	package linux-image-6.12 kmod boot/vmlinuz-6.12 $modules/{fuse,cuse,xfs}.ko.xz
	package promtool libc6 usr/bin/promtool
	bootstrap deps --all
	assert_status 0
	assert_calls "$(printf 'apt-get download %s\n' promtool busybox-static linux-image-6.12 |
		paste -sd ,)"
	assert_unpacked {boot/vmlinuz,lib/modules/{cuse,fuse}.ko}:linux-image-6.12 \
		usr/bin/busybox:busybox-static usr/bin/promtool:promtool
	bootstrap deps --all
	assert_status 0
	assert_calls ''
}

test_unpacks_ubuntus_kernel() {
	machine_with_archive
	package linux-image-virtual linux-image-6.8
	package linux-image-6.8 linux-modules-6.8 boot/vmlinuz-6.8
	package linux-modules-6.8 kmod lib/modules/6.8/kernel/fs/cuse.ko.zst
	bootstrap deps --all
	assert_status 0
	assert_unpacked boot/vmlinuz:linux-image-6.8 lib/modules/cuse.ko:linux-modules-6.8 \
		usr/bin/busybox:busybox-static usr/bin/promtool:prometheus
}

test_kernel_without_cuse_is_not_kept() {
	machine_with_archive
	package linux-image-virtual linux-image-6.8
	package linux-image-6.8 kmod boot/vmlinuz-6.8
	bootstrap deps --all
	assert_status 1
	assert_output 'could not fetch: kernel$'
	grep -q ' update$' calls || fail "the lists were not updated"
	assert_unpacked usr/bin/busybox:busybox-static usr/bin/promtool:prometheus
}

test_fills_the_venv_once() {
	machine 0
	bootstrap extras
	[ ! -e $venv ] || fail "extras made the venv"
	bootstrap deps --all
	assert_status 0
	grep -q "^uv pip install .*$venv/bin/python numpy .* torch==.* tensorflow-cpu==" calls
	bootstrap venv
	assert_status 0
	! grep -E '^(pip|uv) ' calls || fail "it was filled again"
}

test_venv_falls_back_on_pip_and_is_tried_again() {
	machine 0
	fake spare/bin/uv <<<'exit 2'
	fake spare/bin/pip <<<"[ \${!#} = uv ]"
	bootstrap venv
	assert_status 1
	assert_output 'could not install: numpy'
	fake spare/bin/pip </dev/null
	bootstrap venv
	assert_status 0
	grep -q '^pip install .* numpy ' calls
}

test_the_oldest_torch_is_installed_once() {
	machine 0
	bootstrap torch
	assert_status 0
	assert_output 'no micromamba'
	fake bin/micromamba <<<"mkdir -p \$4 && cp -r '$PWD/spare/bin' \$4"
	bootstrap torch
	assert_status 0
	grep -q '^micromamba create .* pytorch=2.6' calls
	bootstrap torch
	assert_status 0
	assert_calls ''
}

test_old_python_gets_no_venv() {
	machine 0
	fake bin/python3 <<<'exit 1'
	bootstrap deps --all
	assert_status 0
	assert_output 'not 3.11 or later'
	[ ! -e $venv ] || fail "there is a venv"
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

test_bench_gets_the_peers_and_starts_no_daemon() {
	machine_with_archive
	fake bin/dpkg-query <<<"[[ \${!#} != @(libzmq3-dev|libboost-dev|redis*) ]] && echo installed"
	package redis-tools libc6 usr/bin/redis-check-rdb usr/bin/redis-cli
	bootstrap bench
	assert_status 0
	assert_calls "$(printf 'apt-get %s,' update 'install -y libzmq3-dev libboost-dev' \
		'download redis-tools')autoreconf -i,configure,make,make bench"
	assert_unpacked usr/bin/redis-server:redis-tools
	grep -q '^uv pip install .* torch==' calls
}

test_bench_runs_without_its_peers() {
	machine 0 libzmq3-dev
	rm "$unpacked/usr/bin/redis-server"
	fake bin/apt-get <<<'exit 100'
	fake spare/bin/pip <<<'exit 1'
	bootstrap bench
	assert_status 0
	assert_output 'some peers will be missing'
	assert_output 'Redis will be missing'
	assert_output 'TensorFlow will be missing'
	assert_eq 'make bench' "$(tail -n 1 calls)"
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
	assert_output 'not Debian or Ubuntu.* liburing-dev .* strace iproute2$'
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
