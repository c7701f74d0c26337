#!/bin/bash
# This build and one of the next protocol version refuse each other by name, whichever serves.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

this=$(sed -n 's/^#define STAGE_PROTOCOL_VERSION //p' "$top_srcdir/uapi/stage/uapi.h")
next=$((this + 1))

# build_next FILE ARCHIVE FOLDERS FLAG...: next/FILE. Only the sources in those folders of the
# library that name a version are compiled anew, and they take the place of the archive's.
build_next() {
	local sources

	mkdir -p next/stage
	cp --no-preserve=mode "$top_srcdir/uapi/stage/uapi.h" next/stage
	plant next/stage/uapi.h "s/^(#define STAGE_PROTOCOL_VERSION) .*/\1 $next/"
	mapfile -t sources < <(grep -rlE --include='*.c' '(PROTOCOL|NET)_VERSION' \
		"$top_srcdir/libstage" | grep -E "/libstage/($3)/[^.]+\.c$")
	compile -shared -fPIC -pthread -include "$top_builddir/config.h" -Inext "${includes[@]}" \
		-I"$top_srcdir/libstage" -o "next/$1" "${sources[@]}" -Wl,-soname,"$1" \
		-Wl,--allow-multiple-definition,--whole-archive "$top_builddir/libstage/.libs/$2" \
		-Wl,--no-whole-archive "${@:4}"
}

# as VERSION COMMAND...: with the build of that version.
as() {
	if [ "$1" = "$this" ]; then
		"${@:2}"
	elif [ -e next/libstage.so.0 ]; then
		LD_PRELOAD=$PWD/next/libstage.so.0 "${@:2}"
	else
		STAGE_NET_MODULE=$PWD/next/libstage-net.so "${@:2}"
	fi
}

build_next_library() {
	local flags

	read -ra flags < <(pkg-config --cflags --libs liburing)
	build_next libstage.so.0 libinternal.a 'client|server' "${flags[@]}" \
		-Wl,--version-script="$top_srcdir/libstage/libstage.map"
}

# refuse_on_one_host SERVER CLIENT
refuse_on_one_host() {
	build_next_library
	as "$1" serve
	as "$2" expect 1 "speaks protocol version $1, and this client $2$" ls
	as "$1" expect 0 '' ls
}

# refuse_across_hosts SERVER CLIENT. The network's version is 100 times the protocol's, and more.
refuse_across_hosts() {
	local flags url

	read -ra flags < <(pkg-config --cflags --libs libssl libcrypto jansson liburing)
	! is_built UCX || flags+=(-lsodium)
	build_next libstage-net.so libnet.a net \
		"$top_builddir/libstage/.libs/libnethelpers.a" "${flags[@]}"
	make_secret
	export STAGE_SECRET_FILE=secret
	mkfifo said
	as "$1" exec stagectl serve --listen tls://127.0.0.1:0 >said &
	url=$(head -n 1 said | grep -Eo 'tls://[0-9.:]+')
	as "$2" expect 1 \
		"client speaks network protocol version $2[0-9]{2}, and the server $1[0-9]{2}" \
		ls -e "$url"
	as "$1" expect 0 '' ls -e "$url"
}

test_a_newer_client() {
	refuse_on_one_host "$this" "$next"
}

test_a_newer_server() {
	refuse_on_one_host "$next" "$this"
}

if is_built NET && is_built OPENSSL; then
	test_a_newer_client_on_another_host() {
		refuse_across_hosts "$this" "$next"
	}

	test_a_newer_server_on_another_host() {
		refuse_across_hosts "$next" "$this"
	}
fi

tap_main "$@"
