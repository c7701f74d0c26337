C_TESTS += tests/tools/test-counters tests/tools/test-parsers tests/tools/test-verdict
tests_tools_test_parsers_SOURCES = tests/tools/test-parsers.c tools/stagectl/files/npy_header.c \
	tools/stagectl/units.c
tests_tools_test_verdict_SOURCES = tests/tools/test-verdict.c tools/stagectl/monitor/verdict.c

SH_TESTS += tests/tools/test-commands.sh tests/tools/test-manual.sh tests/tools/test-monitor.sh \
	tests/tools/test-names.sh tests/tools/test-npy.sh tests/tools/test-pop.sh \
	tests/tools/test-servers.sh tests/tools/test-gpus.sh tests/tools/test-interface.sh \
	tests/tools/test-metrics.sh tests/tools/test-quota.sh tests/tools/test-pipelines.sh \
	tests/tools/test-culprits.sh
check_PROGRAMS += tests/tools/embedded
tests_tools_embedded_LDADD = libstage/libinternal.la
EXTRA_DIST += tests/tools/arrays.py tests/tools/common.sh tests/tools/names.py \
	tests/tools/interface
