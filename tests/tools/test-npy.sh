#!/bin/bash
# shellcheck disable=SC2119 # serve needs no option
# Arrays that NumPy saves come back equal, and bad files are refused by name.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

arrays() {
	need_python numpy
	serve
	/usr/bin/python3 "$top_srcdir/tests/tools/arrays.py" "$1"
}

test_every_dtype_version_shape_and_order() {
	arrays round_trips
}

test_arrays_larger_than_a_chunk() {
	arrays large
}

test_several_arrays_in_one_pipe() {
	arrays pipes
}

test_refusals() {
	arrays refusals
}

test_an_npz_file_fills_the_fields_of_its_names() {
	need_built LIBZIP
	arrays npz
}

test_a_safetensors_file_fills_the_fields_of_its_names() {
	need_built JANSSON
	arrays safetensors
}

test_a_dtype_that_npy_lacks_is_not_written_as_another() {
	local dtype

	serve
	printf 12345678 >raw
	for dtype in bfloat16 complex32 float8_e4m3fn float8_e5m2; do
		stagectl create "$dtype" --field "x:$dtype"
		stagectl put "$dtype" 1 x=raw --raw
		expect 1 "^stagectl: out.npy: .* is $dtype, which .npy cannot express" \
			pop "$dtype" 1 x=out.npy
		expect 1 'cannot express' popitem "$dtype" x=-
		[ ! -e out.npy ] || fail "$dtype was written"
		stagectl pop "$dtype" 1 x=out --raw --no-wait
		cmp raw out
	done
}

test_other_files_are_raw_bytes_on_a_uint8_field() {
	serve
	stagectl create m -f a:uint8 -f b:uint8 -f c:uint8:?,3 -f d:uint8
	printf '\x93NUMPY, but not by name' >a.bin
	: >empty
	head -c 300000 /dev/urandom >c.bin
	stagectl put m 1 a=a.bin b=empty c=<(cat c.bin) d=- < <(cat c.bin)
	expect 0 '^c +uint8 +100000,3 +300000$' get m 1
	stagectl pop m 1 a=a.out b=b.out c=c.out d=- --raw | cmp c.bin
	cmp a.bin a.out
	cmp empty b.out
	cmp c.bin c.out
	expect 1 'a.bin: it has 23 bytes, but field "c" takes a multiple of 3' put m 2 c=a.bin
}

tap_main "$@"
