#!/bin/bash
# Imports point down the table in docs/architecture.md.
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

tap_main "$@"
