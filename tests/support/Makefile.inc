check_LTLIBRARIES += tests/support/librig.la
tests_support_librig_la_SOURCES = tests/support/expect-error.h tests/support/rig.c \
	tests/support/rig.h
