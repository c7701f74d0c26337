"""How far an epoch has come: what state_dict() reports, and how a loader gets back there.

A sampler, a dataset or the iterator of either is *stateful* if it has state_dict() and
load_state_dict(), as in torchdata. What is not is replayed from the random streams it began with.
"""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.utils import data

from . import _streams
from ._streams import Streams

# The pickled states of some stateful objects by their role, or why they could not be had.
Snapshot: TypeAlias = bytes | str | None


def _read(snapshot: Snapshot) -> Any:
    if isinstance(snapshot, str):
        raise RuntimeError(f"the state of the sampler or the dataset cannot be saved: {snapshot}")
    return snapshot and pickle.loads(snapshot)


class Parts:
    """The stateful objects behind one stream of indices or samples."""

    def __init__(self, saved: Snapshot, watching: bool) -> None:
        self._saved: dict[str, Any] = _read(saved) or {}
        self._watching = watching
        self._parts: dict[str, Any] = {}

    def add(self, role: str, part: Any, load: bool = True) -> None:
        """Watch `part` if it is stateful, and load its saved state."""
        stateful = hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")
        if stateful and self._watching and not any(part is each for each in self._parts.values()):
            self._parts[role] = part
            if load and role in self._saved:
                part.load_state_dict(self._saved.pop(role))

    def freeze(self) -> None:
        """Take no more snapshots."""
        self._parts.clear()

    def snapshot(self) -> Snapshot:
        if not self._parts:
            return None
        try:
            return pickle.dumps({role: part.state_dict() for role, part in self._parts.items()})
        except Exception as error:
            # Keep it for the loader's state_dict() to raise, since most programs never call that.
            return f"{type(error).__name__}: {error}"


def generators_of(loader: Any) -> list[torch.Generator]:
    """Find the generators that decide a loader's order."""
    # A sampler may wrap another, as those do with which frameworks divide an epoch among ranks.
    owners = [loader]
    for owner in owners:
        for name in "sampler", "batch_sampler":
            inner = getattr(owner, "__dict__", {}).get(name)
            if inner is not None and not any(inner is each for each in owners):
                owners.append(inner)
    found = (getattr(owner, "generator", None) for owner in owners)
    return [each for each in found if isinstance(each, torch.Generator)]


@dataclass
class Position:
    """What an epoch has yielded. Batches are numbered in the order of the sampler."""

    num_workers: int
    epoch: int = 0  # of these workers
    base_seed: int = 0
    pipe_seed: int | None = None  # that the workers were started with
    finished: bool = False
    done: int = 0  # all batches below this number have been yielded
    early: list[int] = field(default_factory=list)  # and so have these, out of order
    next_worker: int = 0
    # The streams before the sampler was started, and before it gave its first index.
    at_start: Streams | None = None
    at_first: Streams | None = None
    sampler: Snapshot = None
    sampler_at: int = 0  # how many batches the sampler had given at its snapshot
    workers: list[dict[str, Any]] = field(default_factory=list)  # as each has reported
    now: Streams | None = None  # only in a position that was loaded

    def __post_init__(self) -> None:
        self.workers = self.workers or [{} for _ in range(self.num_workers or 1)]
        self.sampler_after: dict[int, Snapshot] = {}
        # Without workers nothing runs ahead, so the dataset's snapshot is taken when asked for.
        self.samples: Samples | None = None

    @property
    def running(self) -> bool:
        return self.epoch > 0 and not self.finished

    def advance(self, number: int) -> None:
        self.early.append(number)
        while self.done in self.early:
            self.early.remove(self.done)
            self.done += 1
            if self.done in self.sampler_after:
                self.sampler, self.sampler_at = self.sampler_after.pop(self.done), self.done

    def take_last_report(self) -> None:
        """Take the last report of `samples`, and let go of it."""
        if self.samples is not None:
            self.workers[0].update(self.samples.report())
            self.samples = None

    def to_dict(self, generators: list[torch.Generator]) -> dict[str, Any]:
        if self.samples is not None:
            self.workers[0].update(self.samples.report())
        # Saved streams are never changed, and a deep copy of them is slow.
        state = {name: copy.copy(getattr(self, name)) for name in self.__dataclass_fields__}
        state["workers"] = [each.copy() for each in self.workers]
        state["now"] = state["now"] or _streams.save(generators)
        return _with_snapshots(state, _read)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Position":
        if not state.keys() >= cls.__dataclass_fields__.keys():
            raise ValueError("the state is not from the state_dict() of a libstage DataLoader")
        state = copy.deepcopy({name: state[name] for name in cls.__dataclass_fields__})
        return cls(**_with_snapshots(state, lambda states: states and pickle.dumps(states)))


