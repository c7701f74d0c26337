"""Datasets and collate functions for the loader's tests, where spawned workers can import them."""

import collections
import dataclasses
import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import torch
from torch.utils import data

import libstage

Pair = collections.namedtuple("Pair", ["left", "right"])


def draws():
    """One number from each random stream that the loader seeds in a worker."""
    return torch.rand(()), random.random(), np.random.rand()


class Noisy(data.Dataset):
    """Nested samples that record their worker and its random streams."""

    offset = 0

    def __len__(self):
        return 23

    def __getitem__(self, index):
        info = data.get_worker_info()
        return {
            "image": torch.randn(3, 16, 16) + index,
            "index": index + self.offset,
            "draws": draws(),
            "worker": (info.id, info.num_workers, info.seed) if info else -1,
            "nested": [Pair(np.full((40, 40), index, np.int16), f"sample {index}"), b"raw"],
            "odd": (torch.randn(700).bfloat16(), torch.empty(0, 2), np.float32(index), True),
        }


def shift_dataset(worker):
    data.get_worker_info().dataset.offset = 1000 * (worker + 1) + random.randrange(100)


class Batched(Noisy):
    def __getitems__(self, indices):
        return [(index, len(indices), *draws()) for index in indices]


class Uneven(data.IterableDataset):
    """Its workers run out at different times."""

    def __len__(self):
        return 23

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        return ((worker, step, *draws()) for step in range((7, 2, 14)[worker]))


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Parcel:
    contents: dict


def collate_oddly(samples):
    images = data.default_collate([sample["image"] for sample in samples])
    return Parcel(
        {
            "whole": images,
            "slice": images[:, 1:, ::2],
            "transposed": images.transpose(1, 3),
            "channels last": images.contiguous(memory_format=torch.channels_last),
            "expanded": torch.randn(5).expand(3, 5),
            "ragged": [torch.randn(sample["index"] * 100) for sample in samples],
            "sparse": images[0, 0].relu().to_sparse(),
            "subclass": (images + 1).as_subclass(Tagged),
            "leaf": torch.randn(2000, requires_grad=True),
            "array": images.numpy().astype(">f8"),
            "none": None,
        }
    )


class Filled(data.Dataset):
    """Sample N is filled with N. It calls `hook(N)` first."""

    def __init__(self, length, shape=(4096,), hook=None):
        self.length, self.shape, self.hook = length, shape, hook

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.hook:
            self.hook(index)
        return torch.full(self.shape, float(index))


class Loads(Filled):
    """Counts how often each sample is made, in any forked process."""

    def __init__(self, length):
        super().__init__(length)
        self.counts = multiprocessing.Array("i", length)

    def __getitem__(self, index):
        with self.counts.get_lock():
            self.counts[index] += 1
        return super().__getitem__(index)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*_):
    threading.Event().wait()


def at(index, action):
    """A hook for Filled, in forked workers."""
    return lambda each: each == index and action()


def dying_once_at(indices, folder):
    def hook(index):
        mark = folder / str(index)
        if index in indices and not mark.exists():
            mark.touch()
            die()

    return hook


def is_served(endpoint):
    try:
        libstage.open(endpoint).close()
    except libstage.Disconnected:
        return False
    return True


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.requires_grad == theirs.requires_grad
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, Parcel):
        assert_same(ours.contents, theirs.contents)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs
