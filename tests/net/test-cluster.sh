#!/bin/bash
# Cluster descriptions and names, and the walk-through of the page on hosts.
# shellcheck source=tests/net/common.sh
. "${top_srcdir:-.}/tests/net/common.sh"

cluster='"cluster": {"chief": ["127.0.0.1:1"], "worker": {"0": "127.0.0.1:2", "5": "[::1]:3"}}'

# Each block runs on the host that its first line names. Its servers last until the page ends.
test_the_commands_of_the_page() {
	local block

	[ "$STAGE_TEST_HOSTS" = apart ] || skip "the page names hosts and ports"
	need_built OPENSSL
	unset STAGE_ENDPOINT STAGE_SECRET_FILE
	awk '/^```/ { on = $0 == "```sh"; nr += on; next } on { print >("block" nr) }' \
		"$top_srcdir/docs/hosts.md"
	trap '[ ! -s servers ] || kill $(<servers)' EXIT
	for block in block?; do
		on "$(sed -n '1s/^# on //p' "$block")"
		timeout 60 "${on[@]}" bash -ec "trap 'jobs -p >>servers' EXIT; . ./$block" \
			>>said 2>&1 || fail "$block: $(cat said)"
	done
	run cat said
	assert_output '^hello from node1$'
	assert_output '^/job:chief/replica:0/task:0/device:CPU:0 .* local$'
	assert_output '^/job:worker/replica:0/task:0/device:CPU:0 .* tls://node1:7100$'
}

test_description_gives_a_server_its_task() {
	export TF_CONFIG="{$cluster, \"task\": {\"type\": \"worker\", \"index\": 5}, \"trial\": 1}"
	serve
	expect 0 '^/job:worker/replica:0/task:5/device:CPU:0 .* local$' devices
	assert_output '^/job:chief/replica:0/task:0/device:CPU:0 .* ucx://127.0.0.1:1$'
	assert_output '^/job:worker/replica:0/task:0/device:CPU:0 .* ucx://127.0.0.1:2$'
	assert_eq 3 "$(grep -c 'CPU:0' <<<"$output")"

	expect 0 '' create own --field x:uint8 --device /job:worker/device:CPU:0
	expect 0 '^winner: +/job:worker/replica:0/task:5/device:CPU:0' resolve cpu
	for device in /job:worker/task:0 /job:worker/task:0/cpu:0 /task:0/job:worker/gpu:1; do
		expect 1 'another task.* /job:worker/task:0, which is ucx://127.0.0.1:2$' \
			create other --field x:uint8 --device "$device" --soft-placement
		expect 1 'another task.* /job:worker/task:0, which is ucx://127.0.0.1:2$' \
			resolve "$device"
	done
	expect 1 "not this server's" create other --field x:uint8 --device /job:ps
	stop_server

	serve --job mine --task 2
	expect 0 '^/job:mine/replica:0/task:2/device:CPU:0 .* local$' devices
	assert_output ' ucx://\[::1\]:3$'
	stop_server
}

test_names_of_tasks_are_endpoints() {
	need_built UCX
	find_port
	echo "{\"cluster\": {\"ps\": [\"127.0.0.1:$port\"], \"w\": [\"127.0.0.1:1\", \"127.0.0.1:2\"]}}" >c.json
	export TF_CONFIG='not read, since a file comes first' STAGE_CLUSTER_FILE=c.json
	serve --listen /job:ps/task:0
	for name in /job:ps /job:ps/task:0 /task:0/job:ps /job:ps/replica:0/task:0/device:CPU:0; do
		expect 0 '^/job:ps/replica:0/task:0/device:CPU:0 .* local$' devices -e "$name"
	done
	stop_server

	expect 1 'no server is at "ucx://127.0.0.1:2"$' ls -e /job:w/task:1
	expect 1 'more than one task' ls -e /job:w
	expect 1 'no task of the cluster, which has /job:ps/task:0, /job:w/task:0, /job:w/task:1$' \
		ls -e /job:w/task:2
	expect 1 'bad device name' ls -e /job:w/task:x
	expect 1 'has no "task"' serve --listen self
	expect 1 '"absent": .*No such file' ls -e /job:ps --cluster-file absent
	unset TF_CONFIG STAGE_CLUSTER_FILE
	expect 1 'set TF_CONFIG or STAGE_CLUSTER_FILE' ls -e /job:ps
}

