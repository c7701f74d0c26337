"""The training example reaches the same loss with either loader."""

import runpy
import sys
from pathlib import Path

import pytest

from trees import SOURCE

pytest.importorskip("torch")

DATA = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.skipif(not DATA.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_same_loss(monkeypatch, capsys):
    for loader in ("libstage", "torch"):
        monkeypatch.setattr(sys, "argv", ["train.py", "--loader", loader, "--limit", "2000"])
        runpy.run_path(f"{SOURCE}/tools/examples/train.py", run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 6
    assert losses[:3] == losses[3:]
    assert losses[2] < losses[0] / 2
