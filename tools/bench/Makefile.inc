BENCH_MEASURE = tools/bench/item.h tools/bench/measure.c tools/bench/measure.h

noinst_PROGRAMS += tools/bench/ours tools/bench/limits
tools_bench_ours_SOURCES = $(BENCH_MEASURE) tools/bench/crowd.c tools/bench/echo.c \
	tools/bench/neighbour.c tools/bench/ours.c tools/bench/ours.h tools/bench/server.c \
	tools/bench/options.c tools/bench/snapshots.c tools/bench/stream.c
tools_bench_ours_LDADD = libstage/libstage.la
tools_bench_ours_LDFLAGS = -no-install
tools_bench_limits_SOURCES = $(BENCH_MEASURE) tools/bench/limits.c
tools_bench_limits_CPPFLAGS = $(AM_CPPFLAGS) $(URING_CFLAGS)
tools_bench_limits_LDADD = $(URING_LIBS)

# Peers may be installed after configure has run, so `make bench` looks for their headers itself.
EXTRA_PROGRAMS = tools/bench/peers/redis tools/bench/peers/zeromq
CLEANFILES += $(EXTRA_PROGRAMS) tools/bench/peers/boost
tools_bench_peers_redis_SOURCES = $(BENCH_MEASURE) tools/bench/peers/redis.c
tools_bench_peers_redis_LDADD = -lhiredis
tools_bench_peers_zeromq_SOURCES = $(BENCH_MEASURE) tools/bench/peers/zeromq.c
tools_bench_peers_zeromq_LDADD = -lzmq

# A rule of its own, so that configure needs no C++ compiler.
tools/bench/peers/boost: tools/bench/peers/boost.cpp tools/bench/item.h tools/bench/measure.$(OBJEXT)
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(CXX) -O3 -DNDEBUG -std=gnu++17 $(SANITIZER_CFLAGS) -o $@ $< \
		tools/bench/measure.$(OBJEXT) -pthread -lrt

# $(call bench_peer,NAME,HEADER,COMPILER): the peer's program, if its header is there.
bench_peer = $(shell $(3) $(CPPFLAGS) -M -include $(2) /dev/null >/dev/null 2>&1 && \
	echo tools/bench/peers/$(1))
BENCH_OPTIONAL = $(call bench_peer,boost,boost/version.hpp,$(CXX) -x c++) \
	$(call bench_peer,redis,hiredis/hiredis.h,$(CC) -x c) $(call bench_peer,zeromq,zmq.h,$(CC) -x c)
if HAVE_PYTHON
BENCH_OPTIONAL += libstage/python/libstage/_core.abi3.so
endif

EXTRA_DIST += tools/bench/bench.py tools/bench/cases.py tools/bench/chart.py \
	tools/bench/machine.py tools/bench/results.py tools/bench/runner.py tools/bench/tables.py \
	tools/bench/python/costs.py tools/bench/python/handoff.py tools/bench/python/items.py \
	tools/bench/python/links.py tools/bench/python/loaders.py \
	tools/bench/python/gpu_training.py \
	tools/bench/python/sampling.py tools/bench/python/workloads.py tools/bench/peers/boost.cpp

EXTRA_DIST += tools/bench/on-ray tools/bench/python/on_ray.py

.PHONY: bench bench-programs bench-ray
bench-programs: all
	@$(MAKE) $(AM_MAKEFLAGS) -s tools/bench/ours $(BENCH_OPTIONAL)

bench: bench-programs
	CC='$(CC)' python3 $(srcdir)/tools/bench/bench.py --build . $(BENCH_FLAGS)

bench-ray: all libstage/python/libstage/_core.abi3.so
	$(srcdir)/tools/bench/on-ray . $(BENCH_FLAGS)

include tests/bench/Makefile.inc
