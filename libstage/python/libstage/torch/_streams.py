"""The random streams of torch, random and NumPy: seeding, saving and restoring them."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

# Only tensors and plain values, which torch.load() accepts with weights_only.
Streams: TypeAlias = dict[str, Any]


def seed_worker(base_seed: int, worker: int) -> None:
    """Seed the streams as PyTorch does in a worker."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    high, low = divmod(base_seed, 1 << 32)
    np.random.seed(np.random.SeedSequence([worker, low, high, 0]).generate_state(4))


def seed_batch(base_seed: int, epoch: int, number: int) -> None:
    """Seed the streams for one batch, whoever makes it."""
    words = np.random.SeedSequence(base_seed, spawn_key=(epoch, number)).generate_state(
        3, np.uint64
    )
    random.seed(int(words[0]))
    torch.default_generator.manual_seed(int(words[1]) >> 1)
    np.random.seed(words[2:].view(np.uint32))


def _map_leaves(value: Any, kind: type, convert: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_leaves(each, kind, convert) for name, each in value.items()}
    return convert(value) if isinstance(value, kind) else value


def save(generators: Sequence[torch.Generator] = ()) -> Streams:
    return {
        "torch": torch.get_rng_state(),
        "random": random.getstate(),
        "numpy": _map_leaves(np.random.get_state(legacy=False), np.ndarray, np.ndarray.tolist),
        "generators": [each.get_state() for each in generators],
    }


def restore(streams: Streams, generators: Sequence[torch.Generator] = ()) -> None:
    # torch.load() may have moved the tensors to a GPU.
    torch.set_rng_state(streams["torch"].cpu())
    version, words, gauss = streams["random"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(streams["numpy"])
    for generator, state in zip(generators, streams["generators"], strict=False):
        generator.set_state(state.cpu())


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Undo what a block does to the streams."""
    before = save()
    try:
        yield
    finally:
        restore(before)
