#!/bin/bash
# What `make install` delivers. Under `make check` each case installs into a folder of its own.
# `make installcheck` sets STAGE_INSTALLED, and then the cases try what is at the prefix.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

unset STAGE_NET_MODULE STAGE_ENDPOINT LD_LIBRARY_PATH MAKEFLAGS MFLAGS

# setting NAME: a variable of the Makefile.
setting() {
	make -s -C "$top_builddir" --eval "setting: ; @echo '\$($1)'" setting
}

# Sets $lib and $bin.
install_it() {
	local root=

	if [ -z "${STAGE_INSTALLED-}" ]; then
		root=$PWD/root
		run make -s -C "$top_builddir" install DESTDIR="$root"
		assert_status 0
	fi
	lib=$root$(setting libdir)
	bin=$root$(setting bindir)
	export PKG_CONFIG_PATH=$lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
	[ -z "$root" ] || export PKG_CONFIG_SYSROOT_DIR=$root LD_LIBRARY_PATH=$lib
}

# build SOURCE: as a user would.
build() {
	local flags

	read -ra flags < <(pkg-config --cflags --libs libstage)
	compile -Wall -Werror -o program "$1" "${flags[@]}"
}

test_the_tutorials_first_program_builds_and_runs() {
	install_it
	awk '/^```$/ && inside { exit } inside; /^```c$/ { inside = 1 }' \
		"$top_srcdir/docs/tutorial.md" >hello.c
	build hello.c
	run env LD_LIBRARY_PATH="$lib" ./program
	assert_status 0
	assert_eq 'x ends with 2.5, label 9' "$output"
}

test_every_part_has_the_same_version() {
	local version

	install_it
	version=$(pkg-config --modversion libstage)
	[[ $version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]]
	cat >version.c <<-'EOF'
		#include <stage.h>
		#include <stdio.h>
		int main(void)
		{
			printf("%d.%d.%d", STAGE_VERSION_MAJOR, STAGE_VERSION_MINOR,
			       STAGE_VERSION_PATCH);
		}
	EOF
	build version.c
	assert_eq "$version" "$(LD_LIBRARY_PATH=$lib ./program)"
	run "$bin/stagectl" --version
	assert_output "^stagectl $version "
}

test_stagectl_serves_and_finds_the_network_module() {
	local line listen=()

	install_it
	! is_built OPENSSL || listen=(--listen tls://127.0.0.1:0)
	make_secret
	mkfifo ready
	STAGE_SECRET_FILE=secret \
		"$bin/stagectl" serve -e ./server.sock "${listen[@]}" >ready &
	read -r line <ready
	[[ $line == ready:* ]] || fail "the server said: $line"
	run "$bin/stagectl" create -e ./server.sock notes --field x:uint8
	assert_status 0
	grep -qF " $(readlink -f "$lib/libstage.so")" "/proc/$!/maps"
	! is_built NET || grep -qF " $(readlink -f "$lib/libstage/libstage-net.so")" "/proc/$!/maps"
}

# Older C libraries come in several files. Without TLS descriptors, one of them is the loader.
test_the_library_needs_only_libc_and_liburing() {
	local allowed='libc|liburing|libpthread|libdl'

	install_it
	[ -n "$(setting TLS_CFLAGS)" ] || allowed+='|ld-linux.*'
	run readelf -d "$lib/libstage.so"
	assert_output 'SONAME.*\[libstage\.so\.0\]'
	assert_output 'NEEDED.*\[liburing\.so'
	refute_output STATIC_TLS
	assert_eq '' "$(sed -En "/\[($allowed)\.so/d; /NEEDED/p" <<<"$output")"
}

test_the_library_exports_what_the_headers_declare_with_versions() {
	install_it
	compile -E -P "${includes[@]}" -x c - <<<'#include <stage.h>' | tr -d '\n' |
		grep -Po 'visibility\("default"\)[^;]*?\K\bstage_\w+(?=\()' | sort >declared
	grep -Po '\bstage_\w+(?=;)' "$top_srcdir/libstage/libstage.map" | sort >listed
	nm -D --defined-only "$lib/libstage.so" | grep -v ' A LIBSTAGE_' |
		sed -E 's/.* T (stage_\w+)@@LIBSTAGE_[0-9]+\.[0-9]+$/\1/' | sort >exported
	grep -qx stage_open declared
	diff declared listed
	diff declared exported
}

test_dlopen_gives_each_thread_its_own_message() {
	need_program python3
	install_it
	python3 - "$lib/libstage.so" <<-'EOF'
		import ctypes, sys, threading
		stage = ctypes.CDLL(sys.argv[1])
		stage.stage_last_error.restype = ctypes.c_char_p
		assert stage.stage_open(b"./absent.sock", None, ctypes.byref(ctypes.c_void_p())) < 0
		seen = []
		thread = threading.Thread(target=lambda: seen.append(stage.stage_last_error()))
		thread.start()
		thread.join()
		assert seen == [b""] and b"absent.sock" in stage.stage_last_error()
	EOF
}

# Folders such as bin/ are shared with other packages, and stay.
test_uninstall_leaves_nothing() {
	STAGE_INSTALLED='' install_it
	[ -x "$bin/stagectl" ]
	run make -s -C "$top_builddir" uninstall DESTDIR="$PWD/root"
	assert_status 0
	assert_eq '' "$(find root ! -type d -o -name stage -o -name libstage)"
}

tap_main "$@"
