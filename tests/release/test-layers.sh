#!/bin/bash
# Imports point down the table in docs/architecture.md, and no folder or cycle is large.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

list_sources() {
	find libstage uapi tools tests -name '*.[ch]' -o -name '*.cu'
}

check_layers() {
	local files

	mapfile -t files < <(list_sources)
	run awk -f "$top_srcdir/tests/release/layers.awk" docs/architecture.md "${files[@]}"
}

test_includes_point_down() {
	cd "$top_srcdir" || exit
	check_layers
	assert_status 0
}

test_tools_use_no_private_python_module() {
	run grep -rEn --include='*.py' 'libstage(\.\w+)*\._[a-z]|from libstage\S* import .*\<_' \
		"$top_srcdir/tools"
	assert_status 1
}

test_wrong_includes_are_named() {
	local files

	mapfile -t files < <(cd "$top_srcdir" && list_sources)
	copy_sources docs/architecture.md "${files[@]}"
	mkdir libstage/stray
	echo 'int stray;' >libstage/stray/planted.c
	echo '#include "server/server.h"' >libstage/map/planted.c
	echo '#include "harness/harness.h"' >libstage/core/planted.c
	echo '#include "gpu/driver.h"' >libstage/mem/planted.c
	echo '#include "../../libstage/core/error.h"' >tools/stagectl/planted.c
	echo '#include <core/error.h>' >libstage/python/ext/planted.c
	check_layers
	assert_status 1
	assert_output '^libstage/stray/planted.c:1: its folder is not in the table$'
	assert_output '^libstage/map/planted.c:1: libstage/server/server.h lies above'
	assert_output '^libstage/core/planted.c:1: tests/harness/harness.h lies above'
	assert_output 'include each other$'
	assert_output '^tools/stagectl/planted.c:1: libstage/core/error.h is not a public header$'
	assert_output '^libstage/python/ext/planted.c:1: .* is not a public header$'
}

# check_cycles MOST OBJECT...
check_cycles() {
	nm -A -g "${@:2}" >symbols
	run awk -v most="$1" -f "$top_srcdir/tests/release/cycles.awk" symbols
}

test_no_cycle_in_the_server_or_the_client_has_more_than_10_objects() {
	local objects

	mapfile -t objects < <(grep -Eo 'libstage/(server|client)/\S*\.c\b' \
		"$top_srcdir/libstage/sources.inc" |
		sed -E "s|(.*)/(.*)\.c|$top_builddir/\1/.libs/libinternal_la-\2.o|")
	[ ${#objects[@]} -gt 40 ] || fail "only ${#objects[@]} objects were found"
	check_cycles 10 "${objects[@]}"
	assert_status 0
}

test_a_cycle_is_named() {
	local pair

	for pair in a:b b:c c:a d:a; do
		compile -c -o "${pair%:*}.o" -x c - \
			<<<"void ${pair#*:}(void); void ${pair%:*}(void) { ${pair#*:}(); }"
	done
	check_cycles 3 ./?.o
	assert_status 0
	check_cycles 2 ./?.o
	assert_status 1
	assert_output '^a cycle of 3:( \./[abc]\.o){3}$'
}

test_no_folder_has_more_than_24_c_files() {
	assert_eq '' "$(cd "$top_srcdir" && list_sources | xargs dirname | sort | uniq -c | awk '$1 > 24')"
}

tap_main "$@"
