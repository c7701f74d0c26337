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
libstage_libinternal_la_CFLAGS = $(AM_CFLAGS) $(TUNING_CFLAGS) $(TLS_CFLAGS) -fvisibility=hidden
libstage_libinternal_la_LIBADD = $(URING_LIBS)

# current:revision:age. It changes once for each release, as docs/compatibility.md says.
LIBSTAGE_VERSION_INFO = 1:0:1

lib_LTLIBRARIES = libstage/libstage.la
libstage_libstage_la_SOURCES =
libstage_libstage_la_LIBADD = libstage/libinternal.la
libstage_libstage_la_LDFLAGS = -version-info $(LIBSTAGE_VERSION_INFO) $(NO_UNDEFINED) \
	-Wl,--version-script=$(top_srcdir)/libstage/libstage.map
EXTRA_libstage_libstage_la_DEPENDENCIES = libstage/libstage.map
EXTRA_DIST += libstage/libstage.map

if HAVE_NET
# The module loads UCX itself, so it takes only its headers from the build.
noinst_LTLIBRARIES += libstage/libnet.la
libstage_libnet_la_SOURCES = $(NET_SOURCES)
if HAVE_OPENSSL
libstage_libnet_la_SOURCES += $(NET_TLS_SOURCES)
endif
if HAVE_UCX
libstage_libnet_la_SOURCES += $(NET_UCX_SOURCES)
endif
libstage_libnet_la_CPPFLAGS = $(INTERNAL_CPPFLAGS) $(NET_CFLAGS)
libstage_libnet_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
libstage_libnet_la_LIBADD = $(NET_MODULE_LIBS)

noinst_LTLIBRARIES += libstage/libnethelpers.la
libstage_libnethelpers_la_SOURCES = $(NET_HELPER_SOURCES)
libstage_libnethelpers_la_CPPFLAGS = $(INTERNAL_CPPFLAGS)
libstage_libnethelpers_la_CFLAGS = $(libstage_libnet_la_CFLAGS)
libstage_libnethelpers_la_LIBADD = $(URING_LIBS)

pkglib_LTLIBRARIES = libstage/libstage-net.la
libstage_libstage_net_la_SOURCES =
libstage_libstage_net_la_LIBADD = libstage/libnet.la libstage/libnethelpers.la
libstage_libstage_net_la_LDFLAGS = -module -avoid-version $(NO_UNDEFINED) \
	-Wl,--version-script=$(top_srcdir)/libstage/net/exports.map
endif
EXTRA_DIST += libstage/net/exports.map

include_HEADERS = libstage/include/stage.h
stageincludedir = $(includedir)/stage
stageinclude_HEADERS = $(LIBSTAGE_SUBHEADERS)
pkgconfig_DATA = libstage/libstage.pc

# Automake leaves folders behind. These two are ours alone.
uninstall-hook:
	for folder in '$(DESTDIR)$(stageincludedir)' '$(DESTDIR)$(pkglibdir)'; do \
		test ! -d "$$folder" || rmdir --ignore-fail-on-non-empty "$$folder"; \
	done
