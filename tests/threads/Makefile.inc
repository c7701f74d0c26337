C_TESTS += tests/threads/test-cpus
C_TESTS += tests/threads/test-pool
