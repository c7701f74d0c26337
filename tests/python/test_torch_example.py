"""The training example reaches the same loss with either loader, and after resuming."""

import runpy
import sys
from pathlib import Path

import pytest

from trees import SOURCE

pytest.importorskip("torch")

DATA = Path("/usr/share/datasets/fashion-mnist")


pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs Debian's dataset-fashion-mnist")


@pytest.fixture
def train(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["train.py", "--limit", "2000", *args])
        runpy.run_path(f"{SOURCE}/tools/examples/train.py", run_name="__main__")
        output = capsys.readouterr()
        return [float(line.split()[-1]) for line in output.out.splitlines()], output.err

    return run


def test_same_loss(train):
    losses, bar = train("--cache", "--progress")
    assert losses == train("--loader", "torch")[0]
    assert len(losses) == 3 and losses[2] < losses[0] / 2
    assert f"epoch 3 [{'#' * 30}] 16/16, bottleneck: " in bar


def test_resuming(train, tmp_path):
    undisturbed, _ = train("--epochs", "2", "--checkpoint", f"{tmp_path}/a")
    # This leaves the checkpoint of the tenth step of sixteen.
    train("--epochs", "1", "--checkpoint", f"{tmp_path}/b")
    losses, bar = train(
        "--epochs", "2", "--checkpoint", f"{tmp_path}/b", "--workers=1", "--progress"
    )
    assert losses == undisturbed
    assert "] 11/16" in bar.split("\r")[0]
