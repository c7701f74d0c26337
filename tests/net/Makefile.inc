EXTRA_DIST += tests/net/common.sh tests/net/remote/restart.h

if HAVE_NET
check_LTLIBRARIES += tests/net/libpair.la
tests_net_libpair_la_SOURCES = tests/net/pair.c tests/net/pair.h tools/bench/hosts-pair.c
tests_net_libpair_la_CPPFLAGS = $(TEST_CPPFLAGS)
PAIR_LDADD = tests/net/libpair.la $(LDADD)

C_TESTS += tests/net/test-deaths tests/net/gateway/test-holding tests/net/remote/test-give-up \
	tests/net/remote/test-cuts tests/net/remote/test-restarts tests/net/remote/test-returns \
	tests/net/remote/test-lingering tests/net/remote/test-remote \
	tests/net/remote/test-returns-restarted tests/net/wire/test-results
tests_net_remote_test_give_up_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_remote_test_cuts_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_remote_test_restarts_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_remote_test_lingering_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_test_deaths_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_gateway_test_holding_LDADD = $(PAIR_LDADD)
tests_net_remote_test_remote_LDADD = $(PAIR_LDADD)
tests_net_remote_test_returns_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_remote_test_returns_restarted_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
tests_net_wire_test_results_LDADD = libstage/libnet.la $(LDADD)
SH_TESTS += tests/net/test-cluster.sh tests/net/test-programs.sh

if HAVE_OPENSSL
C_TESTS += tests/net/test-tls
tests_net_test_tls_SOURCES = tests/net/test-tls.c tests/net/forwarder.c tests/net/forwarder.h
tests_net_test_tls_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
endif

if HAVE_UCX
C_TESTS += tests/net/test-loading tests/net/test-ucx tests/net/ucx/test-channel \
	tests/net/wire/test-refusals
tests_net_test_loading_LDADD = $(PAIR_LDADD)
tests_net_test_ucx_LDADD = tests/net/libpair.la $(TROUBLE_LDADD)
check_PROGRAMS += tests/net/rdma
tests_net_rdma_LDADD = $(PAIR_LDADD)
tests_net_wire_test_refusals_LDADD = libstage/libnet.la $(PAIR_LDADD)
tests_net_ucx_test_channel_LDADD = libstage/libnet.la $(PAIR_LDADD)
tests/net/ucx/test-channel.o tests/net/wire/test-refusals.o: \
	AM_CPPFLAGS := $(TEST_CPPFLAGS) $(NET_CFLAGS)
endif

EXTRA_DIST += tests/net/test-rdma.sh
if RDMA_TESTS
SH_TESTS += tests/net/test-rdma.sh
endif

if HAVE_CUDA
C_TESTS += tests/net/test-gpu
tests_net_test_gpu_LDADD = tests/net/libpair.la $(GPU_LIBS)
tests_net_test_gpu_LDFLAGS = \
	-Wl,--no-as-needed,--disable-new-dtags,-rpath,'$$ORIGIN/../gpu/standin'
tests/net/test-gpu.o: AM_CPPFLAGS := $(TEST_CPPFLAGS) $(CUDA_CFLAGS)
endif
endif
