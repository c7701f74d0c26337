C_TESTS += tests/mem/test-heap
C_TESTS += tests/mem/test-pool
