# Included with the benchmark, which comes before SH_TESTS exists.
BENCH_TESTS = tests/bench/test-sides.sh tests/bench/test-driver.sh
TESTS += $(BENCH_TESTS)
EXTRA_DIST += $(BENCH_TESTS)
