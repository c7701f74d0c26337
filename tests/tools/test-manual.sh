#!/bin/bash
# stagectl's help, manual and completion agree with the program.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# complete_line WORD...: what bash would offer for the last word.
complete_line() {
	COMP_WORDS=("$@")
	COMP_CWORD=$(($# - 1))
	COMPREPLY=()
	_stagectl stagectl "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}" || :
	echo "${COMPREPLY[*]}"
}

test_the_man_page_has_every_command_and_option() {
	local command option

	sed 's/\\-/-/g' "$top_srcdir/docs/man/stagectl.1" >page
	commands | grep -qx doctor
	for command in $(commands); do
		expect 0 "^usage: stagectl $command " "$command" --help
		refute_output '.{81}'
		grep -q "^\.SS \"\?$command\b" page || fail "the man page lacks $command"
		while read -r option; do
			grep -q -- "$option\b" page || fail "the man page lacks $command $option"
		done < <(grep -Eo -- '--[a-z][a-z-]+' <<<"$output")
	done
}

test_the_man_page_formats_without_a_warning() {
	need_program man
	LC_ALL=C.UTF-8 MANWIDTH=80 man --warnings -l "$top_srcdir/docs/man/stagectl.1" >page 2>said
	assert_eq '' "$(cat said)"
	grep -q 'EXIT STATUS' page
}

# run_page NAME: runs the commands that a page prints. They name endpoints, so isolate first.
run_page() {
	awk '/^```/ { on = $0 == "```sh"; next } on' "$top_srcdir/docs/$1.md" >commands
	run bash -ec 'python3() { /usr/bin/python3 "$@"; }
		trap "kill \$(jobs -pr) 2>/dev/null || :" EXIT
		. ./commands'
	assert_status 0
}

test_the_commands_of_the_guide() {
	need_python numpy
	isolate --net
	run_page stagectl
	assert_output '^second$'
	cmp x.npy x2.npy
}

test_the_commands_of_the_page_on_statistics() {
	need_built JANSSON
	isolate --net
	run_page statistics
	assert_output '^Map "shards" is stalled'
	grep -q '^stage_map_parked_puts{server="demo",map="shards"} 2$' stage.prom
}

test_the_commands_of_the_page_on_snapshots() {
	isolate --net
	run_page snapshots
	assert_eq first "$(cat job.txt)"
}

test_completion() {
	# shellcheck source=tools/stagectl/completion/stagectl
	. "$top_srcdir/tools/stagectl/completion/stagectl"
	serve -e ./other.sock
	# shellcheck disable=SC2016
	for name in batches 'big one' 'b$(touch ran)' labels; do
		stagectl create -e ./other.sock "$name" -f int8
	done
	assert_eq 'pop popitem' "$(complete_line stagectl po)"
	assert_eq '--memory-limit' "$(complete_line stagectl create --me)"
	assert_eq 'labels' "$(complete_line stagectl pop -e ./other.sock --timeout 1s l)"
	assert_eq 'labels' "$(complete_line stagectl --endpoint = ./other.sock rm batches l)"
	assert_eq '' "$(complete_line stagectl pop -e ./other.sock batches l)"
	# shellcheck disable=SC2016
	assert_eq 'b\$\(touch\ ran\) batches big\ one' \
		"$(complete_line stagectl -e ./other.sock clear b)"
	[ ! -e ran ] || fail "a map's name was run"
}

tap_main "$@"
