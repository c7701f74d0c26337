"""Keeping a dataset's samples in the pool, for all workers and epochs."""

# mypy: allow-subclassing-any

import numbers
from typing import Any, TypeVar

import torch
from torch.utils import data

import libstage

from ._host import clean_up_after, host, unique_name
from ._packing import Packer, unpack
from ._service import Members, Seat

T_co = TypeVar("T_co", covariant=True)

# The cache has no more room, or is gone. Either way the dataset still has the sample.
_FULL = libstage.Timeout, libstage.OutOfMemory
_GONE = libstage.Removed, libstage.NotFound, libstage.Disconnected, libstage.Closed
_KEYS = range(-(1 << 63), 1 << 63)


def _keep(members: Members) -> None:
    while members.update():
        pass


class CachedDataset(data.Dataset[T_co]):
    """What `cache` returns. Other attributes are those of `dataset`."""

    def __init__(self, dataset: Any, memory_limit: int | None, name: str | None) -> None:
        self.dataset = dataset
        self._full = False
        self._seat = None
        if name is None:
            session, title = host(), unique_name("cache")
            clean_up_after(self, lambda: session.remove(title))
        else:
            terms = {"samples": len(dataset) if hasattr(dataset, "__len__") else None}
            self._seat = Seat("cache", str(name), terms, _keep, bare=True)
            session, title = self._seat.session, "cache"
        # Batches need the rest of the pool.
        most = session.pools()[0]["limit"] * 3 // 4
        limit = int(min(memory_limit or most, most))
        self._samples = session.map(title, ["uint8"], memory_limit=limit)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_seat": None}

    def __getattr__(self, name: str) -> Any:
        # A __getitems__ would lead the loader past the cache.
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        scalar = isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype == torch.int64
        if not (scalar or isinstance(index, numbers.Integral)) or (key := int(index)) not in _KEYS:
            return self.dataset[index]
        try:
            (packed,) = self._samples.get(key, timeout=0)
        except (libstage.Timeout, *_GONE):
            pass
        else:
            # This copies the sample, so an augmentation may write to it.
            return unpack(packed)
        sample = self.dataset[index]
        if self._full:
            return sample
        packed = Packer(None).pack(sample).skeleton
        try:
            self._samples.put(key, packed, timeout=0)
        except (libstage.AlreadyExists, libstage.TooLarge):
            pass
        except (*_FULL, *_GONE):
            self._full = True
        # The first use gets what the later ones will, and not the dataset's own memory.
        return unpack(packed)


def cache(
    dataset: data.Dataset[T_co], memory_limit: int | None = None, name: str | None = None
) -> data.Dataset[T_co]:
    """Wrap a map-style dataset so that each sample is made once, for all workers and epochs.

    Wrap only what is deterministic, such as decoding, and augment outside it.

    Args:
        memory_limit: The most bytes to keep, up to three quarters of the pool. A full cache keeps
            what it has.
        name: Processes on this host that give the same name share one cache.
    """
    if isinstance(dataset, data.IterableDataset):
        raise ValueError("dataset must be map-style: an iterable one's samples have no index")
    if memory_limit is not None and not (
        isinstance(memory_limit, numbers.Real) and memory_limit >= 1
    ):
        raise ValueError(f"memory_limit must be a positive number of bytes, not {memory_limit!r}")
    return CachedDataset(dataset, memory_limit, name)
