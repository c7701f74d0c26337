#!/bin/bash
# The replayer of test-maps.sh notices wrong answers and bad traces.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

replay=$top_builddir/tests/conformance/replay-maps
traces=$top_srcdir/tests/conformance/map-traces.txt
map='map ordered=0 capacity=1 memory_limit=0 dtypes=u8'

# blames FILE LINE REGEX: against either server.
blames() {
	for server in embedded remote; do
		run "$replay" "--$server" "$1"
		assert_status 1
		assert_output "^$1:$2: $server: $3"
		refute_output 'passed|Sanitizer'
	done
}

# spoil REGEX REPLACEMENT: on the first line of the traces that matches.
spoil() {
	local line

	line=$(grep -Enm 1 -- "$1" "$traces" | cut -d : -f 1)
	[ -n "$line" ] || fail "no trace matches '$1'"
	sed -E "${line}s/$1/$2/" "$traces" >wrong.txt
	blames wrong.txt "$line" expected
}

test_wrong_result_of_a_put() {
	local from to

	for from in ok invalid exhausted pending; do
		for to in ok invalid exhausted pending; do
			[ $from = $to ] || spoil "^(put .* => )$from\$" "\\1$to"
		done
	done
}

test_wrong_result_of_a_read() {
	for verb in pop peek popitem; do
		spoil "^($verb .* => )ok .*" '\1invalid'
		spoil "^($verb .* => )ok .*" '\1pending'
		spoil "^($verb .* => )pending" '\1invalid'
		spoil "^($verb .* => )invalid" '\1ok shape=s fill=1'
	done
}

test_wrong_tensors() {
	for verb in pop peek popitem 'done'; do
		spoil "^($verb .* fill=)1[0-9]+" '\199'
		spoil "^($verb .* shape=)s" '\11'
	done
	spoil '^(pop .* shape=)2x2 ' '\14 '
	spoil '^(pop .* fill=.*,)1[0-9]+$' '\199'
	spoil '^(pop .* shape=[^, ]*),[^, ]* (fill=[0-9]*),[0-9]*$' '\1 \2'
}

test_wrong_key() {
	spoil '^(popitem .* key=)[-0-9]+' '\177'
	spoil '^(done .* key=)[-0-9]+' '\177'
}

test_wrong_counts() {
	spoil '^size => 1' 'size => 2'
	spoil '^incomplete => 1' 'incomplete => 0'
	spoil '^clear => ok' 'clear => invalid'
}

# wrong_case LINE REGEX RECORD...: the records follow a map, so the first is on line 2.
wrong_case() {
	printf '%s\n' "$map" "${@:3}" >case.txt
	blames case.txt "$1" "$2"
}

test_wrong_waits() {
	local pop='pop id=1 key=1 idx=0 => pending' put='put id=2 key=1 idx=0 shape=s fill=5 => ok'
	local released='done id=1 => ok shape=s fill=5'

	wrong_case 2 'the case ends with id=1 pending' "$pop"
	wrong_case 2 'the case ends with id=1 pending' "$pop" "$map"
	wrong_case 3 'id=1 is still parked' "$pop" "$released" "$put"
	wrong_case 3 'id=1 ended .* no done line' "$pop" "$put"
	wrong_case 3 'id=1 ended .* no done line' "$pop" "$put" 'size => 0' "$released"
	wrong_case 5 'id=1 is not pending' "$pop" "$put" "$released" "$released"
	wrong_case 3 'only one reader' "$pop" "${pop/id=1/id=2}"
	wrong_case 4 'id=2 ended .* no done line' "${put/id=2/id=1}" \
		'put id=2 key=2 idx=0 shape=s fill=5 => pending' 'clear => ok'
}

test_malformed_lines() {
	local line

	while IFS= read -r line; do
		printf '%s\n%b\n' "$map" "$line" >bad.txt
		run "$replay" bad.txt
		assert_status 1
		assert_output '^bad.txt:2: malformed'
	done <<-EOF

		frobnicate => ok
		size
		size  => 0
		size => 0\\0
		size => $(printf '%0200d' 0)
		$map,u16
		$map,u8,u8,u8,u8
		${map/ordered=0/ordered=2}
		pop id=2 key=1 idx=0 => pending
		pop id=1 key=9223372036854775808 idx=0 => pending
		pop id=1 key=1 idx= => invalid
		pop id=1 key=1 idx=2147483648 => invalid
		pop id=1 key=1 idx=0,1,2,3,4 => invalid
		popitem id=1 key=1 idx=0 => pending
		put id=1 key=1 idx=0 shape=s,s fill=1,1 => ok
		put id=1 key=1 idx=0 shape=1x1x1x1 fill=1 => ok
		put id=1 key=1 idx=0 shape=4294967296x4294967296 fill=0 => ok
		put id=1 key=1 idx=0 shape=s fill=251 => ok
		put id=1 key=1 idx=0 shape=0 fill=1 => ok
	EOF
}

test_no_case() {
	: >empty.txt
	grep '^#' "$traces" >comments.txt
	echo 'size => 0' >no-map.txt
	for file in empty.txt comments.txt no-map.txt absent.txt; do
		run "$replay" "$file"
		assert_status 1
		assert_output "^$file:"
	done
}

test_large_tensors_and_no_last_newline() {
	printf '%s\n%s\n%s' "${map/u8/f64}" 'put id=1 key=1 idx=0 shape=100x100x3 fill=250 => ok' \
		'popitem id=2 idx=0 => ok key=1 shape=100x100x3 fill=250' >large.txt
	run "$replay" --remote large.txt
	assert_status 0
	assert_eq 'remote: 1 cases passed (3 records)' "$output"
}

test_endpoint_without_a_server() {
	run "$replay" --endpoint ./absent.sock "$traces"
	assert_status 1
	assert_output 'absent.sock'
	refute_output passed
}

test_usage() {
	run "$replay" --help
	assert_status 0
	run "$replay"
	assert_status 2
	run "$replay" --bogus "$traces"
	assert_status 2
}

tap_main "$@"
