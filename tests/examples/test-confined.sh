#!/bin/bash
# The example gives the same answer in the places where containers confine it.
# shellcheck source=tests/examples/common.sh
. "${top_srcdir:-.}/tests/examples/common.sh"

io_uring=io_uring_setup,io_uring_enter,io_uring_register

# same_answer COMMAND...: the command runs its further arguments, which are the example's.
same_answer() {
	if [ -d "$real_data" ] && [ -z "${SANITIZER_CFLAGS-}" ]; then
		run "$@" "$example"
		assert_answer '6768 of 10000'
	else
		medium_data
		chmod -R a+rX data
		run "$@" "$example" data
		assert_answer "$medium_answer"
	fi
}

# without_io_uring ERROR MESSAGE CALLS: the library has to find the way out by itself.
without_io_uring() {
	run env STAGE_IO=uring "$refuse" "$1" "$3" "$example"
	assert_error "io_uring.*$2"
	same_answer env -u STAGE_IO "$refuse" "$1" "$3"
}

test_io_uring_forbidden() {
	without_io_uring EPERM 'not permitted' "$io_uring"
}

test_io_uring_and_pidfd_absent() {
	without_io_uring ENOSYS 'not implemented' "$io_uring,pidfd_open"
}

# As an ordinary user, since the limit does not bind root.
test_little_locked_memory() {
	become_user
	ulimit -l 64
	same_answer "${as_user[@]}"
}

test_few_descriptors() {
	ulimit -n 64
	same_answer
}

test_small_dev_shm() {
	local private=(unshare --mount)

	if [ "$(id -u)" -ne 0 ]; then
		private+=(--map-root-user)
		"${private[@]}" true || skip "a mount namespace needs root or user namespaces"
	fi
	private+=(sh -c 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"' -)
	run "${private[@]}" df -k --output=size /dev/shm
	assert_output '^ *1024$'
	same_answer "${private[@]}"
}

test_one_cpu() {
	local cpu

	cpu=$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)
	same_answer taskset -c "$cpu"
}

test_ordinary_user() {
	become_user
	run "${as_user[@]}" id -u
	assert_output '^[1-9][0-9]*$'
	same_answer "${as_user[@]}"
}

tap_main "$@"
