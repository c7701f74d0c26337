"""Times a training loop on libstage's loader with device="cuda", and on PyTorch's at its best.

That is pin_memory=True, with each batch moved by to(non_blocking=True). Both run the same model on
the same batches of 38 MB, in turns, and wait for the card only at the end of an epoch.
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import data

import libstage.torch

TARGET = 1.3
BATCH, SHAPE, CLASSES = 64, (3, 224, 224), 10


class Images:
    """Costs nothing to read, so that the loaders are what is timed. An image shows its label."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.images = [torch.full(SHAPE, float(label)) for label in range(CLASSES)]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % CLASSES], index % CLASSES


def time_epoch(loader: Iterable[Any], device: torch.device, batches: int) -> float:
    """Train for one epoch, check what the steps saw, and give the seconds that one took."""
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 32, 8, stride=8),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(32, CLASSES),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    right = torch.zeros((), dtype=torch.int64, device=device)
    start = time.perf_counter()
    for batch in loader:
        images, labels = (each.to(device, non_blocking=True) for each in batch)
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
        right += (images[:, -1, -1, -1] == labels).sum()
    if right.item() != batches * BATCH:
        raise SystemExit(f"only {right.item()} of {batches * BATCH} images matched their labels")
    return (time.perf_counter() - start) / batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batches", type=int, default=150, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=3, help="after one that warms up")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 4))
    args = parser.parse_args()
    on_card = args.device.type == "cuda"
    if on_card:
        print(f"card: {torch.cuda.get_device_name(args.device)}")

    dataset = Images(args.batches * BATCH)
    options = {"batch_size": BATCH, "num_workers": args.workers, "persistent_workers": True}
    loaders = {
        "PyTorch": data.DataLoader(dataset, pin_memory=on_card, **options),
        "libstage": libstage.torch.DataLoader(dataset, device=args.device, **options),
    }
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(1 + args.epochs):
        for name, loader in loaders.items():
            times[name].append(time_epoch(loader, args.device, args.batches))

    theirs, ours = (statistics.median(each[1:]) for each in times.values())
    verdict = "met" if theirs / ours >= TARGET else "missed"
    print(f"PyTorch {torch.__version__} on {args.device}, {args.workers} workers")
    print(f"a step: {theirs * 1e3:.2f} ms on PyTorch's loader, {ours * 1e3:.2f} ms on libstage's")
    print(f"training: {theirs / ours:.2f} times as fast (target {TARGET}: {verdict})")


if __name__ == "__main__":
    main()
