check_LTLIBRARIES += tests/harness/libharness.la
tests_harness_libharness_la_SOURCES = \
	tests/harness/case.c \
	tests/harness/case.h \
	tests/harness/check.c \
	tests/harness/check.h \
	tests/harness/harness.h \
	tests/harness/registry.c \
	tests/harness/registry.h \
	tests/harness/runner.c \
	tests/harness/sanitizer.c \
	tests/harness/supervise.c \
	tests/harness/supervise.h
EXTRA_DIST += tests/harness/run-test tests/harness/tap.sh

C_TESTS += tests/harness/test-checks
SH_TESTS += tests/harness/test-driver.sh tests/harness/test-harness.sh
check_PROGRAMS += tests/harness/specimen
SH_TESTS += tests/harness/test-bootstrap.sh
