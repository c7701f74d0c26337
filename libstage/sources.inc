LIBSTAGE_SUBHEADERS = \
	libstage/include/stage/base.h \
	libstage/include/stage/context.h \
	libstage/include/stage/device.h \
	libstage/include/stage/map.h \
	libstage/include/stage/ring.h \
	libstage/include/stage/stats.h \
	libstage/include/stage/tensor.h \
	libstage/include/stage/threads.h \
	uapi/stage/uapi.h

LIBSTAGE_SOURCES = \
	libstage/core/cgroup.c \
	libstage/core/cgroup.h \
	libstage/core/clock.c \
	libstage/core/clock.h \
	libstage/core/description.c \
	libstage/core/description.h \
	libstage/core/device_cpus.c \
	libstage/core/device_cpus.h \
	libstage/core/device_name.c \
	libstage/core/device_name.h \
	libstage/core/device_parse.c \
	libstage/core/device_scan.c \
	libstage/core/device_scan.h \
	libstage/core/device_set.c \
	libstage/core/device_set.h \
	libstage/core/error.c \
	libstage/core/error.h \
	libstage/core/gpu_ids.c \
	libstage/core/gpu_ids.h \
	libstage/core/hash.c \
	libstage/core/hash.h \
	libstage/core/id_table.c \
	libstage/core/id_table.h \
	libstage/core/list.h \
	libstage/core/opts.c \
	libstage/core/opts.h \
	libstage/core/placement.c \
	libstage/core/rank_queue.c \
	libstage/core/rank_queue.h \
	libstage/core/recycler.h \
	libstage/core/tensor.c \
	libstage/core/tensor.h \
	libstage/core/thread_pool.c \
	libstage/core/util.h
