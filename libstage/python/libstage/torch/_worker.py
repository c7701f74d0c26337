"""What runs in a worker process."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

import libstage

from . import _streams
from ._channel import Address, Header, Pipe, Task, receive_tasks
from ._host import connect
from ._packing import Packer, Parcel
from ._position import Samples
from ._private import (
    DatasetKind,
    ExceptionWrapper,
    apply_random_seed,
    set_thread_name,
    set_worker_info,
    set_worker_signal_handlers,
)

# What a worker gets once the trainer has removed the channel, or has ended.
SHUTDOWN_ERRORS = (libstage.NotFound, libstage.Removed, libstage.Disconnected, libstage.LeaseEnded)
# A worker gives way for this share of the time that it was idle, within these bounds.
GIVE_WAY_SHARE, GIVE_WAY_LEAST, GIVE_WAY_MOST = 1 / 8, 0.00025, 0.005
_EXHAUSTED = object()
# For mallopt(): M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at the most that glibc allows.
_MALLOC_SETTINGS = {-1: 1 << 30, -3: 32 << 20}

# By process id, since the child of a worker is no worker.
_packers: dict[int, Packer] = {}


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Make an uninitialised tensor for a `collate_fn` to fill and return.

    In a worker it lies in the pool, and reaches the trainer with no copy. Elsewhere it is ordinary.
    """
    like = torch.empty(shape, dtype=dtype, device="meta")
    return _packers.get(os.getpid(), Packer(None)).empty(like.shape, like.dtype)


@dataclass(frozen=True)
class Job:
    """What all the workers of a loader are told."""

    dataset: Any
    kind: int
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    base_seed: int
    pipe_seed: int | None
    init_fn: Callable[[int], None] | None
    num_workers: int
    dynamic: bool
    restart: bool
    handles: bool  # shared tensors may travel as PyTorch's handles
    watching: bool  # a stateful dataset's state goes with each batch
    gives_way: bool  # after an epoch's first task, see give_way()
    first_epoch: int
    saved: list[dict[str, Any]]  # where each worker is to begin that epoch


def wrap_exception(where: str) -> ExceptionWrapper:
    wrapper = ExceptionWrapper(where=where)
    try:
        pickle.dumps(wrapper.exc_type)
    except (pickle.PicklingError, AttributeError):
        # A local class cannot travel. The traceback's text still names it.
        wrapper.exc_type = RuntimeError
    return wrapper


class BatchMaker:
    """Turns each task into a batch, a wrapped exception, or the news that the dataset has ended."""

    def __init__(self, job: Job, worker: int) -> None:
        self.where = f"in DataLoader worker process {worker}"
        self._job = job
        self._saved = job.saved[worker]
        self._epoch: int | None = None
        self._samples: Samples | None = None
        self._news: dict[str, Any] = {}
        self._init_failure: ExceptionWrapper | None = None
        _streams.seed_worker(job.base_seed, worker)
        self._seed_pipe(job.pipe_seed)
        seed = job.base_seed + worker
        set_worker_info(id=worker, num_workers=job.num_workers, seed=seed, dataset=job.dataset)
        try:
            if job.init_fn is not None:
                job.init_fn(worker)
        except Exception:
            self._init_failure = wrap_exception(self.where)

    def _seed_pipe(self, seed: int | None) -> None:
        if isinstance(self._job.dataset, data.IterDataPipe):
            apply_random_seed(self._job.dataset, torch.Generator().manual_seed(seed))

    def _begin_epoch(self, task: Task) -> Samples:
        job, saved = self._job, self._saved if task.epoch == self._job.first_epoch else {}
        if task.epoch > 1:
            self._seed_pipe(task.pipe_seed)
        if "streams" in saved:
            _streams.restore(saved["streams"])
        elif job.watching and job.kind == DatasetKind.Iterable:
            # A replay has to draw what this pass draws.
            self._news["streams"] = _streams.save()
        samples = Samples(job.dataset, saved, job.watching)
        arguments = job.kind, job.dataset, job.batched, job.collate_fn, job.drop_last
        samples.start(DatasetKind.create_fetcher(*arguments), task.indices)
        return samples

    def make(self, task: Task) -> Any:
        if self._init_failure is not None:
            return self._init_failure
        try:
            if self._samples is None or task.epoch != self._epoch:
                self._samples, self._epoch = self._begin_epoch(task), task.epoch
            if self._job.dynamic:
                _streams.seed_batch(self._job.base_seed, task.epoch, task.number)
            return self._samples.fetch(task.indices)
        except Exception as error:
            if isinstance(error, StopIteration) and self._job.kind == DatasetKind.Iterable:
                return _EXHAUSTED
            return wrap_exception(self.where)

    def report(self) -> dict[str, Any]:
        news, self._news = self._news, {}
        return news | self._samples.report() if self._samples else news


def answer(task: Task, worker: int, maker: BatchMaker, packer: Packer, replies: Pipe) -> None:
    began = time.monotonic()
    batch = maker.make(task)
    exhausted, report = batch is _EXHAUSTED, maker.report()

    def reply(parcel: Parcel) -> None:
        header = Header(task.ticket, worker, time.monotonic() - began, exhausted, report)
        replies.put(tuple(header), parcel)

    try:
        parcel = packer.pack(None if exhausted else batch)
        batch = None
        reply(packer.give_up(parcel))
    except Exception:
        # The batch could not be pickled, or the pool had no room for it.
        batch = None
        reply(packer.pack(wrap_exception(maker.where)))


def give_way(idle_seconds: float) -> None:
    """Let the trainer drop its previous batch first, so that the pool need not grow by one.

    It does that just after it has sent a task. A worker that was idle is ahead, with time to spare.
    """
    if (seconds := idle_seconds * GIVE_WAY_SHARE) >= GIVE_WAY_LEAST:
        time.sleep(min(seconds, GIVE_WAY_MOST))


def serve(job: Job, address: Address, worker: int, session: libstage.Session) -> None:
    """A worker makes no CUDA call, whatever the device."""
    torch.set_num_threads(1)
    keep_heap_warm()
    with session:
        replies = Pipe(session, address.container, address.device, watched=True)
        _packers[os.getpid()] = packer = Packer(session, address.device, job.handles)
        packer.take_over_collation()
        maker = BatchMaker(job, worker)
        idle_since = time.monotonic()
        for task in receive_tasks(session, address, 0 if job.dynamic else worker, job.restart):
            if job.gives_way and task.number >= job.num_workers:
                give_way(time.monotonic() - idle_since)
            answer(task, worker, maker, packer, replies)
            idle_since = time.monotonic()


def exit_with_trainer() -> None:
    """End the process when the trainer does, even if the dataset's code is stuck."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    trainer.join()
    os._exit(1)


def keep_heap_warm() -> None:
    """Make malloc() keep the pages of one batch's samples for the next, unless it has been tuned.

    By default it gives them back after every batch, and then takes a fault for each.
    """
    tuned = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"
    if not any(name in os.environ for name in tuned):
        for setting in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(*setting)


def main(job: Job, address: Address, worker: int) -> None:
    threading.Thread(target=exit_with_trainer, name="trainer watch", daemon=True).start()
    # This also drops the trainer's handler of SIGTERM, which might save a checkpoint.
    set_worker_signal_handlers()
    set_thread_name("pt_data_worker")
    # Ctrl-C reaches the whole process group, and the trainer reports it.
    with contextlib.suppress(KeyboardInterrupt, *SHUTDOWN_ERRORS):
        serve(job, address, worker, connect(address.endpoint))
