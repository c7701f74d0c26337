# Linked to the shared library, which offers the public interface alone.
noinst_PROGRAMS += tests/conformance/replay-devices
tests_conformance_replay_devices_LDADD = libstage/libstage.la
tests_conformance_replay_devices_LDFLAGS = -no-install
EXTRA_DIST += tests/conformance/device-names.tsv
SH_TESTS += tests/conformance/test-devices.sh

noinst_PROGRAMS += tests/conformance/replay-maps
tests_conformance_replay_maps_SOURCES = tests/conformance/replay-maps.c \
	tests/conformance/player.c tests/conformance/player.h \
	tests/conformance/trace.c tests/conformance/trace.h
tests_conformance_replay_maps_LDADD = libstage/libstage.la
tests_conformance_replay_maps_LDFLAGS = -no-install
EXTRA_DIST += tests/conformance/map-traces.txt
SH_TESTS += tests/conformance/test-maps.sh tests/conformance/test-replayer.sh
