"""Runs gpu_cases.py in a process of its own, since PyTorch must not meet the stand-in driver."""

import importlib.util
import os
import subprocess
import sys

import pytest

import gpu_cases
from trees import BUILD

STANDIN = BUILD / "tests/gpu/standin"


@pytest.mark.skipif(not (STANDIN / "libcuda.so.1").exists(), reason="the stand-in is not built")
@pytest.mark.parametrize("case", gpu_cases.CASES)
def test_on_the_stand_in(case):
    if "pytorch" in case and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    path = os.pathsep.join(filter(None, [str(STANDIN), os.environ.get("LD_LIBRARY_PATH")]))
    done = subprocess.run(
        [sys.executable, gpu_cases.__file__, case],
        env={**os.environ, "LD_LIBRARY_PATH": path},
        capture_output=True,
        text=True,
        timeout=60,
    )
    # The stand-in reports there what a card would punish.
    assert (done.returncode, done.stderr) == (0, "")
