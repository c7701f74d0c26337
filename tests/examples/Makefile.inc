EXAMPLE_TESTS = tests/examples/test-answers.sh tests/examples/test-bad-files.sh \
	tests/examples/test-confined.sh tests/examples/test-signals.sh
EXTRA_DIST += $(EXAMPLE_TESTS) tests/examples/common.sh
SH_TESTS += tests/examples/test-camera-join.sh

if HAVE_ZLIB
SH_TESTS += $(EXAMPLE_TESTS)
check_PROGRAMS += tests/examples/refuse
tests_examples_refuse_LDADD =
endif
