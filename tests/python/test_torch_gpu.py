"""The loader's `device`: on the stand-in driver, and on a card if there is one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

import libstage
from libstage.torch import DataLoader
from torch_datasets import Filled, assert_same

HERE = Path(__file__).parent
STANDIN = Path(os.environ.get("top_builddir", HERE.parents[1])) / "tests/gpu/standin"


@pytest.mark.skipif(not (STANDIN / "libcuda.so.1").exists(), reason="the stand-in is not built")
def test_batches_pass_through_a_gpu_map():
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "LD_LIBRARY_PATH": str(STANDIN)}
    subprocess.check_call([sys.executable, HERE / "torch_on_standin.py"], env=os.environ | paths)


def test_an_absent_card_is_an_error():
    with pytest.raises(libstage.DeviceError):
        iter(DataLoader(Filled(1), num_workers=1, device="cuda:99"))


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a real GPU")
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_a_card(workers):
    dataset = data.StackDataset(Filled(50), range(50))
    ours = list(DataLoader(dataset, batch_size=4, num_workers=workers, device="cuda"))
    assert_same(ours, [[each.cuda() for each in batch] for batch in data.DataLoader(dataset, 4)])
