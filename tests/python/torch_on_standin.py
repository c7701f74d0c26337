"""Runs the loader with device="cuda:0" on the stand-in driver, for test_torch_gpu.py.

PyTorch cannot use that driver. So where the loader would hand it device memory, this copies the
memory to the host through a second map, and goes on with that.
"""

import torch
from torch.utils import data

import libstage
from libstage.torch import DataLoader
from torch_datasets import Filled, assert_same


def check(workers):
    dataset = data.StackDataset(image=Filled(10), label=range(10))
    loader = DataLoader(dataset, batch_size=4, num_workers=workers, device="cuda:0")
    way_back = loader._host.session.map("way back", ["uint8"], device="cuda:0")
    devices = []

    def from_dlpack(tensor):
        assert isinstance(tensor, libstage.Tensor)
        devices.append(tensor.device)
        (copy,) = way_back.pop(way_back.put(None, tensor), to_host=True)
        return torch.tensor(copy)

    torch.from_dlpack = from_dlpack
    for _ in range(2):
        assert_same(list(loader), list(data.DataLoader(dataset, batch_size=4)))
    # Two epochs of three batches, whose labels go to the card as well as their images.
    assert devices == ["cuda:0"] * 12
    assert len(loader._host.session.maps()) == 1


if __name__ == "__main__":
    check(workers=2)
    check(workers=0)
