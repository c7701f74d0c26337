#!/bin/bash
# Scripts and dashboards rely on each line of the files in interface/. More may be printed, and a
# release adds those lines, but none is ever changed or removed.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# has_all FILE: standard input has every line of it.
has_all() {
	local pinned=$top_srcdir/tests/tools/interface/$1 lost

	[ -s "$pinned" ] || fail "$1 pins nothing"
	sort -u >printed
	lost=$(sort "$pinned" | comm -23 - printed)
	[ -z "$lost" ] || fail "stagectl no longer has:"$'\n'"$lost"
}

# A server with every kind of record: a map and a process that hold memory, and a ring.
populate() {
	serve --pool-limit 1G
	bytes_map m --capacity 1
	head -c 4096 /dev/zero >data
	stagectl put m 1 x=data
	park 1 put m 2 x=data
}

# "COMMAND", and "COMMAND OPTION" for each spelling, with "=" after one that takes a value.
list_commands() {
	local command

	for command in $(commands); do
		echo "$command"
		stagectl "$command" --help | awk -v command="$command" '/^Options:/ { on = 1 }
			on && match($0, /^ +(-., )?--[a-z-]+/) {
				value = substr($0, RLENGTH + 1) ~ /^ [^ ]/ ? "=" : ""
				for (i = split(substr($0, 1, RLENGTH), names, /[ ,]+/); i > 1; i--)
					print command, names[i] value
			}'
	done
}

# "PATH TYPE" for each value.
list_keys() {
	stagectl stat --json | /usr/bin/python3 -c '
import json, sys

def walk(path, value):
    if isinstance(value, dict):
        for key, member in value.items():
            walk(f"{path}.{key}", member)
    elif isinstance(value, list):
        for item in value:
            walk(f"{path}[]", item)
    else:
        print(path, type(value).__name__)

walk("", json.load(sys.stdin))'
}

# "NAME TYPE" for each family, and "NAME {LABEL}" for each label of a series.
list_metrics() {
	stagectl stat --prometheus | awk '$2 == "TYPE" { print $3, $4 }
		!/^#/ {
			gsub(/="[^"]*"|}.*/, "")
			for (i = split($0, words, /[{,]/); i > 1; i--)
				print words[1], "{" words[i] "}"
		}'
}

test_commands_and_options() {
	list_commands | has_all commands.txt
}

test_json_keys() {
	need_built JANSSON
	need_python json
	populate
	list_keys | has_all json.txt
}

test_prometheus_names() {
	populate
	list_metrics | has_all prometheus.txt
}

tap_main "$@"
