"""CUDA tensors and the loader's `device`: on the stand-in driver, and on a card if there is one."""

import multiprocessing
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

on_a_card = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a real GPU")


@pytest.mark.skipif(not (STANDIN / "libcuda.so.1").exists(), reason="the stand-in is not built")
def test_batches_pass_through_a_gpu_map():
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "LD_LIBRARY_PATH": str(STANDIN)}
    subprocess.check_call([sys.executable, HERE / "torch_on_standin.py"], env=os.environ | paths)


def test_an_absent_card_is_an_error():
    with pytest.raises(libstage.DeviceError):
        iter(DataLoader(Filled(1), num_workers=1, device="cuda:99"))


@on_a_card
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_a_card(workers):
    dataset = data.StackDataset(Filled(50), range(50))
    ours = list(DataLoader(dataset, batch_size=4, num_workers=workers, device="cuda"))
    assert_same(ours, [[each.cuda() for each in batch] for batch in data.DataLoader(dataset, 4)])


@on_a_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_put_on_a_card_waits_for_the_stream_that_makes_the_tensor(dtype, device):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with libstage.open() as session:
        handle = session.map("m", [dtype], device=device)
        with torch.cuda.stream(torch.cuda.Stream(last)):
            value = torch.zeros(300, 400, dtype=dtype, device=last)
            torch.cuda._sleep(10**8)
            value[:, 1] = 1
            handle.put_many([(0, value), (1, value.T)])
        torch.cuda.synchronize(last)
        for key, expected in enumerate((value, value.T)):
            assert_same(torch.from_dlpack(handle.pop(key)[0]), expected.to(device))


@on_a_card
def test_memory_on_a_card_outlasts_the_stream_that_reads_it():
    with libstage.open() as session, torch.cuda.stream(torch.cuda.Stream()):
        handle = session.map("m", ["float32"], device="cuda:0")
        totals = []
        for number in range(20):
            (tensor,) = handle.pop(handle.put(None, torch.full((1 << 16,), float(number))))
            torch.cuda._sleep(10**7)
            totals.append(torch.from_dlpack(tensor).mean())
        assert [total.item() for total in totals] == list(range(20))


def double(handle):
    with handle.session:
        handle.put(1, torch.from_dlpack(handle.pop(0)[0]) * 2)


@on_a_card
def test_another_process_on_a_card():
    with libstage.open() as session:
        handle = session.map("m", ["int64"], device="cuda:0")
        handle.put(0, torch.arange(5000))
        child = multiprocessing.get_context("spawn").Process(target=double, args=(handle,))
        child.start()
        child.join()
        assert_same(torch.from_dlpack(handle.pop(1, timeout=0)[0]).cpu(), torch.arange(5000) * 2)
