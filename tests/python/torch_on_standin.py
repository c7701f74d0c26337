"""PyTorch's CUDA tensors and the loader's `device` on the stand-in driver, for test_torch_gpu.py.

PyTorch's runtime cannot start on that driver. Its DLPack code and its views need no runtime, so
with the current device and stream played here, it makes true CUDA tensors of the stand-in's memory.
No kernel can run on them: they are read back by a put.
"""

import contextlib
import types

import torch
from torch.utils import data

import libstage
from libstage.torch import DataLoader
from torch_datasets import Filled, assert_same


def play_the_runtime():
    """The current device is another than the tensors', unless a block has changed it."""
    current = [1]

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    stream = types.SimpleNamespace(cuda_stream=0)
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_stream = torch.cuda.default_stream = lambda device=None: stream
    torch.cuda.current_device = lambda: current[-1]
    torch.cuda.device = device


def download(session, tensor):
    assert tensor.device == torch.device("cuda:0")
    host = session.map(f"host {tensor.dtype}", [tensor.dtype])
    (copy,) = host.pop(host.put(None, tensor))
    return torch.from_dlpack(copy).clone()


def check_tensors(session, dtype):
    gpu = session.map(str(dtype), [dtype], device="cuda:0")
    for value in (torch.arange(6000).reshape(3, -1).to(dtype), torch.tensor(7, dtype=dtype)):
        (result,) = gpu.get(gpu.put(None, value))
        tensor = torch.from_dlpack(result)
        assert (tensor.dtype, tensor.data_ptr()) == (dtype, result.data_ptr())
        assert_same(download(session, tensor), value)
        assert gpu.pop(gpu.put(None, tensor))[0].data_ptr() == result.data_ptr()


def check_loader(session, workers):
    dataset = data.StackDataset(image=Filled(10), label=range(10))
    loader = DataLoader(dataset, batch_size=4, num_workers=workers, device="cuda:0")
    for _ in range(2):
        ours = [{name: download(session, b[name]) for name in b} for b in list(loader)]
        assert_same(ours, list(data.DataLoader(dataset, batch_size=4)))
    assert loader._host.session.maps() == []


if __name__ == "__main__":
    play_the_runtime()
    with libstage.open() as opened:
        for each in (torch.float32, torch.bfloat16, torch.bool):
            check_tensors(opened, each)
        check_loader(opened, workers=2)
        check_loader(opened, workers=0)
