C_TESTS += tests/client/test-buffers
C_TESTS += tests/client/test-calls
C_TESTS += tests/client/test-ring
C_TESTS += tests/client/test-wakeups
