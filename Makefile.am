# One non-recursive build. Each folder adds to these variables in its own Makefile.inc.

ACLOCAL_AMFLAGS = -I m4

# CUDA is not required, since no distribution's main archive has it.
AM_DISTCHECK_CONFIGURE_FLAGS = --enable-werror --with-zlib --with-jansson --with-ncurses \
	--with-libzip --with-microhttpd --with-fuse --with-net --with-python

AM_CPPFLAGS = -include $(top_builddir)/config.h -I$(top_srcdir)/uapi \
	-I$(top_srcdir)/libstage/include
AM_CFLAGS = -std=gnu11 -pthread $(WARN_CFLAGS) $(SANITIZER_CFLAGS)

# For the library and its unit tests. Tools see the public headers alone.
INTERNAL_CPPFLAGS = $(AM_CPPFLAGS) -I$(top_srcdir)/libstage $(URING_CFLAGS)

bin_PROGRAMS =
noinst_PROGRAMS =
check_PROGRAMS =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
TESTS =
CLEANFILES =
EXTRA_DIST = README.md docs tools/bootstrap

include libstage/Makefile.inc
include libstage/python/Makefile.inc
include tools/Makefile.inc
include docs/man/Makefile.inc
include tests/Makefile.inc
