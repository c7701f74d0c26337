# Linked to the shared library, which offers the public interface alone.
noinst_PROGRAMS += tests/conformance/replay-devices
tests_conformance_replay_devices_LDADD = libstage/libstage.la
tests_conformance_replay_devices_LDFLAGS = -no-install
EXTRA_DIST += tests/conformance/device-names.tsv
SH_TESTS += tests/conformance/test-devices.sh
