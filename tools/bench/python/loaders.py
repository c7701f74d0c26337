"""libstage's DataLoader and PyTorch's in steady state, each with two forked, persistent workers."""

import gc
import gzip
import os
from collections.abc import Generator
from functools import cache, partial
from pathlib import Path
from time import perf_counter as now
from typing import Any

import numpy as np
import torch
from sampling import WARM_SHARE, main, require

import libstage.torch

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
WORKERS = 2
WARM_BATCHES = 10


def read_idx(name: str, header: int) -> Any:
    with gzip.open(FASHION_MNIST / name) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header).copy()


class Fashion:
    """Zalando Research's Fashion-MNIST in memory. Each sample is scaled as ToTensor does it."""

    batch_size: int | None = 256

    def __init__(self) -> None:
        images = read_idx("train-images-idx3-ubyte.gz", 16)
        self.images = torch.from_numpy(images).view(-1, 1, 28, 28)
        self.labels = read_idx("train-labels-idx1-ubyte.gz", 8).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> Any:
        return self.images[i].float().div_(255), self.labels[i]

    def labels_of(self, batch: int) -> Any:
        return self.labels[batch * 256 : (batch + 1) * 256]


class FashionBatched(Fashion):
    """The tuned form: one slice for each batch, so that little is left but the hand-off."""

    batch_size = None

    def __init__(self) -> None:
        super().__init__()
        self.label_tensor = torch.tensor(self.labels)

    def __len__(self) -> int:
        return len(self.labels) // 256

    def __getitem__(self, i: int) -> Any:
        rows = slice(i * 256, (i + 1) * 256)
        return self.images[rows].float().div_(255), self.label_tensor[rows]


class ImageNetShaped:
    """Ready float32 samples of 3x224x224, which make batches of 38.5 MB."""

    batch_size = 64

    def __init__(self) -> None:
        self.samples = [torch.full((3, 224, 224), float(i)) for i in range(64)]

    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, i: int) -> Any:
        return self.samples[i % 64], i

    def labels_of(self, batch: int) -> Any:
        return list(range(batch * 64, (batch + 1) * 64))


@cache
def dataset_of(kind: type) -> Any:
    return kind()


def batches_of(loader_class: Any, dataset: Any) -> Generator[Any, None, None]:
    loader = loader_class(
        dataset,
        dataset.batch_size,
        drop_last=bool(dataset.batch_size),
        num_workers=WORKERS,
        persistent_workers=True,
    )
    verify = loader_class is libstage.torch.DataLoader
    while True:
        number = 0
        for images, labels in loader:
            if verify:
                require(labels.tolist() == dataset.labels_of(number), "a batch is out of place")
            number += 1
            yield images
        require(number == len(loader), "an epoch ended early")


def take(batches: Generator[Any, None, None], seconds: float, at_least: int) -> float:
    start, count = now(), 0
    while now() - start < seconds or count < at_least:
        flat = next(batches).numpy().reshape(-1)
        flat[0] + flat[-1]
        del flat
        count += 1
    return count / (now() - start)


def measure(loader_class: Any, kind: type, seconds: float) -> float:
    batches = batches_of(loader_class, dataset_of(kind))
    take(batches, seconds * WARM_SHARE, WARM_BATCHES)
    rate = take(batches, seconds, 1)
    # The workers must be gone before the next side runs.
    batches.close()
    gc.collect()
    return rate


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork")
    loaders = {"loader": libstage.torch.DataLoader, "torch": torch.utils.data.DataLoader}
    kinds = {"images": ImageNetShaped, "sliced": FashionBatched, "samples": Fashion}
    main(
        {
            f"{side}_{data}": partial(measure, loader_class, kind)
            for side, loader_class in loaders.items()
            for data, kind in kinds.items()
        }
    )
