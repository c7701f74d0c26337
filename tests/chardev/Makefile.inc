FILEOPS_LDADD = tools/stagectl/chardev/libfileops.la $(LDADD)

# Cases that run against both the file operations and a real node.
PORT_CASES = tests/chardev/pipelines.c tests/chardev/port.h \
	tests/chardev/refusals.c tests/chardev/requests.c \
	tests/chardev/talk.c tests/chardev/talk.h

C_TESTS += tests/chardev/test-file
tests_chardev_test_file_SOURCES = $(PORT_CASES) tests/chardev/direct.h \
	tests/chardev/port-direct.c tests/chardev/test-file.c
tests_chardev_test_file_LDADD = $(FILEOPS_LDADD)

C_TESTS += tests/chardev/test-tickets
tests_chardev_test_tickets_SOURCES = tests/chardev/test-tickets.c tests/chardev/present.c \
	tests/chardev/present.h
tests_chardev_test_tickets_LDADD = $(FILEOPS_LDADD)

if HAVE_CUDA
C_TESTS += tests/chardev/test-gpu
tests_chardev_test_gpu_SOURCES = tests/chardev/port-direct.c tests/chardev/talk.c \
	tests/chardev/test-gpu.c
tests_chardev_test_gpu_LDADD = tools/stagectl/chardev/libfileops.la $(GPU_LIBS)
tests_chardev_test_gpu_LDFLAGS = \
	-Wl,--no-as-needed,--disable-new-dtags,-rpath,'$$ORIGIN/../gpu/standin'
tests/chardev/test-gpu.o: AM_CPPFLAGS := $(TEST_CPPFLAGS) $(CUDA_CFLAGS)
endif

C_TESTS += tests/chardev/test-stage-file

EXTRA_DIST += tests/chardev/commands.sh tests/chardev/guest.sh
if HAVE_FUSE
SH_TESTS += tests/chardev/test-node.sh
check_PROGRAMS += tests/chardev/node
tests_chardev_node_SOURCES = $(PORT_CASES) tests/chardev/access.c tests/chardev/node.h \
	tests/chardev/port-node.c tests/chardev/syscalls.c tests/chardev/present.c \
	tests/chardev/present.h
endif
