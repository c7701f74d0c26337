"""Iteration: which worker makes which batch, and when the sampler is asked.

PyTorch's base classes draw the base seed and restart the sampler, so that the trainer's random
streams advance as they do there.
"""

# mypy: allow-subclassing-any

import itertools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _SingleProcessDataLoaderIter

from ._channel import Exhausted, TrainerEnd, WorkerEnd
from ._crew import Crew
from ._worker import Job

if TYPE_CHECKING:
    from ._loader import DataLoader


def clean_up_after(iterator: object, action: Callable[[], None]) -> None:
    """Act when the iterator goes, but not in a forked process that merely inherited it."""
    owner = os.getpid()
    weakref.finalize(iterator, lambda: action() if os.getpid() == owner else None)


class InlineIterator(_SingleProcessDataLoaderIter):
    """Makes batches in the trainer, and sends them to a GPU as a worker would."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        super().__init__(loader)
        self._channel = TrainerEnd(loader._host, loader.device, workers=0, capacity=1)
        clean_up_after(self, self._channel.close)
        self._sender = WorkerEnd(self._channel.session, self._channel.address, watched=False)

    def _next_data(self) -> Any:
        self._sender.reply(0, super()._next_data())
        _, reply = self._channel.take(0, timeout=0)
        return self._channel.open(reply)


class WorkerIterator(_BaseDataLoaderIter):
    """Deals the sampler's indices to workers in turn, a bounded number ahead of the trainer."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        super().__init__(loader)
        self._in_order = loader.in_order
        self._window: int = cast(int, loader.prefetch_factor) * self._num_workers
        self._epoch = 0
        self._crew = self._hire(loader)
        self._reset(loader, first_iter=True)

    def _hire(self, loader: "DataLoader[Any]") -> Crew:
        job = Job(
            dataset=self._dataset,
            kind=self._dataset_kind,
            auto_collation=self._auto_collation,
            collate_fn=self._collate_fn,
            drop_last=self._drop_last,
            base_seed=int(self._base_seed),
            init_fn=loader.worker_init_fn,
            num_workers=self._num_workers,
        )
        channel = TrainerEnd(loader._host, loader.device, self._num_workers, self._window)
        context = loader.multiprocessing_context or torch.multiprocessing
        crew = Crew(job, channel, context, loader.restart_workers)
        clean_up_after(self, crew.dismiss)
        return crew

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        if self._crew.failure is not None:
            self._crew = self._hire(loader)
        # Abandoned tasks are still done, as in PyTorch: they advance the workers' random streams.
        while self._crew.pending:
            self._crew.collect(self._in_order, self._timeout)
        self._crew.channel.sweep()
        self._epoch += 1
        self._active = set(range(self._num_workers))
        self._turns = itertools.cycle(range(self._num_workers))
        for _ in range(self._window):
            self._deal()

    def _has_room(self, worker: int) -> bool:
        if worker not in self._active:
            return False
        if self._in_order:
            return True
        # Out of order, a slow worker must not come to hold the whole window.
        return len(self._crew.tasks_of(worker)) < self._window // len(self._active)

    def _deal(self) -> None:
        candidates = itertools.islice(self._turns, self._num_workers)
        worker = next(filter(self._has_room, candidates), None)
        if worker is None:
            return
        try:
            index = self._next_index()
        except StopIteration:
            return
        self._crew.assign(worker, self._epoch, index)

    def _next_data(self) -> Any:
        crew = self._crew
        if crew.failure is not None:
            raise RuntimeError(crew.failure)
        while crew.pending:
            worker, reply = crew.collect(self._in_order, self._timeout)
            try:
                batch = crew.channel.open(reply)
                if isinstance(batch, Exhausted):
                    self._active.discard(worker)
                    continue
            finally:
                self._deal()
            if isinstance(batch, ExceptionWrapper):
                batch.reraise()
            return pin_memory(batch) if self._pin_memory else batch
        if not self._persistent_workers:
            crew.dismiss()
        raise StopIteration
