C_TESTS += tests/map/test-bounds
C_TESTS += tests/map/test-copies
C_TESTS += tests/map/test-descriptions
C_TESTS += tests/map/test-fit-queue
C_TESTS += tests/map/test-model
C_TESTS += tests/map/test-options
C_TESTS += tests/map/test-scale
C_TESTS += tests/map/test-stream
C_TESTS += tests/map/test-tensorflow

tests_map_test_model_SOURCES = tests/map/test-model.c
tests_map_test_model_SOURCES += tests/map/model/apply.c
tests_map_test_model_SOURCES += tests/map/model/check.c
tests_map_test_model_SOURCES += tests/map/model/choose.c
tests_map_test_model_SOURCES += tests/map/model/keys.c
tests_map_test_model_SOURCES += tests/map/model/model.h
tests_map_test_model_SOURCES += tests/map/model/puts.c
tests_map_test_model_SOURCES += tests/map/model/reads.c
tests_map_test_model_SOURCES += tests/map/model/rules.h
tests_map_test_model_SOURCES += tests/map/model/run.h
tests_map_test_model_SOURCES += tests/map/model/submit.c
tests_map_test_model_SOURCES += tests/map/model/timers.c
tests_map_test_options_LDADD = $(TROUBLE_LDADD)
EXTRA_DIST += tests/map/staging.h

include tests/map/engine/Makefile.inc
