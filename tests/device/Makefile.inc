C_TESTS += tests/device/test-gpu-ids
C_TESTS += tests/device/test-name
C_TESTS += tests/device/test-placement
C_TESTS += tests/device/test-set
