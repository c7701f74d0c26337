"""The loaders on batches of 3x224x224 images, with a trainer that reads every byte."""

import gc
import io
import itertools
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from time import perf_counter as now
from typing import Any

import numpy as np
import torch
from PIL import Image
from sampling import WARM_SHARE, main, require

import libstage.torch

BATCH, WORKERS, TRAINERS = 64, 2, 4
ENDLESS = 1 << 20
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)

Ours, Stock = libstage.torch.DataLoader, torch.utils.data.DataLoader


@cache
def ready_images() -> list[Any]:
    return [np.full((3, 224, 224), i, np.float32) for i in range(64)]


@cache
def jpeg_files() -> list[bytes]:
    """Make pictures of 500x375 that compress to about the size of ImageNet's."""
    generator, files = np.random.default_rng(0), []
    for _ in range(16):
        coarse = Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8))
        pixels = np.asarray(coarse.resize((500, 375))) + generator.normal(0, 12, (375, 500, 1))
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
        files.append(file.getvalue())
    return files


class Ready:
    """No work for a sample."""

    def __init__(self, length: int = ENDLESS) -> None:
        self.length, self.images = length, ready_images()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, i: int) -> Any:
        return torch.from_numpy(self.images[i % 64]), i


class Stragglers(Ready):
    """One sample in a hundred waits 0.4 s, as for a slow disk."""

    def __getitem__(self, i: int) -> Any:
        if random.Random(i).random() < 0.01:
            time.sleep(0.4)
        return super().__getitem__(i)


class Decoded:
    def __init__(self, length: int = ENDLESS) -> None:
        self.length, self.files = length, jpeg_files()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, i: int) -> Any:
        image = Image.open(io.BytesIO(self.files[i % 16]))
        image.load()
        return image


class Augmented:
    """Crops, resizes, flips and normalises."""

    def __init__(self, images: Any) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> Any:
        dice = random.Random(i)
        width, height = dice.randint(150, 500), dice.randint(150, 375)
        left, top = dice.randint(0, 500 - width), dice.randint(0, 375 - height)
        box = left, top, left + width, top + height
        image = self.images[i].resize((224, 224), Image.Resampling.BILINEAR, box)
        if dice.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= 1 / (255 * STD)
        pixels -= MEAN / STD
        return torch.from_numpy(pixels), i


def steps(loader: Iterable[Any]) -> Iterator[None]:
    """Train for ever."""
    while True:
        expected = 0
        for images, labels in loader:
            require(int(labels[0]) == expected, "a batch is out of place")
            expected += len(labels)
            np.bitwise_xor.reduce(np.asarray(images).reshape(-1).view(np.uint64))
            del images
            yield


def rate_of(training: Iterator[None], seconds: float, run: int) -> float:
    """Time whole runs of batches, since workers deliver together and epochs begin slowly."""
    start, count = now(), 0
    while not count or now() - start < seconds:
        count += sum(1 for _ in itertools.islice(training, run))
    return count / (now() - start)


def measure(make: Callable[[], Any], seconds: float, run: int = WORKERS, warm: int = 6) -> float:
    training = steps(make())
    rate_of(training, seconds * WARM_SHARE, max(run, warm))
    rate = rate_of(training, seconds, run)
    # The workers must be gone before the next side runs.
    del training
    gc.collect()
    return rate


def persistent(kind: Any, dataset: Any, **options: Any) -> Any:
    return kind(dataset, BATCH, num_workers=WORKERS, persistent_workers=True, **options)


def stack_ready(number: int) -> Any:
    labels = range(number * BATCH, (number + 1) * BATCH)
    return np.stack([ready_images()[i % 64] for i in labels]), np.array(labels)


def in_threads() -> Any:
    from torchdata import nodes

    numbers = nodes.IterableWrapper(range(ENDLESS // BATCH))
    return nodes.Loader(nodes.ParallelMapper(numbers, stack_ready, WORKERS))


def in_child(case: Callable[[float], float], seconds: float, copies: int = 1) -> float:
    """Run a case in processes that leave nothing behind, and give the mean of their rates."""
    fork = multiprocessing.get_context("fork")
    rates = fork.SimpleQueue()
    children = [fork.Process(target=lambda: rates.put(case(seconds))) for _ in range(copies)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    require(all(child.exitcode == 0 for child in children), "a trainer failed")
    return float(np.mean([rates.get() for _ in children]))


def short_epochs(kind: Any, seconds: float) -> float:
    return measure(lambda: kind(Ready(24 * BATCH), BATCH, num_workers=WORKERS), seconds, run=24)


def jpeg(kind: Any, seconds: float) -> float:
    return measure(lambda: persistent(kind, Augmented(Decoded())), seconds)


def later_epochs(kind: Any, wrap: Callable[[Any], Any], seconds: float) -> float:
    return measure(lambda: persistent(kind, Augmented(wrap(Decoded(12 * BATCH)))), seconds, run=12)


def stragglers(kind: Any, seconds: float, **options: Any) -> float:
    """Time one whole epoch, so that both sides meet the same slow samples."""
    count = max(20, round(50 * seconds))
    start = now()
    training = steps(kind(Stragglers(16 * count), 16, num_workers=4, **options))
    return sum(1 for _ in itertools.islice(training, count)) / (now() - start)


def trainers(kind: Any, seconds: float, **options: Any) -> float:
    """Time an epoch of several trainers, until the last has finished it."""
    count, ready = max(4, round(6 * seconds)), multiprocessing.Barrier(TRAINERS)

    def train(_: float) -> float:
        # The first epoch starts the workers, and the second is timed.
        training = steps(persistent(kind, Augmented(Decoded(count * BATCH)), **options))
        rate_of(training, 0, count)
        ready.wait()
        start = now()
        rate_of(training, 0, count)
        ready.wait()
        return count / (now() - start)

    return in_child(train, seconds, TRAINERS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork")
    sharing: dict[str, Any] = {"share": f"bench-{os.getpid()}", "trainers": TRAINERS}
    main(
        {
            "loader_ready": partial(measure, lambda: persistent(Ours, Ready())),
            "threads_ready": partial(in_child, partial(measure, in_threads)),
            "loader_short_epochs": partial(short_epochs, Ours),
            "torch_short_epochs": partial(short_epochs, Stock),
            "loader_jpeg": partial(jpeg, Ours),
            "torch_jpeg": partial(jpeg, Stock),
            "loader_cached": partial(later_epochs, Ours, libstage.torch.cache),
            "torch_uncached": partial(later_epochs, Stock, lambda images: images),
            "loader_stragglers": partial(stragglers, Ours, schedule="dynamic"),
            "torch_stragglers": partial(stragglers, Stock),
            "loader_shared": partial(trainers, Ours, **sharing),
            "torch_unshared": partial(trainers, Stock),
        }
    )
