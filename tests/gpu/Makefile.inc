SH_TESTS += tests/gpu/test-no-gpu.sh
check_PROGRAMS += tests/gpu/no-gpu
EXTRA_DIST += tests/gpu/on-hardware tests/gpu/checksum.cu tools/bench/gpu-step.cu
AM_TESTS_ENVIRONMENT += export CUDA_STUB='$(CUDA_STUB)' NVCC='$(NVCC)';

if HAVE_CUDA
# So that the one file of a build without CUDA is compiled and linted in this build too.
check_LTLIBRARIES += tests/gpu/libnocuda.la
tests_gpu_libnocuda_la_SOURCES = libstage/gpu/no_cuda.c
tests_gpu_libnocuda_la_CPPFLAGS = $(INTERNAL_CPPFLAGS)

tests/gpu/%.o tests/gpu/%.lo: AM_CPPFLAGS := $(TEST_CPPFLAGS) $(CUDA_CFLAGS)

# Linked as a program is, because libtool would hide it in .libs and fix its path in the tests.
STANDIN = tests/gpu/standin/libcuda.so.1
check_PROGRAMS += tests/gpu/standin/libcuda.so.1
tests_gpu_standin_libcuda_so_1_SOURCES = \
	tests/gpu/standin/capture.c \
	tests/gpu/standin/device.c \
	tests/gpu/standin/entries.c \
	tests/gpu/standin/host.c \
	tests/gpu/standin/internal.h \
	tests/gpu/standin/memory.c \
	tests/gpu/standin/standin.h \
	tests/gpu/standin/stream.c \
	tests/gpu/standin/work.c
tests_gpu_standin_libcuda_so_1_CFLAGS = $(AM_CFLAGS) -fPIC
tests_gpu_standin_libcuda_so_1_LDFLAGS = -Wc,-shared -Wl,-soname,libcuda.so.1,-Bsymbolic
tests_gpu_standin_libcuda_so_1_LDADD =

check_LTLIBRARIES += tests/gpu/libgpurig.la
tests_gpu_libgpurig_la_SOURCES = tests/gpu/gpu-rig.c tests/gpu/gpu-rig.h

# A test finds the stand-in in the folder beside it. Copied elsewhere, it finds the driver.
GPU_LIBS = tests/gpu/libgpurig.la $(LDADD) $(STANDIN)
GPU_LINK_FLAGS = -Wl,--no-as-needed,--disable-new-dtags,-rpath,'$$ORIGIN/standin'

GPU_TESTS = tests/gpu/test-placement tests/gpu/test-puts tests/gpu/test-reads tests/gpu/test-memory \
	tests/gpu/test-sharing tests/gpu/test-batches tests/gpu/test-snapshots
C_TESTS += $(GPU_TESTS) tests/gpu/test-standin
tests_gpu_test_placement_LDADD = $(GPU_LIBS)
tests_gpu_test_placement_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_puts_LDADD = $(GPU_LIBS)
tests_gpu_test_puts_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_batches_LDADD = $(GPU_LIBS)
tests_gpu_test_batches_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_reads_LDADD = $(GPU_LIBS)
tests_gpu_test_reads_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_memory_LDADD = $(GPU_LIBS)
tests_gpu_test_memory_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_sharing_LDADD = $(GPU_LIBS)
tests_gpu_test_sharing_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_snapshots_LDADD = $(GPU_LIBS)
tests_gpu_test_snapshots_LDFLAGS = $(GPU_LINK_FLAGS)
tests_gpu_test_standin_LDADD = $(GPU_LIBS)
tests_gpu_test_standin_LDFLAGS = $(GPU_LINK_FLAGS)
endif

if HAVE_NVCC
C_TESTS += tests/gpu/test-kernel
tests_gpu_test_kernel_LDADD = $(GPU_LIBS)
tests_gpu_test_kernel_LDFLAGS = $(GPU_LINK_FLAGS)
SH_TESTS += tests/gpu/test-on-hardware.sh

check_PROGRAMS += tests/gpu/probe tools/bench/gpu-bench
tools_bench_gpu_bench_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CFLAGS)
tools_bench_gpu_bench_LDADD = libstage/libstage.la $(CUDA_STUB)
tools_bench_gpu_bench_LDFLAGS = -no-install

KERNELS = tests/gpu/checksum.fatbin tools/bench/gpu-step.fatbin
check_DATA = $(KERNELS)
CLEANFILES += $(KERNELS)
NVCCFLAGS = -arch=all-major

%.fatbin: %.cu
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(NVCC) -fatbin $(NVCCFLAGS) -o $@ $<

gpu-programs: $(GPU_TESTS) tests/gpu/test-kernel tests/gpu/probe tools/bench/gpu-bench $(KERNELS) \
	$(filter %.abi3.so,$(check_PROGRAMS))
else
gpu-programs:
	@echo 'The GPU programs need the CUDA Toolkit, with nvcc: see ./configure --help.' >&2; false
endif
.PHONY: gpu-programs
