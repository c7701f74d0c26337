"""Iteration: which worker makes which batch, and when the sampler is asked."""

import itertools
import os
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import torch
from torch.utils import data

from ._channel import Exhausted, TrainerEnd, WorkerEnd
from ._private import ExceptionWrapper, pin_memory, profiler_enabled
from ._worker import Job
from ._worker_pool import WorkerPool

if TYPE_CHECKING:
    from ._loader import DataLoader


def clean_up_after(iterator: object, action: Callable[[], None]) -> None:
    """Run `action` when the iterator is collected, but not in a forked child."""
    owner = os.getpid()
    weakref.finalize(iterator, lambda: action() if os.getpid() == owner else None)


class InlineIterator(Iterator[Any]):
    """Takes the batches that PyTorch makes in the trainer, and sends them as a worker would."""

    def __init__(self, loader: "DataLoader[Any]", batches: Any) -> None:
        self._batches = batches
        self._channel = TrainerEnd(loader._host, loader.device, workers=0, capacity=1)
        clean_up_after(self, self._channel.close)
        self._sender = WorkerEnd(self._channel.session, self._channel.address, watched=False)

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        self._sender.reply(0, next(self._batches))
        _, reply = self._channel.take(0, timeout=0)
        return self._channel.open(reply)


def _can_pin(loader: "DataLoader[Any]") -> bool:
    """Say whether batches can be pinned, with the same warnings as PyTorch."""
    if loader.pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated: the current accelerator is used", stacklevel=4
        )
    if torch.accelerator.is_available():
        return True
    warnings.warn("pin_memory has no effect, since no accelerator is found", stacklevel=4)
    return False


def _reraise(wrapper: ExceptionWrapper) -> None:
    try:
        wrapper.reraise()
    except Exception as error:
        # Break the cycle between the exception and its frame, which would keep the workers alive.
        traceback.clear_frames(error.__traceback__)
        raise


class WorkerIterator(Iterator[Any]):
    """Deals the sampler's indices to workers in turn, a bounded number ahead of the trainer."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        batched = loader.batch_sampler is not None
        self._sampler = loader.batch_sampler if batched else loader.sampler
        self._workers: int = loader.num_workers
        self._window: int = cast(int, loader.prefetch_factor) * self._workers
        self._in_order = loader.in_order
        self._timeout = loader.timeout
        self._persistent = loader.persistent_workers
        self._pin = loader.pin_memory and _can_pin(loader)
        self._epoch = 0
        # PyTorch starts the sampler once more before it draws the seed, and a sampler may draw too.
        iter(self._sampler)
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        self._job = Job(
            dataset=loader.dataset,
            iterable=isinstance(loader.dataset, data.IterableDataset),
            batched=batched,
            collate_fn=loader.collate_fn,
            drop_last=loader.drop_last,
            base_seed=int(seed),
            init_fn=loader.worker_init_fn,
            num_workers=self._workers,
        )
        self._worker_pool = self._start_workers(loader)

    def _start_workers(self, loader: "DataLoader[Any]") -> WorkerPool:
        channel = TrainerEnd(loader._host, loader.device, self._workers, self._window)
        context = loader.multiprocessing_context or torch.multiprocessing
        workers = WorkerPool(self._job, channel, context, loader.restart_workers)
        clean_up_after(self, workers.shut_down)
        return workers

    def begin_epoch(self, loader: "DataLoader[Any]") -> Self:
        self._indices = iter(self._sampler)
        if self._worker_pool.failure is not None:
            self._worker_pool = self._start_workers(loader)
        # Abandoned tasks are still done, as in PyTorch: they advance the workers' random streams.
        while self._worker_pool.pending:
            self._worker_pool.collect(self._in_order, self._timeout)
        self._worker_pool.channel.sweep()
        self._epoch += 1
        self._active = set(range(self._workers))
        self._turns = itertools.cycle(range(self._workers))
        for _ in range(self._window):
            self._assign_next()
        return self

    def _has_room(self, worker: int) -> bool:
        if worker not in self._active:
            return False
        if self._in_order:
            return True
        # Out of order, a slow worker must not come to hold the whole window.
        return len(self._worker_pool.tasks_of(worker)) < self._window // len(self._active)

    def _assign_next(self) -> None:
        for worker in itertools.islice(self._turns, self._workers):
            if self._has_room(worker):
                for index in itertools.islice(self._indices, 1):
                    self._worker_pool.assign(worker, self._epoch, index)
                return

    def __len__(self) -> int:
        return len(self._sampler)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DataLoader's iterator cannot be pickled")

    def __next__(self) -> Any:
        if not profiler_enabled():
            return self._next_batch()
        with torch.profiler.record_function("enumerate(DataLoader)#WorkerIterator.__next__"):
            return self._next_batch()

    def _next_batch(self) -> Any:
        workers = self._worker_pool
        if workers.failure is not None:
            raise RuntimeError(workers.failure)
        while workers.pending:
            worker, reply = workers.collect(self._in_order, self._timeout)
            try:
                batch = workers.channel.open(reply)
                if isinstance(batch, Exhausted):
                    self._active.discard(worker)
                    continue
            finally:
                self._assign_next()
            if isinstance(batch, ExceptionWrapper):
                _reraise(batch)
            return pin_memory(batch) if self._pin else batch
        if not self._persistent:
            workers.shut_down()
        raise StopIteration
