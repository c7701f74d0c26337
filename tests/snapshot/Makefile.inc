C_TESTS += tests/snapshot/test-files tests/snapshot/test-live
SH_TESTS += tests/snapshot/test-commands.sh
# Each version of the format leaves a file there, which is never changed.
EXTRA_DIST += tests/snapshot/stored
