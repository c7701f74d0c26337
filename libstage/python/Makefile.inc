# pip builds the package that users install. This copy of its extension is for the tests.
PYTHON_EXT_SOURCES = \
	libstage/python/ext/arrays/arrays.c \
	libstage/python/ext/arrays/arrays.h \
	libstage/python/ext/arrays/dlpack.c \
	libstage/python/ext/arrays/dlpack.h \
	libstage/python/ext/arrays/torch.c \
	libstage/python/ext/arrays/values.c \
	libstage/python/ext/buffer.c \
	libstage/python/ext/buffer_tree.c \
	libstage/python/ext/context.c \
	libstage/python/ext/core.h \
	libstage/python/ext/device_names.c \
	libstage/python/ext/device_sets.c \
	libstage/python/ext/direct.c \
	libstage/python/ext/errand.c \
	libstage/python/ext/handle.c \
	libstage/python/ext/call_ring.c \
	libstage/python/ext/items.c \
	libstage/python/ext/many.c \
	libstage/python/ext/module.c \
	libstage/python/ext/pipeline/batch_put.c \
	libstage/python/ext/pipeline/batch_read.c \
	libstage/python/ext/pipeline/calls.c \
	libstage/python/ext/pipeline/lease.c \
	libstage/python/ext/posted.c \
	libstage/python/ext/request.c \
	libstage/python/ext/result.c \
	libstage/python/ext/ring.c \
	libstage/python/ext/sigint.c \
	libstage/python/ext/snapshot.c \
	libstage/python/ext/stats.c \
	libstage/python/ext/stream.c \
	libstage/python/ext/tensors.c \
	libstage/python/ext/usual.c \
	libstage/python/ext/watch.c

EXTRA_DIST += pyproject.toml libstage/python/_stagectl.py libstage/python/ext/exports.map \
	libstage/python/hatch_build.py libstage/python/portable_wheel.py

# By pattern, since whole folders would bring their caches and the built extension.
PYTHON_FOLDERS = libstage/python/libstage tests/python tools/examples
dist-hook:
	cd $(srcdir) && find $(PYTHON_FOLDERS) \( -name '*.py' -o -name '*.pyi' -o -name py.typed \) \
		-exec cp --parents -t '$(abspath $(distdir))' {} +

if HAVE_PYTHON
# Linked as a program is, because libtool would hide it in .libs.
check_PROGRAMS += libstage/python/libstage/_core.abi3.so
libstage_python_libstage__core_abi3_so_SOURCES = $(PYTHON_EXT_SOURCES)
libstage_python_libstage__core_abi3_so_CPPFLAGS = $(AM_CPPFLAGS) $(PYTHON_CFLAGS)
libstage_python_libstage__core_abi3_so_CFLAGS = $(AM_CFLAGS) -fPIC
libstage_python_libstage__core_abi3_so_LDFLAGS = -Wc,-shared \
	-Wl,--version-script=$(top_srcdir)/libstage/python/ext/exports.map
libstage_python_libstage__core_abi3_so_LDADD = libstage/libinternal.la
endif
