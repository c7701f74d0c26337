#!/bin/bash
# The interface is compatible with the frozen one, and the check of that tells good from bad.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

command -v abidiff >/dev/null || tap_skip_all "abidiff is missing: run tools/bootstrap extras"
[ "$(getconf LONG_BIT)" = 64 ] || tap_skip_all "the description is of a 64-bit machine"

uapi=uapi/stage/uapi.h
context=libstage/include/stage/context.h
map=libstage/libstage.map

# abi_gives STATUS COMMAND [REGEX...]
abi_gives() {
	local regex

	run tests/release/abi "$2"
	assert_status "$1"
	for regex in "${@:3}"; do
		assert_output "$regex"
	done
}

copy_interface() {
	copy_sources uapi libstage/include "$map" tests/release
}

# grow FILE TAG: adds a member at the struct's end.
grow() {
	plant "$1" "/^struct $2 \{/,/^\};/s/^\};/\tlong long planted;\n};/; /ASSERT_SIZE\($2,/d"
}

test_the_interface_is_compatible() {
	run "$top_srcdir/tests/release/abi" check
	assert_status 0
}

test_the_description_has_no_path_and_no_private_type() {
	run grep -E "(path|comp-dir-path)='[^']*/|<class-decl name='[^s].*size-in-bits" \
		"$top_srcdir/tests/release/libstage.abi"
	assert_status 1
}

test_a_new_function_passes() {
	copy_interface
	plant "$context" 's/^STAGE_API void stage_close.*/&\nSTAGE_API int stage_planted(int how);/'
	echo 'LIBSTAGE_99 { global: stage_planted; };' >>"$map"
	abi_gives 0 check
	abi_gives 0 update
	grep -q "stage_planted@@LIBSTAGE_99" tests/release/libstage.abi
}

test_size_led_structs_may_grow_but_need_new_asserts() {
	copy_interface
	grow "$context" stage_opts
	grow "$uapi" stage_map_stats
	abi_gives 1 check '^MEMBER\(stage_map_stats, planted\)' 'uapi.frozen lacks'
	abi_gives 0 update
	abi_gives 0 check
}

test_new_constants_and_structs_need_asserts() {
	copy_interface
	plant "$uapi" 's/^#define STAGE_ARG_ALIGN.*/&\n#define STAGE_PLANTED 7/
		s/^enum stage_op \{/struct stage_planted {\n__u8 a, b;\n};\n&\nSTAGE_OP_NEW = 99,/'
	abi_gives 1 check '^CONSTANT\(STAGE_PLANTED\)' '^CONSTANT\(STAGE_OP_NEW\)' \
		'^SIZE\(stage_planted\)' '^MEMBER\(stage_planted, b\)'
	abi_gives 0 update
}

test_a_removed_function_fails() {
	copy_interface
	plant "$map" '/\<stage_close;/d'
	abi_gives 1 check 'Removed function' stage_close
}

test_a_renamed_node_fails() {
	copy_interface
	plant "$map" 's/LIBSTAGE_0\.1\>/LIBSTAGE_9/'
	abi_gives 1 check 'incompatible with libstage.abi'
}

test_a_changed_signature_fails() {
	copy_interface
	plant "$context" 's/(stage_close\([^)]*)\)/\1, int how)/'
	abi_gives 1 check 'stage_close' 'incompatible with libstage.abi'
}

test_growth_does_not_hide_a_changed_type() {
	copy_interface
	grow "$context" stage_opts
	plant "$context" 's/^\tconst int \*fields;/\tconst long *fields;/'
	abi_gives 1 check 'stage_opts' 'incompatible with libstage.abi'
}

test_a_struct_without_a_size_may_not_grow() {
	copy_interface
	grow libstage/include/stage/tensor.h stage_tuple
	abi_gives 1 check 'incompatible with libstage.abi' 'stage_tuple has changed its size'
}

test_changed_values_and_offsets_fail_and_are_not_stored() {
	copy_interface
	plant "$uapi" 's/(STAGE_OP_STAT =) 16/\1 98/; s/(define STAGE_SQE_ALL\s+\(1U <<) 9/\1 15/
		/^struct stage_msg \{/,/^\};/{s/ type;/ value;/;t;s/ value;/ type;/}'
	plant "$context" 's/(define STAGE_OPEN_WAIT\s+\(1U <<) 1/\1 30/'
	abi_gives 1 update 'STAGE_OP_STAT has changed' 'STAGE_SQE_ALL has changed' \
		'stage_msg.type has moved' 'STAGE_OPEN_WAIT has changed'
	cmp "$top_srcdir/tests/release/uapi.frozen" tests/release/uapi.frozen
	abi_gives 0 break
	abi_gives 0 check
}

tap_main "$@"
