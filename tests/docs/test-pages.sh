#!/bin/bash
# The manual pages that are made from the headers.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

pages=$top_builddir/.build/man
export LC_ALL=C.UTF-8 MANWIDTH=80

need_man() {
	command -v man >/dev/null || skip "man is missing: run tools/bootstrap deps --all"
}

# Those of <stage/uapi.h> that only the library needs have no pages.
public_macros() {
	sed -n 's/^#define \(STAGE_[A-Z0-9_]*\).*/\1/p' "$top_srcdir"/libstage/include/stage/*.h |
		grep -Ev '^STAGE_(API|.*_H)$'
}

# generate HEADER SED_SCRIPT: runs the generator on the headers, with one of them edited.
generate() {
	rm -rf stage
	mkdir -p stage out/man{3,4,7}
	cp "$top_srcdir"/{libstage/include,uapi}/stage/*.h stage
	sed -i "$2" "stage/$1"
	run awk -v out=out -v srcdir="$top_srcdir" -v version=0 \
		-f "$top_srcdir/docs/man/read.awk" -f "$top_srcdir/docs/man/write.awk" stage/*.h
}

# refused HEADER SED_SCRIPT REGEX
refused() {
	generate "$1" "$2"
	assert_status 1
	assert_output "^stage/$1:[0-9]+: $3"
}

# shows_example PAGE FILE: what a reader can paste is that program, but for its white space.
shows_example() {
	man -M "$pages" "$1" | sed -n '/^EXAMPLES/,/^[A-Z]/{/^ *\/\*/,/^[A-Z]/p}' | sed '$d' >shown
	diff -wB "$top_srcdir/$2" shown
}

test_the_functions_with_pages_are_those_exported() {
	nm -D --defined-only "$top_builddir/libstage/.libs/libstage.so" |
		sed -n 's/^[0-9a-f]* [^A] \(stage_[a-z0-9_]*\).*/\1/p' | sort -u >exported
	grep -qx stage_put exported
	basename -s .3 "$pages"/man3/*.3 | sort | diff exported -
}

test_every_macro_has_a_page() {
	local name

	public_macros >macros
	grep -qx STAGE_OPTS macros
	while read -r name; do
		grep -q . "$pages/man3/$name.3const"
	done <macros
}

test_every_reference_leads_to_a_page() {
	local page

	sed -n -e 's/^\.so //p' \
		-e 's/^\.BR \(\(stage\|STAGE\)_[A-Za-z0-9_]*\) (\(3[a-z]*\)).*/man3\/\1.\3/p' \
		"$pages"/man*/* | sort -u >references
	grep -qx man3/stage_opts.3type references
	while read -r page; do
		[ -e "$pages/$page" ] || fail "there is no $page"
	done <references
}

test_the_overview_lists_every_function_and_error() {
	local name

	for name in $(basename -s .3 "$pages"/man3/*.3); do
		grep -qx "\.BR $name (3)" "$pages/man7/libstage.7" || fail "the index lacks $name"
	done
	grep -ohE -- '-E[A-Z0-9]+' "$pages"/man3/*.3 | sort -u | cut -c 2- >errors
	grep -qx EPIPE errors
	while read -r name; do
		grep -qx "\.B $name" "$pages/man7/libstage.7" || fail "$name is not explained"
	done <errors
}

test_the_overview_lists_every_environment_variable() {
	local name

	grep -rhoE --include='*.c' '(getenv|variable)\((hash, )?"[A-Z_]+"' "$top_srcdir/libstage" |
		cut -d '"' -f 2 >variables
	grep -qx STAGE_IO variables
	sed -n '/^\.SH ENVIRONMENT/,/^\.SH EXAMPLES/p' "$pages/man7/libstage.7" >section
	while read -r name; do
		grep -qw "$name" section || fail "$name is not explained"
	done <variables
}

test_a_page_has_its_prototype_parameters_and_errors() {
	need_man
	run man -M "$pages" stage_ack
	assert_output '^ +int stage_ack\(struct stage_map \*map, uint64_t token\);$'
	assert_output '^ +token +From the leased tuple\.$'
	assert_output '-ESTALE if'
	assert_output '-EIDRM if'
	run man -M "$pages" STAGE_WATCHED
	assert_output '^ +#define STAGE_WATCHED '
}

# So a build that has pages has every parameter and member documented.
test_a_comment_that_disagrees_with_its_code_stops_the_build() {
	generate map.h ''
	assert_status 0
	refused map.h '/@token: From/d' 'stage_ack has @map @token, but its comment has @map$'
	refused map.h 's/, uint64_t token)/)/' 'stage_ack has @map, but'
	refused map.h '/@writers:/d' 'stage_map_desc has .* @writers'
	refused map.h '/Return: The count/d' 'stage_size needs a Return'
	refused map.h 's/int stage_nack(/int stage_renamed(/' '.* does not declare stage_nack'
	refused map.h 's/As stage_ack()/As stage_gone()/' 'there is no function stage_gone'
	refused map.h '/int stage_nack(/a STAGE_API int stage_new(void);' 'this function has no'
	refused map.h '/^#include/a #define STAGE_NEW 1' 'this declaration has no comment'
}

# As one document, since man takes a tenth of a second to start.
test_the_pages_format_without_a_warning() {
	need_man
	cat "$pages"/man*/* | grep -v '^\.so ' >all.3
	man --warnings=w -l all.3 >formatted 2>said
	assert_eq '' "$(cat said)"
	assert_eq "$(grep -c '^\.TH' all.3)" "$(grep -c '^NAME$' formatted)"
}

test_the_example_of_the_library() {
	need_man
	shows_example libstage tools/examples/ring-hello.c
	run "$top_builddir/tools/examples/ring-hello"
	assert_status 0
	assert_eq $'key 1: 1\nkey 2: 4\nkey 3: 9' "$output"
}

# It needs a real node, on which tests/chardev/test-node.sh runs it.
test_the_example_of_the_character_device() {
	need_man
	shows_example stage.4 tools/examples/chardev-hello.c
}

test_install_and_uninstall() {
	run make -s -C "$top_builddir" -o .build/man/stamp -o Makefile install-pages \
		DESTDIR="$PWD" mandir=/man
	assert_status 0
	diff -r -x stamp "$pages" man
	run make -s -C "$top_builddir" -o .build/man/stamp -o Makefile uninstall-pages \
		DESTDIR="$PWD" mandir=/man
	assert_status 0
	assert_eq '' "$(find man -type f)"
}

tap_main "$@"
