EXTRA_DIST += tests/release/abi tests/release/api.frozen tests/release/common.sh \
	tests/release/cycles.awk tests/release/frozen.h tests/release/layers.awk tests/release/libstage.abi \
	tests/release/measure.h tests/release/names.awk tests/release/uapi.frozen \
	tests/release/ungrow.awk tests/release/wheel.sh
AM_TESTS_ENVIRONMENT += export CC='$(CC)';

# A sanitized library is not one to release: it needs its runtime.
if !SANITIZED
SH_TESTS += tests/release/test-abi.sh tests/release/test-headers.sh tests/release/test-install.sh \
	tests/release/test-layers.sh tests/release/test-protocol.sh

installcheck-local:
	$(AM_TESTS_ENVIRONMENT) STAGE_INSTALLED=1 $(top_srcdir)/tests/release/test-install.sh
endif

EXTRA_DIST += tests/release/first tests/release/test-first-release.sh
if HISTORY_TESTS
SH_TESTS += tests/release/test-first-release.sh
endif

check-abi:
	CC='$(CC)' $(top_srcdir)/tests/release/abi check
update-abi:
	CC='$(CC)' $(top_srcdir)/tests/release/abi update
.PHONY: check-abi update-abi
