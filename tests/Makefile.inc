# A folder's Makefile.inc adds a test with one line, and is included at the end of this file:
#
#	C_TESTS += tests/core/test-foo		built from tests/core/test-foo.c
#	SH_TESTS += tests/tools/test-bar.sh	executable, and written with harness/tap.sh
#
# A program with more sources sets its _SOURCES, and one with more libraries sets its _LDADD to
# $(LDADD) and those. Tests find the trees through $top_srcdir and $top_builddir.
C_TESTS =
SH_TESTS =

TESTS += $(C_TESTS) $(SH_TESTS)
check_PROGRAMS += $(C_TESTS)
EXTRA_DIST += $(SH_TESTS)

# Everything under tests/, and nothing else, sees the harness and the internal headers.
TEST_CPPFLAGS = $(INTERNAL_CPPFLAGS) -I$(top_srcdir)/tests
tests/%.o tests/%.lo: AM_CPPFLAGS := $(TEST_CPPFLAGS)
# With TEST_CFLAGS=-O0, the tests compile in a third of the time.
tests/%.o tests/%.lo: override CFLAGS += $(TEST_CFLAGS)

# The default for programs with no _LDADD. All are static, so libtool writes no wrapper script.
# A test that links libstage/libstage.la instead gets the same from _LDFLAGS = -no-install.
LDADD = tests/support/librig.la tests/harness/libharness.la libstage/libinternal.la

AM_TESTS_ENVIRONMENT = export top_srcdir='$(abs_top_srcdir)' top_builddir='$(abs_top_builddir)' \
	SANITIZER_CFLAGS='$(SANITIZER_CFLAGS)' \
	STAGE_NET_MODULE='$(abs_top_builddir)/libstage/.libs/libstage-net.so';
# The ASan of gcc 12 guesses where a loaded library's thread-local storage lies. For UCX's it can
# guess wrong, depending on the heap's layout, and the leak check then crashes.
AM_TESTS_ENVIRONMENT += export ASAN_OPTIONS="intercept_tls_get_addr=0:$$ASAN_OPTIONS";
TEST_EXTENSIONS = .sh
LOG_DRIVER = env AM_TAP_AWK='$(AWK)' $(SHELL) $(top_srcdir)/build-aux/tap-driver.sh
LOG_COMPILER = $(top_srcdir)/tests/harness/run-test
SH_LOG_DRIVER = $(LOG_DRIVER)
SH_LOG_COMPILER = $(LOG_COMPILER)

# First, so that the longest script does not run alone at the end.
include tests/python/Makefile.inc
include tests/harness/Makefile.inc
include tests/support/Makefile.inc
include tests/core/Makefile.inc
include tests/device/Makefile.inc
include tests/threads/Makefile.inc
include tests/client/Makefile.inc
include tests/conformance/Makefile.inc
include tests/map/Makefile.inc
include tests/mem/Makefile.inc
include tests/server/Makefile.inc
include tests/examples/Makefile.inc
include tests/fuzz/Makefile.inc
include tests/tools/Makefile.inc
include tests/docs/Makefile.inc
include tests/gpu/Makefile.inc
include tests/chardev/Makefile.inc
include tests/net/Makefile.inc
include tests/pipelines/Makefile.inc
include tests/snapshot/Makefile.inc
include tests/coverage/Makefile.inc
include tests/release/Makefile.inc
