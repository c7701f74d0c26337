C_TESTS += tests/server/conn/test-bad-clients
tests_server_conn_test_bad_clients_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/conn/test-confined
tests_server_conn_test_confined_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/sched/test-crowds
C_TESTS += tests/server/conn/test-endpoint
tests_server_conn_test_endpoint_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/fastpath/test-differential
tests_server_fastpath_test_differential_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/fastpath/test-entry
C_TESTS += tests/server/test-fork
tests_server_test_fork_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/conn/test-footprint
tests_server_conn_test_footprint_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/conn/test-full-pool
tests_server_conn_test_full_pool_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-kills
tests_server_test_kills_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/op/test-limits
tests_server_op_test_limits_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/op/test-malformed
tests_server_op_test_malformed_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/conn/test-reader-death
tests_server_conn_test_reader_death_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-server-death
tests_server_test_server_death_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/test-soak
tests_server_test_soak_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/sched/test-leaving
C_TESTS += tests/server/sched/test-lock
C_TESTS += tests/server/sched/test-slices
EXTRA_DIST += tests/server/sched/slices.h
SH_TESTS += tests/server/test-storm.sh
check_PROGRAMS += tests/server/storm-worker
tests_server_storm_worker_LDADD = libstage/libinternal.la
C_TESTS += tests/server/sched/test-pairing
tests_server_sched_test_pairing_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/server/sched/test-turns
C_TESTS += tests/server/conn/test-writer-death
tests_server_conn_test_writer_death_LDADD = $(TROUBLE_LDADD)

# What inject.c wraps.
INJECTED = accept4 aligned_alloc bind calloc chmod connect epoll_create1 epoll_ctl epoll_wait \
	eventfd fallocate fcntl flock fopen free fstat ftruncate getrlimit getsockopt \
	io_uring_queue_init io_uring_ring_dontfork io_uring_submit io_uring_submit_and_wait \
	io_uring_wait_cqe_timeout listen madvise malloc memfd_create mmap open poll ppoll \
	pthread_create realloc reallocarray realpath recv recvmsg sched_getaffinity send sendmsg \
	socket socketpair strdup strndup syscall
WRAP_FLAG = -Wl,--wrap=

C_TESTS += tests/server/test-faults
tests_server_test_faults_SOURCES = tests/support/inject.c tests/support/inject.h \
	tests/server/test-faults.c
tests_server_test_faults_LDADD = $(TROUBLE_LDADD)
tests_server_test_faults_LDFLAGS = $(INJECTED:%=$(WRAP_FLAG)%)
# A sanitizer that is linked statically calls the wrappers too, before it is ready for their checks.
tests/support/inject.$(OBJEXT): SANITIZER_CFLAGS =

SOAK_SECONDS = 600

# The case's timeout is a minute, times the scale.
soak: tests/server/test-soak$(EXEEXT)
	STAGE_SOAK_SECONDS=$(SOAK_SECONDS) STAGE_TEST_TIMEOUT_SCALE=$$(($(SOAK_SECONDS) / 60 + 3)) $<
.PHONY: soak
