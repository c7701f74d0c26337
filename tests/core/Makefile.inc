C_TESTS += tests/core/test-containers
C_TESTS += tests/core/test-device-cpus
C_TESTS += tests/core/test-device-name
C_TESTS += tests/core/test-device-set
C_TESTS += tests/core/test-gpu-ids
C_TESTS += tests/core/test-placement
C_TESTS += tests/core/test-thread-pool
EXTRA_DIST += tests/core/dice.h
