"""The training example reaches the same loss with either loader."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "tools/examples/train.py"
DATA = Path("/usr/share/datasets/fashion-mnist")

# One interpreter for both runs, since importing PyTorch takes longer than the training.
BOTH = """
import runpy, sys
example = sys.argv[1]
for loader in ("libstage", "torch"):
    sys.argv[1:] = ["--loader", loader, "--limit", "2000"]
    runpy.run_path(example, run_name="__main__")
"""


@pytest.mark.skipif(not DATA.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_same_loss():
    output = subprocess.check_output(
        [sys.executable, "-c", BOTH, EXAMPLE],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
    )
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(losses) == 6
    assert losses[:3] == losses[3:]
    assert losses[2] < losses[0] / 2
