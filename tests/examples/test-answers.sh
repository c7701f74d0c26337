#!/bin/bash
# The example's answers, on the real data and on data sets of awkward sizes.
# shellcheck source=tests/examples/common.sh
. "${top_srcdir:-.}/tests/examples/common.sh"

# gives ANSWER: on the data set in ./data.
gives() {
	run "$example" data
	assert_answer "$1"
}

# dots TRAINING_PIXELS TRAINING_LABELS TEST_PIXELS TEST_LABELS: images of one pixel each.
dots() {
	bytes <<<"$1" | idx "$train_images" "$(wc -w <<<"$1")" 1 1
	bytes <<<"$2" | idx "$train_labels" "$(wc -w <<<"$2")"
	bytes <<<"$3" | idx "$test_images" "$(wc -w <<<"$3")" 1 1
	bytes <<<"$4" | idx "$test_labels" "$(wc -w <<<"$4")"
}

test_real_data() {
	[ -d "$real_data" ] || skip "the package dataset-fashion-mnist is not installed"
	run "$example"
	assert_answer '6768 of 10000'
	assert_output '^rate: [0-9]+ images/s \(70000 in '
	assert_output '^ring: ([0-9]+) submitted, \1 completed, '
}

test_counts_and_sizes() {
	local train tests rows cols correct

	while read -r train tests rows cols correct; do
		noisy_data "$train" "$tests" "$rows" "$cols"
		gives "$correct of $tests"
		assert_output "^rate: .*\($((train + tests)) in "
	done <<-EOF
		0 0 2 2 0
		0 5 2 2 0
		5 0 2 2 0
		1 1 1 1 0
		1 40 3 3 5
		255 257 5 7 64
		256 256 7 5 65
		1024 1025 4 4 213
		2049 513 1 30 143
		40 30 100 90 7
	EOF
}

test_first_class_wins_a_tie() {
	dots '10 30' '7 3' '20' '3'
	gives '1 of 1'
	dots '10 30' '3 7' '20' '3'
	gives '1 of 1'
}

test_class_without_training_images_is_never_chosen() {
	dots '200' '5' '0 0 0' '5 5 0'
	gives '2 of 3'
}

test_means_keep_their_fractions() {
	dots '9 10 10 11' '1 1 0 0' '11 9' '0 1'
	gives '2 of 2'
	dots '9 9 10 10 11' '1 1 1 0 0' '10' '0'
	gives '1 of 1'
	dots '9 10 10 10 11' '1 1 1 0 0' '10' '1'
	gives '1 of 1'
}

test_largest_images() {
	local size=$((512 * 512))

	head -c $((9 * size)) /dev/zero | idx "$train_images" 9 512 512
	bytes <<<'4 4 4 4 4 4 4 4 4' | idx "$train_labels" 9
	head -c $((2 * size)) /dev/zero | idx "$test_images" 2 512 512
	bytes <<<'4 0' | idx "$test_labels" 2
	gives '1 of 2'
}

test_files_of_several_gzip_members() {
	dots '10 30' '7 3' '12 28' '7 3'
	{
		header 2 | gzip
		bytes <<<7 | gzip
		bytes <<<3 | gzip
	} >"$train_labels"
	gives '2 of 2'
}

test_usage() {
	run "$example" --help
	assert_status 0
	assert_output 'Zalando Research'
	for argument in --bogus ''; do
		run "$example" "$argument"
		assert_status 2
		assert_output '^usage: fashion-mnist \[FOLDER\]'
	done
	run "$example" one two
	assert_status 2
}

test_output_that_cannot_be_written() {
	dots '1' '1' '1' '1'
	run sh -c '"$@" >/dev/full' - "$example" data
	assert_error 'standard output'
}

tap_main "$@"
