"""What runs in a worker process."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import libstage

from ._channel import Address, Exhausted, Task, WorkerEnd, connect, receive_tasks
from ._private import ExceptionWrapper, set_worker_info

# What a worker gets once the trainer has removed the channel, or has ended.
SHUTDOWN_ERRORS = (libstage.NotFound, libstage.Removed, libstage.Disconnected)


@dataclass(frozen=True)
class Job:
    """What all the workers of a loader are told."""

    dataset: Any
    iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    base_seed: int
    init_fn: Callable[[int], None] | None
    num_workers: int


class BatchMaker:
    """Turns each task into a reply: a batch, Exhausted, or a wrapped exception."""

    def __init__(self, job: Job, worker: int) -> None:
        self._job = job
        self._worker = worker
        self._epoch: int | None = None
        self._samples: Iterator[Any] | None = None
        self._init_failure: ExceptionWrapper | None = None
        self._seed()
        try:
            if job.init_fn is not None:
                job.init_fn(worker)
        except Exception:
            self._init_failure = self.wrap_exception()

    def _seed(self) -> None:
        job, seed = self._job, self._job.base_seed + self._worker
        random.seed(seed)
        torch.manual_seed(seed)
        high, low = divmod(job.base_seed, 1 << 32)
        np.random.seed(np.random.SeedSequence([self._worker, low, high, 0]).generate_state(4))
        set_worker_info(
            id=self._worker, num_workers=job.num_workers, seed=seed, dataset=job.dataset
        )

    def wrap_exception(self) -> ExceptionWrapper:
        wrapper = ExceptionWrapper(where=f"in DataLoader worker process {self._worker}")
        try:
            pickle.dumps(wrapper.exc_type)
        except (pickle.PicklingError, AttributeError):
            # A local class cannot travel. The traceback's text still names it.
            wrapper.exc_type = RuntimeError
        return wrapper

    def make(self, task: Task) -> Any:
        if self._init_failure is not None:
            return self._init_failure
        try:
            return self._next_in_stream(task) if self._job.iterable else self._look_up(task.indices)
        except Exception:
            return self.wrap_exception()

    def _look_up(self, indices: Any) -> Any:
        job, dataset = self._job, self._job.dataset
        if not job.batched:
            return job.collate_fn(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return job.collate_fn(dataset.__getitems__(indices))
        return job.collate_fn([dataset[index] for index in indices])

    def _next_in_stream(self, task: Task) -> Any:
        job = self._job
        if task.epoch != self._epoch:
            self._samples, self._epoch = iter(job.dataset), task.epoch
        if self._samples is None:
            return Exhausted()
        wanted = len(task.indices) if job.batched else 1
        samples = list(itertools.islice(self._samples, wanted))
        if len(samples) < wanted:
            self._samples = None
            if job.drop_last or not samples:
                return Exhausted()
        try:
            return job.collate_fn(samples if job.batched else samples[0])
        except StopIteration:
            self._samples = None
            return Exhausted()


def exit_with_trainer() -> None:
    """End the process when the trainer does, even if the dataset's code is stuck."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    trainer.join()
    os._exit(1)


def serve(job: Job, address: Address, worker: int) -> None:
    with connect(address.endpoint) as session:
        channel = WorkerEnd(session, address, watched=True)
        channel.packer.take_over_collation()
        maker = BatchMaker(job, worker)
        for task in receive_tasks(session, address, worker):
            try:
                channel.reply(task.ticket, maker.make(task))
            except Exception:
                # The batch could not be pickled, or the pool had no room for it.
                channel.reply(task.ticket, maker.wrap_exception())


def main(job: Job, address: Address, worker: int) -> None:
    threading.Thread(target=exit_with_trainer, name="trainer watch", daemon=True).start()
    # Drop the handler inherited from the trainer, which might save a checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    # Ctrl-C reaches the whole process group, and the trainer reports it.
    with contextlib.suppress(KeyboardInterrupt, *SHUTDOWN_ERRORS):
        serve(job, address, worker)
