#!/bin/bash
# Each way of having no GPU. The first libcuda.so.1 on the loader's path hides any other.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

# expect_no_gpu REASON
expect_no_gpu() {
	LD_LIBRARY_PATH=$PWD:${LD_LIBRARY_PATH-} REASON=$1 run "$top_builddir/tests/gpu/no-gpu"
	assert_status 0
}

if grep -q '^#define HAVE_CUDA' "$top_builddir/config.h"; then
	test_without_a_driver() {
		touch libcuda.so.1
		expect_no_gpu 'cannot load the CUDA driver'
	}

	test_with_a_driver_and_no_card() {
		ln -s "$top_builddir/tests/gpu/standin/libcuda.so.1" .
		CUDA_VISIBLE_DEVICES='' expect_no_gpu CUDA_ERROR_NO_DEVICE
	}

	# cuInit is called only once every entry point has been found, each at its version.
	test_nvidias_driver_has_every_entry_point() {
		local driver=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/root/usr/lib/libcuda.so.1

		[ -f "$driver" ] || skip "NVIDIA's libcuda is not unpacked: see tools/bootstrap extras"
		ln -s "$driver" .
		CUDA_VISIBLE_DEVICES='' expect_no_gpu 'cuInit gave CUDA_ERROR_'
	}
else
	test_built_without_cuda() {
		expect_no_gpu 'built without CUDA'
	}
fi

if [ -n "${CUDA_STUB-}" ]; then
	test_with_the_toolkits_stub() {
		ln -s "$CUDA_STUB" libcuda.so.1
		expect_no_gpu "the Toolkit's stub"
	}
fi

tap_main "$@"
