bin_PROGRAMS += tools/stagectl/stagectl
tools_stagectl_stagectl_SOURCES = \
	tools/stagectl/client.c \
	tools/stagectl/client.h \
	tools/stagectl/cmd/create.c \
	tools/stagectl/cmd/devices.c \
	tools/stagectl/cmd/doctor.c \
	tools/stagectl/cmd/get.c \
	tools/stagectl/cmd/keys.c \
	tools/stagectl/cmd/lease.c \
	tools/stagectl/cmd/ls.c \
	tools/stagectl/cmd/manage.c \
	tools/stagectl/cmd/pop.c \
	tools/stagectl/cmd/put.c \
	tools/stagectl/cmd/serve.c \
	tools/stagectl/cmd/servers.c \
	tools/stagectl/cmd/snapshot.c \
	tools/stagectl/cmd/stat.c \
	tools/stagectl/cmd/top.c \
	tools/stagectl/cmd/waits.c \
	tools/stagectl/command.c \
	tools/stagectl/command.h \
	tools/stagectl/describe.c \
	tools/stagectl/describe.h \
	tools/stagectl/discover.c \
	tools/stagectl/discover.h \
	tools/stagectl/files/archive.c \
	tools/stagectl/files/archive.h \
	tools/stagectl/files/binding.c \
	tools/stagectl/files/binding.h \
	tools/stagectl/files/export.c \
	tools/stagectl/files/export.h \
	tools/stagectl/files/import.c \
	tools/stagectl/files/import.h \
	tools/stagectl/files/input.c \
	tools/stagectl/files/input.h \
	tools/stagectl/files/load.c \
	tools/stagectl/files/load.h \
	tools/stagectl/files/npy_header.c \
	tools/stagectl/files/npy_header.h \
	tools/stagectl/files/npz.c \
	tools/stagectl/files/output.c \
	tools/stagectl/files/output.h \
	tools/stagectl/files/safetensors.c \
	tools/stagectl/late_library.c \
	tools/stagectl/late_library.h \
	tools/stagectl/main.c \
	tools/stagectl/monitor/counters.c \
	tools/stagectl/monitor/counters.h \
	tools/stagectl/monitor/culprit.c \
	tools/stagectl/monitor/culprit.h \
	tools/stagectl/monitor/dashboard.c \
	tools/stagectl/monitor/dashboard.h \
	tools/stagectl/monitor/metrics.c \
	tools/stagectl/monitor/metrics.h \
	tools/stagectl/monitor/sample.c \
	tools/stagectl/monitor/sample.h \
	tools/stagectl/monitor/sampler.c \
	tools/stagectl/monitor/sampler.h \
	tools/stagectl/monitor/stat.h \
	tools/stagectl/monitor/stat_json.c \
	tools/stagectl/monitor/stat_prometheus.c \
	tools/stagectl/monitor/stat_tables.c \
	tools/stagectl/monitor/verdict.c \
	tools/stagectl/monitor/verdict.h \
	tools/stagectl/progress.c \
	tools/stagectl/progress.h \
	tools/stagectl/table.c \
	tools/stagectl/table.h \
	tools/stagectl/text.c \
	tools/stagectl/text.h \
	tools/stagectl/units.c \
	tools/stagectl/units.h \
	tools/stagectl/util.c \
	tools/stagectl/util.h
tools_stagectl_stagectl_CPPFLAGS = $(AM_CPPFLAGS) $(JANSSON_CFLAGS) $(NCURSES_CFLAGS) \
	$(LIBZIP_CFLAGS) $(MICROHTTPD_CFLAGS) $(URING_CFLAGS)
tools_stagectl_stagectl_LDADD = libstage/libstage.la $(JANSSON_LIBS) $(NCURSES_LIBS) -ldl

include tools/stagectl/chardev/Makefile.inc
if HAVE_FUSE
tools_stagectl_stagectl_LDADD += tools/stagectl/chardev/libchardev.la
HAS_CHARDEV = true
else
HAS_CHARDEV = false
endif

# systemd looks in /usr/lib and /usr/local/lib.
systemdunitdir = $(prefix)/lib/systemd/system
systemdunit_DATA = tools/stagectl/stage.service
EXTRA_DIST += tools/stagectl/stage.service.in
CLEANFILES += tools/stagectl/stage.service

tools/stagectl/stage.service: tools/stagectl/stage.service.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && \
	sed 's|@bindir[@]|$(bindir)|; s|@has_chardev[@]|$(HAS_CHARDEV)|' $< >$@

dist_man1_MANS = docs/man/stagectl.1

completiondir = $(datadir)/bash-completion/completions
dist_completion_DATA = tools/stagectl/completion/stagectl
