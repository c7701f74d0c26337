#!/bin/bash
# The example's processes are killed, stopped and starved while the pipeline is under way.
# shellcheck source=tests/examples/common.sh
. "${top_srcdir:-.}/tests/examples/common.sh"

patience=$(awk "BEGIN { print int(60 * ${STAGE_TEST_TIMEOUT_SCALE:-1}) + 1 }")

eventually() {
	local deadline=$((SECONDS + patience))

	until "$@"; do
		[ "$SECONDS" -lt "$deadline" ] || fail "never came true: $*"
		sleep 0.01
	done
}

# in_state LETTERS PID...: a process that is gone counts as X.
in_state() {
	local pid state

	for pid in "${@:2}"; do
		read -r _ _ state _ 2>/dev/null <"/proc/$pid/stat" || state=X
		[[ $1 == *$state* ]] || return 1
	done
}

# Sets $consumer, $images and $labels, and succeeds once one of the producers has FILE open.
has_opened() {
	read -r consumer 2>/dev/null <pid || return
	read -r images labels <"/proc/$consumer/task/$consumer/children" || :
	[ -n "$labels" ] || return
	for fd in "/proc/$images/fd"/* "/proc/$labels/fd"/*; do
		[ ! "$fd" -ef "$1" ] || return 0
	done
	return 1
}

# start_held FILE BYTES: runs the example, which gets only so many decoded bytes of one file.
start_held() {
	gzip -d <"$1" >plain
	tail -c +$(($2 + 1)) plain | gzip -1 >rest
	rm "$1"
	mkfifo "$1"
	exec 3<>"$1"
	head -c "$2" plain | gzip >&3
	timeout -s KILL "$patience" sh -c 'echo $$ >pid && exec "$@"' - \
		"${confine[@]}" "$example" data >output 2>&1 3>&- &
	job=$!
	eventually has_opened "$1"
	eventually in_state S "$consumer" "$images" "$labels"
}

release() {
	timeout "$patience" cat rest >&3
	exec 3>&-
}

# Sets what run does.
finish() {
	status=0
	wait "$job" 2>/dev/null || status=$?
	output=$(<output)
	tap_command=fashion-mnist
}

# The label producer waits for its file, the image producer for room, and the consumer for both.
start_without_labels() {
	confine=("$@")
	medium_data
	start_held "$train_labels" 300
}

# kill_producer images|labels [COMMAND...]
kill_producer() {
	start_without_labels "${@:2}"
	kill -KILL "${!1}"
	finish
	assert_error "process ${!1}\b"
	in_state X "$images" "$labels" || fail "a producer was left behind"
}

test_image_producer_killed() {
	kill_producer images
}

test_label_producer_killed() {
	kill_producer labels
}

test_producer_killed_in_a_sandbox() {
	kill_producer images env -u STAGE_IO "$refuse" ENOSYS io_uring_setup,pidfd_open
}

# Only a producer connects.
test_producer_killed_while_starting() {
	noisy_data 1 1 1 1
	ulimit -c 0
	run "$refuse" kill connect "$example" data
	assert_error 'the image producer died while starting'
}

test_producer_that_cannot_connect() {
	noisy_data 1 1 1 1
	run "$refuse" EPERM connect "$example" data
	assert_error 'the image producer died while starting'
}

test_consumer_killed() {
	start_without_labels
	kill -KILL "$consumer"
	finish
	eventually in_state XZ "$images" "$labels"
}

# The shell's Ctrl-Z is SIGTSTP, which the kernel discards where there is no job control.
test_stopped_and_continued() {
	start_without_labels
	for _ in 1 2 3; do
		kill -STOP "$consumer" "$images" "$labels"
		eventually in_state T "$consumer" "$images" "$labels"
		kill -CONT "$consumer" "$images" "$labels"
		eventually in_state SXZ "$consumer" "$images" "$labels"
	done
	release
	finish
	assert_answer "$medium_answer"
}

# More labels than a map has room for, all ahead of the first image.
test_labels_fill_the_map() {
	noisy_data 140000 300 1 2
	start_held "$train_images" 16
	release
	finish
	assert_answer '53 of 300'
}

tap_main "$@"
