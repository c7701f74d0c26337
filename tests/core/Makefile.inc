C_TESTS += tests/core/test-containers
