#!/usr/bin/env python3
"""Train a small network on Fashion-MNIST, with libstage's DataLoader or with PyTorch's.

Both print the same losses. Fashion-MNIST is by Zalando Research (MIT licence), and Debian has it
as dataset-fashion-mnist.
"""

import argparse
import dataclasses
import gzip
import struct
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import data

import libstage.torch

LOADERS = {"libstage": libstage.torch.DataLoader, "torch": data.DataLoader}
SAVE_EVERY = 10  # steps
BAR_WIDTH = 30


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
    """The training set, scaled. This part is the same in every epoch, so it can be cached."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.images = read_idx(folder / "train-images-idx3-ubyte.gz", limit)
        self.labels = read_idx(folder / "train-labels-idx1-ubyte.gz", limit)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index] / 255, int(self.labels[index])


class Mirrored(data.Dataset[tuple[torch.Tensor, int]]):
    """Mirrors half of the images at random."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.samples[index]
        return image.flip(-1) if torch.rand(()) < 0.5 else image, label


@dataclasses.dataclass
class Progress:
    epoch: int = 1
    step: int = 0  # within the epoch
    total_loss: float = 0.0


def save(path: Path, parts: dict[str, Any], progress: Progress) -> None:
    """Write a checkpoint under another name first, so that a kill cannot leave half of one."""
    states = {name: part.state_dict() for name, part in parts.items()}
    draft = path.with_name(path.name + ".new")
    torch.save(states | {"progress": dataclasses.asdict(progress)}, draft)
    draft.replace(path)


def load(path: Path, parts: dict[str, Any]) -> Progress:
    states = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(states[name])
    return Progress(**states["progress"])


def show(progress: Progress, loader: Any) -> None:
    bar = "#" * (BAR_WIDTH * progress.step // len(loader))
    line = f"epoch {progress.epoch} [{bar:{BAR_WIDTH}}] {progress.step}/{len(loader)}"
    if hasattr(loader, "stats") and (slower := loader.stats()["bottleneck"]):
        line += f", bottleneck: {slower:7}"
    print(line, end="\n" if progress.step == len(loader) else "\r", file=sys.stderr)


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    samples = FashionMNIST(args.data, args.limit)
    dataset = Mirrored(libstage.torch.cache(samples) if args.cache else samples)
    # Under the dynamic schedule, a resumed run mirrors the same images as an undisturbed one.
    options = {"schedule": "dynamic"} if args.checkpoint else {}
    loader = LOADERS[args.loader](dataset, 128, shuffle=True, num_workers=args.workers, **options)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    resuming = args.checkpoint and args.checkpoint.exists()
    progress = load(args.checkpoint, parts) if resuming else Progress()
    while progress.epoch <= args.epochs:
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            progress.step += 1
            progress.total_loss += loss.item() * len(labels)
            if args.checkpoint and progress.step % SAVE_EVERY == 0:
                save(args.checkpoint, parts, progress)
            if args.progress:
                show(progress, loader)
        print(f"epoch {progress.epoch}: loss {progress.total_loss / len(dataset):.8f}")
        progress = Progress(progress.epoch + 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=LOADERS, default="libstage")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", action="store_true", help="scale each image only once")
    parser.add_argument("--checkpoint", type=Path, help="save to this file, and resume from it")
    parser.add_argument("--progress", action="store_true", help="show a progress bar")
    args = parser.parse_args()
    if args.checkpoint and args.loader == "torch":
        parser.error("PyTorch's loader cannot resume")
    return args


if __name__ == "__main__":
    train(parse_arguments())
