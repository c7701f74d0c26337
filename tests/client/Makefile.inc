C_TESTS += tests/client/test-ring
