if HAVE_NET
noinst_PROGRAMS += tools/bench/hosts
tools_bench_hosts_SOURCES = tools/bench/hosts.c tools/bench/hosts.h tools/bench/hosts-ours.c \
	tools/bench/hosts-pair.c tools/bench/hosts-pair.h tools/bench/hosts-ucx.c
tools_bench_hosts_CPPFLAGS = $(AM_CPPFLAGS) $(NET_CFLAGS)
tools_bench_hosts_LDADD = libstage/libstage.la $(NET_LIBS)
tools_bench_hosts_LDFLAGS = -no-install
EXTRA_tools_bench_hosts_DEPENDENCIES = libstage/libstage-net.la
endif
