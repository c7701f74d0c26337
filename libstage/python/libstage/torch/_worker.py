"""What runs in a worker process."""

import contextlib
import multiprocessing
import os
import pickle
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import _DatasetKind
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as torch_worker

import libstage

from ._channel import Address, Exhausted, Task, WorkerEnd, receive_tasks

# How a worker hears that the trainer has removed the channel, or has ended.
DISMISSALS = (libstage.NotFound, libstage.Removed, libstage.Disconnected)


@dataclass(frozen=True)
class Job:
    """What all the workers of a loader are told."""

    dataset: Any
    kind: int
    auto_collation: bool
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
        self._fetcher: Any = None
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
        np.random.seed(torch_worker._generate_state(job.base_seed, self._worker))
        torch_worker._worker_info = torch_worker.WorkerInfo(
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
            return self._fetch(task)
        except Exception:
            return self.wrap_exception()

    def _fetch(self, task: Task) -> Any:
        job = self._job
        if task.epoch != self._epoch:
            self._fetcher = _DatasetKind.create_fetcher(
                job.kind, job.dataset, job.auto_collation, job.collate_fn, job.drop_last
            )
            self._epoch = task.epoch
        if self._fetcher is not None:
            try:
                return self._fetcher.fetch(task.index)
            except StopIteration:
                if job.kind != _DatasetKind.Iterable:
                    raise
                self._fetcher = None
        return Exhausted()


def exit_with_trainer() -> None:
    """End the process when the trainer does, even if the dataset's code is stuck."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    trainer.join()
    os._exit(1)


def serve(job: Job, address: Address, worker: int) -> None:
    with libstage.open(address.endpoint) as session:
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
    signal_handling._set_worker_signal_handlers()
    torch.set_num_threads(1)
    # Ctrl-C reaches the whole process group, and the trainer reports it.
    with contextlib.suppress(KeyboardInterrupt, *DISMISSALS):
        serve(job, address, worker)
