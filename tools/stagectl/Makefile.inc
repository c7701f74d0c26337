bin_PROGRAMS += tools/stagectl/stagectl
tools_stagectl_stagectl_SOURCES = \
	tools/stagectl/binding.c tools/stagectl/binding.h tools/stagectl/client.c \
	tools/stagectl/client.h tools/stagectl/command.c tools/stagectl/command.h \
	tools/stagectl/counters.c tools/stagectl/counters.h tools/stagectl/create.c \
	tools/stagectl/dashboard.c tools/stagectl/dashboard.h tools/stagectl/describe.c \
	tools/stagectl/describe.h tools/stagectl/devices.c tools/stagectl/discover.c \
	tools/stagectl/discover.h tools/stagectl/doctor.c tools/stagectl/get.c \
	tools/stagectl/input.c tools/stagectl/input.h tools/stagectl/load.c \
	tools/stagectl/load.h tools/stagectl/ls.c tools/stagectl/main.c tools/stagectl/manage.c \
	tools/stagectl/npy_header.c tools/stagectl/npy_header.h tools/stagectl/output.c \
	tools/stagectl/output.h tools/stagectl/pop.c tools/stagectl/put.c \
	tools/stagectl/sampler.c tools/stagectl/sampler.h tools/stagectl/save.c \
	tools/stagectl/save.h tools/stagectl/serve.c tools/stagectl/servers.c \
	tools/stagectl/snapshot.c tools/stagectl/snapshot.h tools/stagectl/stat.c \
	tools/stagectl/stat.h tools/stagectl/stat_json.c tools/stagectl/stat_prometheus.c \
	tools/stagectl/stat_tables.c tools/stagectl/table.c tools/stagectl/table.h \
	tools/stagectl/text.c tools/stagectl/text.h tools/stagectl/top.c tools/stagectl/units.c \
	tools/stagectl/units.h tools/stagectl/util.c tools/stagectl/util.h \
	tools/stagectl/verdict.c tools/stagectl/verdict.h tools/stagectl/waits.c
tools_stagectl_stagectl_CPPFLAGS = $(AM_CPPFLAGS) $(JANSSON_CFLAGS) $(NCURSES_CFLAGS)
tools_stagectl_stagectl_LDADD = libstage/libstage.la $(JANSSON_LIBS) $(NCURSES_LIBS) -ldl

include tools/stagectl/chardev/Makefile.inc
if HAVE_FUSE
tools_stagectl_stagectl_LDADD += tools/stagectl/chardev/libchardev.la
endif

dist_man1_MANS = docs/man/stagectl.1

completiondir = $(datadir)/bash-completion/completions
dist_completion_DATA = tools/stagectl/completion/stagectl
