EXTRA_DIST += tests/pipelines/anywhere.h
C_TESTS += tests/pipelines/test-batches tests/pipelines/test-keys

# The same cases, with the server on another host.
if HAVE_NET
C_TESTS += tests/pipelines/test-remote-batches tests/pipelines/test-remote-keys
tests_pipelines_test_remote_batches_SOURCES = tests/pipelines/test-batches.c
tests_pipelines_test_remote_batches_CPPFLAGS = $(TEST_CPPFLAGS) -DOVER_NETWORK
tests_pipelines_test_remote_batches_LDADD = $(PAIR_LDADD)
tests_pipelines_test_remote_keys_SOURCES = tests/pipelines/test-keys.c
tests_pipelines_test_remote_keys_CPPFLAGS = $(TEST_CPPFLAGS) -DOVER_NETWORK
tests_pipelines_test_remote_keys_LDADD = $(PAIR_LDADD)
endif
