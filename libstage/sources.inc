LIBSTAGE_SUBHEADERS = \
	libstage/include/stage/base.h \
	libstage/include/stage/context.h \
	libstage/include/stage/map.h \
	libstage/include/stage/ring.h \
	libstage/include/stage/stats.h \
	libstage/include/stage/tensor.h \
	uapi/stage/uapi.h

LIBSTAGE_SOURCES = \
	libstage/core/error.c \
	libstage/core/error.h \
	libstage/core/list.h \
	libstage/core/opts.c \
	libstage/core/opts.h \
	libstage/core/util.h
