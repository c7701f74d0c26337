EXTRA_DIST += tests/pipelines/anywhere.h
C_TESTS += tests/pipelines/test-batches tests/pipelines/test-keys
