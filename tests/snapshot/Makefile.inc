C_TESTS += tests/snapshot/test-files tests/snapshot/test-fill tests/snapshot/test-live
tests_snapshot_test_fill_LDADD = $(TROUBLE_LDADD)
tests_snapshot_test_live_LDADD = $(TROUBLE_LDADD)
SH_TESTS += tests/snapshot/test-commands.sh
# Each version of the format leaves a file there, which is never changed.
EXTRA_DIST += tests/snapshot/stored
