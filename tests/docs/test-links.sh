#!/bin/bash
# What the README and the pages point to is there: files, headings and names in the code.
# Backquotes are Markdown's here.
# shellcheck disable=SC2016
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

PAGES=("$top_srcdir/README.md" "$top_srcdir"/docs/*.md)

prose() {
	awk '/^ *```/ { code = !code; next } !code' "$1"
}

# As GitHub derives them from the headings.
anchors() {
	prose "$1" | sed -nE '/^#+ /{s/^#+ //; s/[^[:alnum:] _-]//g; s/ /-/g; s/.*/\L&/p}'
}

# dead_links PAGE
dead_links() {
	local link file

	prose "$1" | grep -oP '\]\(\K(?!https?:)[^)]+' | while read -r link; do
		file=${1%/*}/${link%%#*}
		[[ $link != \#* ]] || file=$1
		if [ ! -e "$file" ]; then
			echo "${1##*/}: $link"
		elif [[ $link == *#* ]] && ! anchors "$file" | grep -qx -- "${link#*#}"; then
			echo "${1##*/}: $link"
		fi
	done
}

# dead_paths PAGE: a program counts as there if its source is. The tarball has no .ci.
dead_paths() {
	local path

	prose "$1" | grep -oP '`\K(libstage|uapi|tools|tests|docs)/[\w./*-]*' | while read -r path; do
		compgen -G "$top_srcdir/$path*" >/dev/null || echo "${1##*/}: $path"
	done
}

# dead_names PAGE: the public functions, structs and constants that no header has.
dead_names() {
	local name

	prose "$1" | grep -oP '`\K(stage_\w+(?=\(\))|struct stage_\w+|STAGE_\w*[A-Z0-9](?=[`(]))' |
		sort -u | while read -r name; do
		grep -rqw -- "$name" "$top_srcdir/libstage/include" "$top_srcdir/uapi" ||
			is_a_variable "$name" || echo "${1##*/}: $name"
	done
}

is_a_variable() {
	grep -rqE --include='*.[ch]' --include='*.sh' --include='*.py' --include=pytorch \
		"(\"$1\"|\\$\\{$1[:-])" "$top_srcdir"/{libstage,tools,tests}
}

# strayed_names PAGE: in a table's row that starts with a C file, that file defines each function
# and has each other name.
strayed_names() {
	local file rest name pattern

	sed -nE 's/^\| `([^`]*\.[ch])` \|/\1/p' "$1" | while read -r file rest; do
		grep -oP '`\K\w+(\(\))?(?=`)' <<<"$rest" | while read -r name; do
			pattern="\\<$name\\>"
			[[ $name != *\) ]] || pattern="^[a-z_].*[ *]${name%()}\\("
			grep -qE -- "$pattern" "$top_srcdir/$file" || echo "$file: $name"
		done
	done
}

none_of() {
	local page

	assert_eq '' "$(for page in "${PAGES[@]}"; do "$1" "$page"; done)"
}

test_links_lead_somewhere() {
	printf '%s\n' '# It'\''s `here`' '[a](#its-here) [b](#gone) [c](gone.md) [d](page.md)' >page.md
	assert_eq 'page.md: #gone page.md: gone.md' "$(dead_links ./page.md | xargs)"
	none_of dead_links
}

test_paths_exist() {
	echo '`tools/bootstrap deps` and `libstage/gone.c`' >page.md
	assert_eq 'page.md: libstage/gone.c' "$(dead_paths page.md)"
	none_of dead_paths
}

test_public_names_exist() {
	echo '`stage_put()`, `stage_gone()`, `STAGE_IO` and `STAGE_GONE`' >page.md
	assert_eq 'page.md: STAGE_GONE page.md: stage_gone' "$(LC_ALL=C dead_names page.md | xargs)"
	none_of dead_names
}

test_the_tour_of_the_code_is_true() {
	echo '| `libstage/server/op/tuple.c` | `op_put()` calls `map_put()`. |' >page.md
	assert_eq 'libstage/server/op/tuple.c: map_put()' "$(strayed_names page.md)"
	assert_eq '' "$(strayed_names "$top_srcdir/docs/contributing.md")"
}

test_the_readme_lists_every_page() {
	local page

	for page in "$top_srcdir"/docs/*.md; do
		grep -qF "](docs/${page##*/}) |" "$top_srcdir/README.md" || fail "no row for $page"
	done
}

tap_main "$@"