test_descriptions_as_people_write_them() {
	local text

	make_secret
	while read -r text; do
		printf '%b' "$text" >c.json
		expect 1 'no server is at "ucx://127.0.0.1:1"' ls --cluster-file c.json -e /job:w/task:0
	done <<-'EOF'
		\xef\xbb\xbf{"cluster": {"w": ["127.0.0.1:1"]}}
		\r\n{\r\n\t"cluster": {"w": ["ucx://127.0.0.1:1"], "ps": []}\r\n}\r\n
		{"cluster": {"w": ["127.0.0.1:1"]}, "task": {"type": "w", "index": "0"}}
		{"cluster": {"w": ["127.0.0.1:1"]}, "task": {"type": "evaluator"}, "environment": "cloud"}
		{"cluster": {"w": ["127.0.0.1:1"]}, "task": {"type": "w", "index": 0.0}}
		{"cluster": {"w": ["127.0.0.1:1"]}, "task": null}
	EOF
}

test_bad_descriptions_say_what_is_wrong() {
	local text reason

	while IFS='|' read -r text reason; do
		printf '%b' "$text" >c.json
		expect 1 "^stagectl: .*$reason" ls --cluster-file c.json -e /job:w/task:0
	done <<-'EOF'
		|"c.json": line 1, column 0: not JSON
		{'cluster': {}}|line 1, column 2: not JSON
		{"cluster": {\n"w": ["a:1",]}}|line 2, column 13: not JSON
		\xff\xfe{\0}\0|UTF-16
		[]|not an object
		{"w": ["a:1"]}|needs a "cluster"
		{"cluster": []}|not an object of jobs
		{"cluster": {"w": "a:1"}}|job "w" is not a list
		{"cluster": {"w": ["a:1"], "w": ["b:1"]}}|duplicate
		{"cluster": {"w": ["a"]}}|/job:w/task:0: .*port
		{"cluster": {"w": ["a:1,b:1"]}}|/job:w/task:0: .*does not name a host
		{"cluster": {"w": ["a:1", 7000]}}|/job:w/task:1: .*not a string
		{"cluster": {"w": {"x": "a:1"}}}|"x" is not the number
		{"cluster": {"w": {"01": "a:1"}}}|leading zero
		{"cluster": {"w": {"2147483648": "a:1"}}}|below 2\^31
		{"cluster": {"w/task:1": ["a:1"]}}|a job is a letter
		{"cluster": {"w": ["a:1"]}, "task": {"type": "W"}}|"task" is wrong: "/job:W/task:0" is no task
		{"task": {"index": 1}}|"task" has no "type"
		{"task": {"type": "w", "index": true}}|is not a number
		{"task": {"type": "w", "index": -1}}|"-1" is not the number
		{"task": {"type": "w", "index": 1.5}}|"1.5" is not the number
	EOF
	TF_CONFIG='{' expect 1 '^stagectl: TF_CONFIG: line 1' serve --listen self
	expect 1 '"c.json": .*is not the number' serve --cluster-file c.json
}

test_a_description_that_is_not_needed_stops_no_server() {
	local text

	for text in '{' '{"cluster": {"worker": ["grpc://127.0.0.1:1"]}, "task": {"type": "worker"}}' \
		'{"cluster": {"data-worker": ["localhost"]}}' '{"task": {"index": 0}}'; do
		TF_CONFIG=$text serve
		expect 0 '^/job:localhost/replica:0/task:0/device:CPU:0 ' devices
		stop_server
	done
	STAGE_CLUSTER_FILE=absent serve
	stop_server
}

tap_main "$@"
