# All but CUSE, so that it is tested on any host.
if HAVE_FUSE
noinst_LTLIBRARIES += tools/stagectl/chardev/libfileops.la
else
check_LTLIBRARIES += tools/stagectl/chardev/libfileops.la
endif
tools_stagectl_chardev_libfileops_la_SOURCES = \
	tools/stagectl/chardev/events.h \
	tools/stagectl/chardev/file.c \
	tools/stagectl/chardev/file.h \
	tools/stagectl/chardev/ticket_socket.c \
	tools/stagectl/chardev/ticket_socket.h \
	tools/stagectl/chardev/handles.c \
	tools/stagectl/chardev/handles.h \
	tools/stagectl/chardev/queue.c \
	tools/stagectl/chardev/queue.h \
	tools/stagectl/chardev/tickets.c \
	tools/stagectl/chardev/tickets.h

if HAVE_FUSE
noinst_LTLIBRARIES += tools/stagectl/chardev/libchardev.la
tools_stagectl_chardev_libchardev_la_SOURCES = \
	tools/stagectl/chardev/chardev.c \
	tools/stagectl/chardev/chardev.h \
	tools/stagectl/chardev/cuse.c \
	tools/stagectl/chardev/cuse.h
tools_stagectl_chardev_libchardev_la_CPPFLAGS = $(AM_CPPFLAGS) $(FUSE_CFLAGS)
tools_stagectl_chardev_libchardev_la_LIBADD = tools/stagectl/chardev/libfileops.la $(FUSE_LIBS)

# udev looks in /usr/lib and /usr/local/lib.
udevrulesdir = $(prefix)/lib/udev/rules.d
dist_udevrules_DATA = tools/stagectl/chardev/60-stage.rules
endif
