check_LTLIBRARIES += tests/server/libtrouble.la
tests_server_libtrouble_la_SOURCES = \
	tests/server/crew.c \
	tests/server/crew.h \
	tests/server/parcel.c \
	tests/server/parcel.h \
	tests/server/process.c \
	tests/server/process.h \
	tests/server/raw.c \
	tests/server/raw.h \
	tests/server/site.c \
	tests/server/site.h
TROUBLE_LDADD = tests/server/libtrouble.la $(LDADD)

C_TESTS += tests/server/test-bad-clients
tests_server_test_bad_clients_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-confined
tests_server_test_confined_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-crowds
C_TESTS += tests/server/test-endpoint
tests_server_test_endpoint_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-express
tests_server_test_express_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-fork
tests_server_test_fork_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-full-pool
tests_server_test_full_pool_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-kills
tests_server_test_kills_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-limits
tests_server_test_limits_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-malformed
tests_server_test_malformed_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-reader-death
tests_server_test_reader_death_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-server-death
tests_server_test_server_death_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-soak
tests_server_test_soak_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-turns
C_TESTS += tests/server/test-writer-death
tests_server_test_writer_death_LDADD = $(TROUBLE_LDADD)

# What inject.c wraps.
INJECTED = accept4 aligned_alloc bind calloc chmod connect epoll_create1 epoll_ctl epoll_wait \
	eventfd fallocate fcntl flock fopen free fstat ftruncate getrlimit getsockopt \
	io_uring_queue_init io_uring_ring_dontfork io_uring_submit io_uring_submit_and_wait \
	io_uring_wait_cqe_timeout listen madvise malloc memfd_create mmap open poll ppoll \
	pthread_create realloc reallocarray realpath recv recvmsg sched_getaffinity send sendmsg \
	socket socketpair strdup strndup syscall
WRAP_FLAG = -Wl,--wrap=

C_TESTS += tests/server/test-faults
tests_server_test_faults_SOURCES = tests/server/inject.c tests/server/inject.h \
	tests/server/test-faults.c
tests_server_test_faults_LDADD = $(TROUBLE_LDADD)
tests_server_test_faults_LDFLAGS = $(INJECTED:%=$(WRAP_FLAG)%)
# A sanitizer that is linked statically calls the wrappers too, before it is ready for their checks.
tests/server/inject.$(OBJEXT): SANITIZER_CFLAGS =

SOAK_SECONDS = 600

# The case's timeout is a minute, times the scale.
soak: tests/server/test-soak$(EXEEXT)
	STAGE_SOAK_SECONDS=$(SOAK_SECONDS) STAGE_TEST_TIMEOUT_SCALE=$$(($(SOAK_SECONDS) / 60 + 3)) $<
.PHONY: soak
