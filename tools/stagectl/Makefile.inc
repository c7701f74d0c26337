bin_PROGRAMS += tools/stagectl/stagectl
tools_stagectl_stagectl_SOURCES = \
	tools/stagectl/client.c tools/stagectl/client.h tools/stagectl/command.c \
	tools/stagectl/command.h tools/stagectl/describe.c tools/stagectl/describe.h \
	tools/stagectl/ls.c tools/stagectl/main.c tools/stagectl/serve.c \
	tools/stagectl/snapshot.c tools/stagectl/snapshot.h tools/stagectl/stat.c \
	tools/stagectl/stat.h tools/stagectl/stat_tables.c tools/stagectl/table.c \
	tools/stagectl/table.h tools/stagectl/text.c tools/stagectl/text.h \
	tools/stagectl/units.c tools/stagectl/units.h tools/stagectl/util.c \
	tools/stagectl/util.h
tools_stagectl_stagectl_LDADD = libstage/libstage.la
