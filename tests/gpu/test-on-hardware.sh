#!/bin/bash
# The command for a machine with a card. The stand-in, the stub and fake programs play that machine.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

standin=$top_builddir/tests/gpu/standin
venv=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/venv
export top_builddir

[ -f "$top_builddir/libstage/python/libstage/_core.abi3.so" ] ||
	tap_skip_all "the Python extension is not built"
[ ! -e "$venv.lock" ] || flock --shared "$venv.lock" true
export STAGE_PYTHON=${STAGE_PYTHON:-$(PATH=$venv/bin:$PATH command -v python3)}
"$STAGE_PYTHON" -c 'import pytest' 2>/dev/null || tap_skip_all "Python lacks pytest"

make_bundle() {
	"$top_srcdir/tests/gpu/on-hardware" --bundle made
	mv made bundle
}

# fake PROGRAM CODE
fake() {
	printf '#!/bin/bash\n%s\n' "$2" >"bundle/$1"
	chmod +x "bundle/$1"
	(cd bundle && sha256sum on-hardware >checksums)
}

# A bundle whose programs say what they would on a good card.
fake_bundle() {
	local name

	mkdir -p bundle/{lib,python}
	cp "$top_srcdir/tests/gpu/on-hardware" bundle
	fake probe 'echo cuda:0 is GPU-1'
	for name in kernel sharing reads puts memory placement; do
		fake "test-$name" 'printf "1..2\nok 1 a\nok 2 b # SKIP it needs two cards\n"'
	done
	fake gpu-bench 'printf "a (target 1: met)\nb (target 1: met)\n"'
	fake python3 'echo "(target 1: met)"; printf "ok 1 a\n1..1\n" >&3 || true'
	STAGE_PYTHON=$PWD/bundle/python3
}

# expect_failure PROGRAM CODE MESSAGE
expect_failure() {
	fake_bundle
	fake "$1" "$2"
	run bundle/on-hardware
	assert_status 1
	assert_output "^FAILED: $3"
	refute_output '^PASSED'
}

test_a_good_run_passes_and_names_its_skips() {
	fake_bundle
	run bundle/on-hardware
	assert_status 0
	assert_output '^SKIPPED: test-puts: b: it needs two cards$'
	assert_output '^PASSED'
	run bundle/on-hardware test-puts
	assert_status 3
	assert_output '^SKIPPED: training: every case$'
}

test_nothing_less_passes() {
	expect_failure test-puts 'exit 1' 'test-puts: it exited with 1'
	expect_failure test-puts true 'test-puts: not all'
	expect_failure test-puts 'printf "1..2\nok 1 a\n"' 'test-puts: not all'
	expect_failure test-puts 'echo 1..0' 'test-puts: it ran no case'
	expect_failure gpu-bench 'printf "(target 1: met)\n(target 1: missed)\n"' 'gpu-bench: a target'
	expect_failure python3 'echo "(target 1: missed)"' 'training: a target'
	expect_failure python3 'printf "ok 1 a\nok 2 b # SKIP no torch\n1..2\n" >&3' 'pytorch: it skipped'
	expect_failure probe 'echo cuda:0 is GPU-1; kill -TERM $$' 'probe: it exited with 143'
	expect_failure probe 'exit 1' 'probe: it exited with 1'
	# With that variable, Python would leave out the assertions of the tests' helpers.
	PYTHONOPTIMIZE=1 expect_failure python3 '! printenv PYTHONOPTIMIZE || exit 8; exit 7' \
		'pytorch: it exited with 7'
}

test_a_hang_ends_at_its_limit() {
	fake_bundle
	sed -i 's/test-kernel:[0-9]*/test-kernel:1/' bundle/on-hardware
	fake test-kernel 'exec sleep 100'
	run bundle/on-hardware
	assert_status 1
	assert_output '^FAILED: test-kernel: it did not end'
	sed -i 's/^PROBE_SECONDS=.*/PROBE_SECONDS=1/' bundle/on-hardware
	fake probe 'exec sleep 100'
	run bundle/on-hardware
	assert_status 1
	assert_output '^FAILED: probe: it exited with 124'
}

test_a_bundle_is_small_and_whole_and_stands_alone() {
	make_bundle
	[ "$(du -sm bundle | cut -f 1)" -lt 64 ]
	LD_LIBRARY_PATH=$PWD/bundle/lib run ldd bundle/gpu-bench bundle/test-puts
	assert_output 'liburing.*/bundle/lib/'
	refute_output 'standin|\.libs'
	PYTHONPATH=bundle/python "$STAGE_PYTHON" -S -m pytest --version

	ln -s "$CUDA_STUB" libcuda.so.1
	LD_LIBRARY_PATH=$PWD run bundle/on-hardware
	assert_status 4
	assert_output '^SKIP: .*stub'
	rm bundle/python/test_torch_gpu.py
	LD_LIBRARY_PATH=$PWD run bundle/on-hardware
	assert_status 1
	assert_output '^FAILED: the bundle is not whole'
}

test_the_stand_in_runs_a_bundle_but_cannot_pass() {
	make_bundle
	LD_LIBRARY_PATH=$standin run bundle/on-hardware test-kernel
	assert_status 3
	assert_output '^ok 1 kernel'
	assert_output '^INCONCLUSIVE: .*stand-in'
	STAGE_PYTHON=false LD_LIBRARY_PATH=$standin GPU_BENCH_FLAGS='-m 1 -n 8 -k 1' \
		run bundle/on-hardware gpu-bench pytorch
	assert_status 1
	assert_output '^FAILED: pytorch'
	assert_output '^bandwidth: .* of pinned copies'
	assert_output '^step: .* of the longer'
}

test_the_kernel_that_holds_a_stream_assembles() {
	sed -n '/hold_ptx\[\] =/,/;$/s/.*"\(.*\)\\n".*/\1/p' "$top_srcdir/tests/gpu/gpu-rig.c" >hold.ptx
	"${NVCC:-nvcc}" -cubin hold.ptx
	grep -q hold hold.cubin
}

tap_main "$@"
