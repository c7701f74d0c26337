include libstage/sources.inc

# Unit tests link this one, to reach what the shared library hides.
noinst_LTLIBRARIES += libstage/libinternal.la
libstage_libinternal_la_SOURCES = $(LIBSTAGE_SOURCES)
if HAVE_CUDA
libstage_libinternal_la_SOURCES += $(LIBSTAGE_CUDA_SOURCES)
else
libstage_libinternal_la_SOURCES += $(LIBSTAGE_NO_CUDA_SOURCES)
endif
libstage_libinternal_la_CPPFLAGS = $(INTERNAL_CPPFLAGS) $(CUDA_CFLAGS)
libstage_libinternal_la_CFLAGS = $(AM_CFLAGS) $(TUNING_CFLAGS) -fvisibility=hidden
libstage_libinternal_la_LIBADD = $(URING_LIBS)

lib_LTLIBRARIES = libstage/libstage.la
libstage_libstage_la_SOURCES =
libstage_libstage_la_LIBADD = libstage/libinternal.la
libstage_libstage_la_LDFLAGS = -version-info 0:0:0 $(NO_UNDEFINED) \
	-Wl,--version-script=$(top_srcdir)/libstage/libstage.map
EXTRA_libstage_libstage_la_DEPENDENCIES = libstage/libstage.map
EXTRA_DIST += libstage/libstage.map

include_HEADERS = libstage/include/stage.h
stageincludedir = $(includedir)/stage
stageinclude_HEADERS = $(LIBSTAGE_SUBHEADERS)
pkgconfig_DATA = libstage/libstage.pc
