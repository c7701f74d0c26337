#!/bin/bash
# Runs ray_cases.py on a Ray cluster of two nodes. Arguments go to pytest.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

here=$top_srcdir/tests/python
grep -q '^#define HAVE_OPENSSL ' "$top_builddir/config.h" || tap_skip_all "tls:// is not built"
"$here/two-nodes" true || tap_skip_all "Ray runs only in namespaces, which are refused here"
export STAGE_NET_MODULE=$top_builddir/libstage/.libs/libstage-net.so STAGE_PYTEST_FILES=ray_cases.py
STAGE_PYTEST_NEEDS=ray exec "$here/two-nodes" "$here/test-python.sh" "$@"
