"""The items that are handed from one Python process to another, and how each is read."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

RANDOM = np.random.default_rng(0)
VARIANTS = 4  # the producer cycles through these, and the consumer checks their order
ROWS = 64

# One step of a reinforcement learner: 10 tensors and 59 KB.
RECORD = np.dtype(
    [
        ("obs", "u1", (4, 84, 84)),
        ("next_obs", "u1", (4, 84, 84)),
        ("hidden", "f4", (512,)),
        ("state", "f4", (64,)),
        ("logits", "f4", (18,)),
        ("action", "i8", (1,)),
        ("step", "i8", (1,)),
        ("reward", "f4", (1,)),
        ("value", "f4", (1,)),
        ("done", "u1", (1,)),
    ],
    align=True,
)
NAMES = RECORD.names or ()
DTYPES = [RECORD[name].base for name in NAMES]


def write_array(item: Bytes, memory: Bytes) -> None:
    memory[:] = item


def write_record(item: dict[str, Any], memory: Bytes) -> None:
    record = memory.view(RECORD)
    for name, value in item.items():
        record[name] = value


def view_record(memory: Bytes) -> dict[str, Any]:
    record = memory.view(RECORD)
    return {name: record[name][0] for name in NAMES}


def write_ragged(batch: list[Any], memory: Bytes) -> None:
    words = memory.view(np.int32)
    words[:ROWS] = list(itertools.accumulate(map(len, batch), initial=ROWS))[1:]
    np.concatenate(batch, out=words[ROWS : words[ROWS - 1]])


def view_ragged(memory: Bytes) -> list[Any]:
    words = memory.view(np.int32)
    return [words[a:b] for a, b in itertools.pairwise([ROWS, *words[:ROWS].tolist()])]


@dataclass(frozen=True)
class Workload:
    items: list[Any]
    depth: int
    """How many items may be on their way."""
    read: Callable[[Any], Any]
    """What the consumer makes of an item. It reads every byte."""
    # The peers move bytes, in a layout that both ends have agreed.
    most_bytes: int
    size: Callable[[Any], int] = len
    write: Callable[[Any, Bytes], None] = write_array
    view: Callable[[Bytes], Any] = lambda memory: memory


SMALL = Workload(
    [np.full(64, i, np.uint8) for i in range(VARIANTS)], 512, lambda array: array.tobytes(), 64
)
LARGE = Workload(
    [RANDOM.integers(0, 256, 4 << 20, np.uint8) for _ in range(VARIANTS)],
    8,
    lambda array: np.bitwise_xor.reduce(array.view(np.uint64)),
    4 << 20,
)
DICTS = Workload(
    [
        {name: np.full(RECORD[name].shape, i, RECORD[name].base) for name in NAMES}
        for i in range(VARIANTS)
    ],
    64,
    lambda item: [item[name].tobytes() for name in NAMES],
    RECORD.itemsize,
    lambda item: RECORD.itemsize,
    write_record,
    view_record,
)
# Sequences of 32 to 2,048 int32 tokens: about 270 KB a batch.
RAGGED = Workload(
    [
        [RANDOM.integers(0, 50000, RANDOM.integers(32, 2049), np.int32) for _ in range(ROWS)]
        for _ in range(VARIANTS)
    ],
    8,
    lambda batch: [sample.tobytes() for sample in batch],
    4 * (ROWS + ROWS * 2048),
    lambda batch: 4 * (ROWS + sum(map(len, batch))),
    write_ragged,
    view_ragged,
)