def _with_snapshots(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    state["sampler"] = convert(state["sampler"])
    for worker in state["workers"]:
        if "dataset" in worker:
            worker["dataset"] = convert(worker["dataset"])
    return state


class Indices(Iterator[Any]):
    """One pass over a sampler, from a position. `number` is that of the last index given."""

    def __init__(
        self, loader: Any, position: Position, started: Iterator[Any] | None, watching: bool
    ) -> None:
        """`started` is the sampler's iterator, unless the position has to be restored first."""
        sampler = loader._index_sampler
        self._position = position
        self._generators = generators_of(loader)
        self._parts = Parts(position.sampler, watching)
        self.number = position.sampler_at - 1
        if started is None and position.at_start is not None:
            _streams.restore(position.at_start, self._generators)
        if type(sampler) is data.BatchSampler:
            self._parts.add("sampler", sampler.sampler)
            self._indices = data.BatchSampler.__iter__(_Watched(sampler, self._parts))
        else:
            self._parts.add("sampler", sampler)
            self._indices = iter(sampler) if started is None else started
            self._parts.add("iterator", self._indices)
        if position.at_first is not None:
            # A sampler that has loaded its own state may have set its generator.
            _streams.restore(position.at_first, () if position.sampler else self._generators)
        position.sampler = position.sampler or self._parts.snapshot()
        while self.number + 1 < position.done and self._skip():
            pass

    def _take(self) -> Any:
        index = next(self._indices)
        self.number += 1
        if self.number >= self._position.done and (snapshot := self._parts.snapshot()):
            self._position.sampler_after[self.number + 1] = snapshot
        return index

    def _skip(self) -> bool:
        try:
            self._take()
        except StopIteration:
            return False
        return True

    def __next__(self) -> Any:
        position = self._position
        if position.at_first is None:
            position.at_first = _streams.save(self._generators)
        index = self._take()
        while self.number < position.done or self.number in position.early:
            index = self._take()
        return index


class _Watched:
    """Stands for a BatchSampler, whose iterator would hide that of the sampler inside."""

    def __init__(self, batches: Any, parts: Parts) -> None:
        self._batches = batches
        self._parts = parts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    @property
    def sampler(self) -> Iterator[Any]:
        indices = iter(self._batches.sampler)
        self._parts.add("iterator", indices)
        yield from indices
        # A sampler that has ended may have rewound itself, so a short last batch gets no snapshot.
        self._parts.freeze()


class Samples:
    """One pass over a dataset by one worker, from what that worker last reported."""

    def __init__(self, dataset: Any, saved: dict[str, Any], watching: bool) -> None:
        self._saved = saved
        self._parts = Parts(saved.get("dataset"), watching)
        self._parts.add("dataset", dataset)
        self._ended: bool = saved.get("ended", False)
        self._batches: int = saved.get("batches", 0)
        self._iterable = False

    def start(self, fetcher: Any, index: Any) -> None:
        """Take PyTorch's new fetcher to the saved place. `index` is like those of the batches."""
        self._fetcher = fetcher
        self._iterable = hasattr(fetcher, "dataset_iter")
        if not self._iterable:
            return
        # A new epoch has no count of batches, and no use for the last one's iterator.
        self._parts.add("iterator", fetcher.dataset_iter, load="batches" in self._saved)
        for _ in range(0 if self._saved.get("dataset") or self._ended else self._batches):
            # The trainer has seen these batches, and any error among them.
            with contextlib.suppress(Exception):
                fetcher.fetch(index)

    def fetch(self, index: Any) -> Any:
        """Make a batch. An iterable dataset that has ended raises StopIteration."""
        if not self._iterable:
            return self._fetcher.fetch(index)
        if self._ended:
            raise StopIteration
        self._batches += 1
        try:
            return self._fetcher.fetch(index)
        except StopIteration:
            self._ended = True
            raise
        finally:
            self._ended |= self._fetcher.ended

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {}
        if self._iterable:
            report.update(batches=self._batches, ended=self._ended)
        if snapshot := self._parts.snapshot():
            report.update(dataset=snapshot)
        return report
