#!/bin/bash
# Whatever is wrong with a file, the consumer hears of it through an abort that names it.
# shellcheck source=tests/examples/common.sh
. "${top_srcdir:-.}/tests/examples/common.sh"

# blames FILE REGEX
blames() {
	run "${as_user[@]}" "$example" data
	assert_error "aborted: $1: $2"
}

# each_file REGEX COMMAND...: the command spoils $file, of which ./good is a copy.
each_file() {
	local file

	[ -d data ] || noisy_data 600 300 3 2
	for file in "$train_images" "$train_labels" "$test_images" "$test_labels"; do
		cp "$file" good
		"${@:2}"
		blames "$file" "$1"
		rm -rf "$file"
		mv good "$file"
	done
}

remove() { rm "$file"; }
make_folder() { rm "$file" && mkdir "$file"; }
forbid() { chmod 0 "$file"; }
raw() { "$@" <good >"$file"; }
decoded() { gzip -d <good >plain && "$@" <plain | gzip >"$file"; }
append() { cat && printf %s "$1"; }

# flip OFFSET: inverts one byte of its input. A negative offset counts from the end.
flip() {
	od -An -v -tu1 -w1 | awk -v at="$1" '
		{ byte[NR - 1] = $1 }
		END { for (i = 0; i < NR; i++) print i == (at + NR) % NR ? 255 - byte[i] : byte[i] }
	' | bytes
}

test_missing() {
	each_file 'No such file' remove
	rm -r data
	blames 'data/train-.*' 'No such file'
}

test_unreadable() {
	each_file 'Is a directory' make_folder
	become_user
	each_file 'Permission denied' forbid
}

test_cut_off_gzip() {
	for size in 0 5 100; do
		each_file 'the file is cut off' raw head -c "$size"
	done
}

test_cut_off_in_the_trailer() {
	for size in -1 -4 -8; do
		each_file 'the file is cut off' raw head -c "$size"
	done
}

test_cut_off_before_compression() {
	for size in 6 -1; do
		each_file 'the file is cut off' decoded head -c "$size"
	done
}

test_corrupt() {
	each_file 'the gzip data is corrupt' raw gzip -d
	each_file 'the gzip data is corrupt' raw flip -1
	each_file 'the gzip data is corrupt' raw flip -8
	each_file '' raw flip 60
}

test_wrong_magic() {
	each_file 'the magic number is wrong' decoded flip 2
	cp "$train_images" "$train_labels"
	blames "$train_labels" 'the magic number is wrong'
}

test_trailing_data() {
	each_file 'there is data after the last item' decoded append x
	each_file 'the gzip data is corrupt' raw append junk
	each_file '' raw append x
}

test_bad_file_of_no_items() {
	noisy_data 0 0 2 2
	each_file 'the file is cut off' raw head -c -1
}

test_counts_that_differ() {
	for count in 0 299 301 200000; do
		noisy_data 300 300 2 2
		head -c "$count" /dev/zero | idx "$test_labels" "$count"
		blames "$test_labels" "$count labels, but ${test_images#*/} has 300 images"
		mv "$test_labels" "$train_labels"
		head -c 300 /dev/zero | idx "$test_labels" 300
		blames "$train_labels" "$count labels, but ${train_images#*/} has 300 images"
	done
}

test_sizes_that_differ() {
	noisy_data 5 5 2 3
	noisy_set "$test_images" "$test_labels" 5 3 2 1
	blames "$test_images" "images of 3x2, but $train_images has 2x3"
}

test_absurd_sizes() {
	noisy_data 1 1 2 2
	for size in 0x2 2x0 513x512 65536x65536 4294967295x4294967295; do
		idx "$train_images" 1 "${size%x*}" "${size#*x}" </dev/null
		blames "$train_images" "images of $size, but they must have"
	done
}

test_absurd_count() {
	noisy_data 1 1 2 2
	idx "$train_images" 4294967295 2 2 </dev/null
	head -c 1000 /dev/zero | idx "$train_labels" 4294967295
	blames 'data/train-.*' 'the file is cut off'
}

test_label_that_is_no_class() {
	noisy_data 2 2 2 2
	bytes <<<'9 10' | idx "$test_labels" 2
	blames "$test_labels" 'label 10 is not a class'
}

tap_main "$@"
