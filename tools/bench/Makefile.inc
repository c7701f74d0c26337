BENCH_MEASURE = tools/bench/measure.c tools/bench/measure.h

noinst_PROGRAMS += tools/bench/ours tools/bench/limits
tools_bench_ours_SOURCES = $(BENCH_MEASURE) tools/bench/crowd.c tools/bench/echo.c \
	tools/bench/ours.c tools/bench/ours.h tools/bench/server.c tools/bench/stream.c
tools_bench_ours_LDADD = libstage/libstage.la
tools_bench_ours_LDFLAGS = -no-install
tools_bench_limits_SOURCES = $(BENCH_MEASURE) tools/bench/limits.c
tools_bench_limits_CPPFLAGS = $(AM_CPPFLAGS) $(URING_CFLAGS)
tools_bench_limits_LDADD = $(URING_LIBS)
