check_LTLIBRARIES += tests/support/librig.la
tests_support_librig_la_SOURCES = tests/support/expect-error.h tests/support/rig.c \
	tests/support/rig.h
EXTRA_DIST += tests/support/dice.h tests/support/test-options.h

check_LTLIBRARIES += tests/support/libtrouble.la
tests_support_libtrouble_la_SOURCES = \
	tests/support/crew.c \
	tests/support/crew.h \
	tests/support/parcel.c \
	tests/support/parcel.h \
	tests/support/process.c \
	tests/support/process.h \
	tests/support/raw.c \
	tests/support/raw.h \
	tests/support/site.c \
	tests/support/site.h
TROUBLE_LDADD = tests/support/libtrouble.la $(LDADD)
