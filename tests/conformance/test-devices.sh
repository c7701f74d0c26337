#!/bin/bash
# The device core gives the recorded answers, and the replayer notices when it does not.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

replay=$top_builddir/tests/conformance/replay-devices
vectors=$top_srcdir/tests/conformance/device-names.tsv

test_vectors() {
	run "$replay" "$vectors"
	assert_status 0
	assert_output '^600 of 600 vectors passed$'
}

test_one_wrong_answer_in_each_operation() {
	local operations operation line

	mapfile -t operations < <(grep -v '^#' "$vectors" | cut -f 1 | sort -u)
	assert_eq 18 ${#operations[@]}
	for operation in "${operations[@]}"; do
		line=$(grep -n "^$operation"$'\t' "$vectors" | tail -n 1 | cut -d : -f 1)
		awk -F '\t' -v OFS='\t' -v n="$line" 'NR == n { $NF = ($NF == "0") } 1' \
			"$vectors" >wrong.tsv
		run "$replay" wrong.tsv
		assert_status 1
		assert_output "^wrong.tsv:$line: $operation: expected"
		assert_output '^599 of 600'
	done
}

# refuses LINE REGEX: as the second line of a file, after a good one.
refuses() {
	printf 'set_new\t=>\tok\n%b\n' "$1" >bad.tsv
	run "$replay" bad.tsv
	assert_status 1
	assert_output "^bad.tsv:2: $2"
}

test_unknown_operation() {
	refuses 'frobnicate\t=>\tok' 'unknown operation "frobnicate"'
}

test_malformed_lines() {
	refuses 'parse' 'malformed parse: an input is missing'
	refuses 'parse\t\t=>\tfail' 'malformed parse: an input is missing'
	refuses 'parse\t/x\tfail' 'malformed parse: expected =>'
	refuses 'parse\t/x\t=>' 'malformed parse: expected =>'
	refuses 'parse\t/x\t/y\t=>\tfail' 'malformed parse: expected =>'
	refuses 'parse\t/x\t=>\tfail\0x' 'malformed line'
	refuses 'aliases\t/x\t=>\t0' 'malformed aliases: bad device name'
	refuses 'merge\tfirm\t/\t/\t=>\terror' 'malformed merge: expected hard or soft'
	refuses 'full_name\ta\tx\t0\tCPU\t0\t=>\t/' 'malformed full_name: expected an integer'
}

test_answers_of_the_wrong_length() {
	refuses 'parse\t/\t=>\tok' 'parse: expected'
	refuses 'parse\t/x\t=>\tfail\t*' 'parse: expected'
}

test_empty_strings_in_answers() {
	printf 'to_string\t/\t=>\t<empty>\nsplit_device_name\t/gpu:1\t=>\tok\t<empty>\tGPU:1' >a.tsv
	run "$replay" a.tsv
	assert_status 0
	assert_output '^2 of 2'
}

test_no_vectors() {
	: >empty.tsv
	grep '^#' "$vectors" >comments.tsv
	for file in empty.tsv comments.tsv; do
		run "$replay" "$file"
		assert_status 1
		assert_output "^$file: no vectors"
	done
	run "$replay" absent.tsv
	assert_status 1
	run "$replay"
	assert_status 2
}

tap_main "$@"
