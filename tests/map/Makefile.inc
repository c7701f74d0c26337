C_TESTS += tests/map/test-bounds
C_TESTS += tests/map/test-model

tests_map_test_model_SOURCES = tests/map/test-model.c tests/map/model.c tests/map/model.h
EXTRA_DIST += tests/map/staging.h
