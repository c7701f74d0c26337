if HAVE_NET
if HAVE_OPENSSL
if HAVE_UCX
noinst_PROGRAMS += tools/bench/hosts
tools_bench_hosts_SOURCES = tools/bench/hosts.c tools/bench/hosts.h tools/bench/hosts-ours.c \
	tools/bench/hosts-pair.c tools/bench/hosts-pair.h tools/bench/hosts-ucx.c \
	tools/bench/hosts-openssl.c
tools_bench_hosts_CPPFLAGS = $(AM_CPPFLAGS) $(NET_CFLAGS)
tools_bench_hosts_LDADD = libstage/libstage.la $(UCX_LIBS) $(OPENSSL_LIBS)
tools_bench_hosts_LDFLAGS = -no-install
EXTRA_tools_bench_hosts_DEPENDENCIES = libstage/libstage-net.la
endif
endif
endif
