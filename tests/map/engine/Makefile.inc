C_TESTS += tests/map/engine/test-batches
C_TESTS += tests/map/engine/test-dropping
C_TESTS += tests/map/engine/test-groups
C_TESTS += tests/map/engine/test-interruptions
C_TESTS += tests/map/engine/test-lease-terms
C_TESTS += tests/map/engine/test-order
C_TESTS += tests/map/engine/test-undo
C_TESTS += tests/map/engine/test-work

check_LTLIBRARIES += tests/map/engine/libbed.la
tests_map_engine_libbed_la_SOURCES = tests/map/engine/bed.c tests/map/engine/bed.h
BED_LDADD = tests/map/engine/libbed.la $(LDADD)

tests_map_engine_test_batches_LDADD = $(BED_LDADD)
tests_map_engine_test_dropping_LDADD = $(BED_LDADD)
tests_map_engine_test_groups_LDADD = $(BED_LDADD)
tests_map_engine_test_interruptions_LDADD = $(BED_LDADD)
tests_map_engine_test_lease_terms_LDADD = $(BED_LDADD)
tests_map_engine_test_order_LDADD = $(BED_LDADD)
tests_map_engine_test_undo_LDADD = $(BED_LDADD)
tests_map_engine_test_work_LDADD = $(BED_LDADD)
