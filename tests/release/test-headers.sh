#!/bin/bash
# Each public header compiles alone, as C and as C++.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

strict=(-pedantic-errors -Wall -Wextra -Wundef -Werror -fsyntax-only)

public_headers() {
	find "$top_srcdir/libstage/include" "$top_srcdir/uapi" -name '*.h' -printf '%P\n'
}

# each_compiles COMPILER LANGUAGE STANDARD. Including it twice tries its guard.
each_compiles() {
	local header

	need_program "$1"
	for header in $(public_headers); do
		printf '#include <%s>\n' "$header" "$header" >"${header//\//-}.in"
	done
	"$1" -x "$2" -std="$3" "${strict[@]}" "${includes[@]}" stage.h.in stage-*.in
}

test_c11_with_gcc() {
	each_compiles gcc c c11
}

test_c11_with_clang() {
	each_compiles clang c c11
}

test_cxx_with_gcc() {
	each_compiles g++ c++ c++11
	each_compiles g++ c++ c++20
}

test_cxx_with_clang() {
	each_compiles clang++ c++ c++11
	each_compiles clang++ c++ c++20
}

# A function outside extern "C" would be wanted under a mangled name.
test_cxx_links_to_every_function() {
	local library=$top_builddir/libstage/.libs/libstage.so

	need_program g++
	{
		echo '#include <stage.h>'
		nm -D --defined-only "$library" |
			sed -nE 's/.* T (stage_\w+).*/auto *use_\1 = \&\1;/p'
		echo 'int main() { return !use_stage_open; }'
	} >all.cc
	g++ "${includes[@]}" all.cc "$library"
}

test_uapi_needs_only_the_kernels_headers() {
	local folder header

	mkdir kernel
	for folder in linux asm asm-generic; do
		header=$(compile -M -x c - <<<"#include <$folder/types.h>" |
			grep -Eo "/\S*/$folder/types.h")
		ln -s "${header%/*}" kernel/
	done
	compile -std=c11 "${strict[@]}" -nostdinc -isystem kernel -I"$top_srcdir/uapi" -x c - \
		<<<'#include <stage/uapi.h>'
}

tap_main "$@"
