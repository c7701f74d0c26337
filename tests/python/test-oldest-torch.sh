#!/bin/bash
# Runs the loader's tests on the oldest PyTorch that it supports, without the frameworks and CUDA,
# and without the start methods that import it again in each worker.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/oldest-torch

[ ! -e "$prefix.lock" ] || flock --shared "$prefix.lock" true
[ -e "$prefix/installed" ] || tap_skip_all "the oldest PyTorch is missing: see tools/bootstrap torch"

files=$(cd "$top_srcdir/tests/python" && echo test_torch_*.py)
STAGE_PYTHON=$prefix/bin/python STAGE_PYTEST_FILES=$files \
	exec "$top_srcdir/tests/python/test-python.sh" \
	-k 'not (frameworks.py or gpu.py or sharing.py or example.py or streaming or spawn or forkserver)' "$@"
