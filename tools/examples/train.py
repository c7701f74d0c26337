#!/usr/bin/env python3
"""Train a small network on Fashion-MNIST, with libstage's DataLoader or with PyTorch's.

Both print the same losses. Fashion-MNIST is by Zalando Research (MIT licence), and Debian has it
as dataset-fashion-mnist.
"""

import argparse
import gzip
import struct
from pathlib import Path

import torch
from torch import nn
from torch.utils import data

import libstage.torch

LOADERS = {"libstage": libstage.torch.DataLoader, "torch": data.DataLoader}


def read_idx(path: Path, limit: int | None) -> torch.Tensor:
    """Read the first entries of a compressed IDX file of bytes."""
    with gzip.open(path) as file:
        magic, ndim = struct.unpack(">3sB", file.read(4))
        if magic != b"\0\0\x08":
            raise ValueError(f"{path} is not an IDX file of bytes")
        count, *entry = struct.unpack(f">{ndim}I", file.read(4 * ndim))
        shape = torch.Size([min(count, limit or count), *entry])
        payload = bytearray(file.read(shape.numel()))
    return torch.frombuffer(payload, dtype=torch.uint8).view(shape)


class FashionMNIST(data.Dataset[tuple[torch.Tensor, int]]):
    """The training set, with half of the images mirrored at random."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.images = read_idx(folder / "train-images-idx3-ubyte.gz", limit)
        self.labels = read_idx(folder / "train-labels-idx1-ubyte.gz", limit)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index] / 255
        if torch.rand(()) < 0.5:
            image = image.flip(-1)
        return image, int(self.labels[index])


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    dataset = FashionMNIST(args.data, args.limit)
    loader = LOADERS[args.loader](dataset, batch_size=128, shuffle=True, num_workers=args.workers)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item() * len(labels)
        print(f"epoch {epoch}: loss {total / len(dataset):.8f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=LOADERS, default="libstage")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


if __name__ == "__main__":
    train(parse_arguments())
