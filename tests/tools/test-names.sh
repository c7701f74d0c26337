#!/bin/bash
# shellcheck disable=SC2119 # serve needs no option
# Names stay text, and stay distinct, in everything that stagectl prints.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# shellcheck disable=SC1003
names=(plain 'plain ' ' plain' 'say "hi"' "it's" 'back\slash' 'end\' '%s%n' 'x"} 1' $'two\nlines'
	'two\nlines' $'tab\there' $'\r' $'\e[2J\e]0;title\a' $'\xc2\x9b31m' $'\x7f' 'données' '批处理'
	'🙂' $'e\xcc\x81' $'pl\xe2\x80\x8bain' $'\xe2\x80\xaeevil' $'\xff' $'\xfe' '\xff'
	$'\xef\xbf\xbdff' $'\xc0\xaf' $'\xed\xa0\x80' $'\xf4\x90\x80\x80' $'cut\xe6\x89')

hostile_maps() {
	local name

	STAGE_ENDPOINT=$'./"\e[1m\n\xff.sock'
	serve
	echo payload >data
	for name in "${names[@]}"; do
		stagectl create "$name" --field "$name:uint8"
		stagectl put "$name" 1 "$name=data"
	done
}

# verify CASE FILE
verify() {
	need_python json
	/usr/bin/python3 "$top_srcdir/tests/tools/names.py" "$1" "$2" "${names[@]}"
}

test_tables() {
	hostile_maps
	stagectl ls >listed
	verify table listed
	LC_ALL=C stagectl ls | cmp listed
	grep -F '批处理  ' listed
	grep -F '\x1b[2J\x1b]0;title\x07  ' listed
	stagectl create $'\e[1m' --field x:uint8 --field $'\e[2m\n:uint8'
	stagectl put $'\e[1m' 1 x=data
	park 1 get $'\e[1m' 1
	{
		stagectl stat
		stagectl stat --interval 1ms --count 1
		stagectl waits
		stagectl get "${names[13]}" 1
		stagectl servers "$STAGE_ENDPOINT"
	} >printed
	verify text printed
	grep -F 'missing \x1b[2m\n' printed
}

test_error_messages() {
	local name

	serve
	for name in "${names[@]}"; do
		! stagectl clear "$name" 2>>said || fail "the map exists"
	done
	verify lines said
}

test_json() {
	need_built JANSSON
	hostile_maps
	stagectl stat --json >stats
	verify json stats
}

test_prometheus() {
	hostile_maps
	stagectl stat --prometheus >exposed
	verify labels exposed
	need_program promtool
	promtool check metrics <exposed
}

tap_main "$@"
