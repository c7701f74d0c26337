noinst_PROGRAMS += tools/bench/bench
tools_bench_bench_SOURCES = tools/bench/bench.h tools/bench/condvar.c tools/bench/handoff.c \
	tools/bench/main.c
tools_bench_bench_LDADD = libstage/libstage.la
tools_bench_bench_LDFLAGS = -no-install

.PHONY: bench
bench: tools/bench/bench
	tools/bench/bench $(BENCH_FLAGS)
