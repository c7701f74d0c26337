#!/bin/bash
# The command for a machine with a card, with the stand-in and the stub playing that machine.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

on_hardware=$top_srcdir/tests/gpu/on-hardware
standin=$top_builddir/tests/gpu/standin
export top_builddir

test_skips_without_a_card_and_says_why() {
	ln -s "$CUDA_STUB" libcuda.so.1
	LD_LIBRARY_PATH=$PWD run "$on_hardware"
	assert_status 4
	assert_output '^SKIP: .*stub'
}

test_a_bundle_is_small_and_stands_alone() {
	"$on_hardware" --bundle made
	mv made moved
	[ "$(du -sm moved | cut -f 1)" -lt 64 ]
	LD_LIBRARY_PATH=$PWD/moved/lib run ldd moved/gpu-bench moved/test-puts
	assert_output 'liburing.*/moved/lib/'
	refute_output 'standin|\.libs'
}

test_a_bundle_runs_the_kernel_and_the_benchmark() {
	"$on_hardware" --bundle bundle
	LD_LIBRARY_PATH=$standin GPU_BENCH_FLAGS='-m 1 -n 8 -k 1' \
		run bundle/on-hardware test-kernel gpu-bench
	assert_status 0
	assert_output '^ok 1 kernel'
	assert_output '^card: Stand-in 0'
	assert_output '^bandwidth: .* of pinned copies'
	assert_output '^step: .* of the longer'
}

test_a_failure_is_reported() {
	"$on_hardware" --bundle bundle
	rm bundle/checksum.fatbin
	LD_LIBRARY_PATH=$standin run bundle/on-hardware test-kernel
	assert_status 1
	assert_output '^FAILED: test-kernel'
}

tap_main "$@"
