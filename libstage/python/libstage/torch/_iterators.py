"""Iteration: which worker makes which batch, and when the sampler is asked.

The iterators derive from PyTorch's, since frameworks test for those classes and read their
attributes. That also gives them PyTorch's seeds, warnings and profiler events.
"""

# mypy: allow-subclassing-any

import functools
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from . import _streams
from ._channel import Pipe, TrainerEnd
from ._gpu import Card
from ._host import clean_up_after
from ._packing import CPU, Packer, unpack
from ._position import Indices, Position, Samples, generators_of
from ._private import (
    SKIPS_BUSY_WORKERS,
    BaseIterator,
    ExceptionWrapper,
    StockInlineIterator,
    StockWorkerIterator,
    pin_memory,
    profiler_enabled,
    shard_and_init,
)
from ._replies import PinningReceiver, Receiver, Reply
from ._state import State, state_of
from ._stats import Stats
from ._worker import Job
from ._worker_pool import WorkerPool

# The dynamic schedule's window stretches to this many bytes, or a quarter of the pool if that is
# less, and to this many times its usual length.
STRETCH_BYTES = 1 << 30
STRETCH_FACTOR = 32


def reraise(wrapper: ExceptionWrapper) -> None:
    try:
        wrapper.reraise()
    except Exception as error:
        # Break the cycle between the exception and its frame, which would keep the workers alive.
        traceback.clear_frames(error.__traceback__)
        raise


class Uploader:
    """Sends batches from this process to a card, as a worker would."""

    def __init__(self, card: Card) -> None:
        self._card = card
        channel = TrainerEnd(card.device, queues=0)
        self._pipe = channel.replies
        self._packer = Packer(channel.session, card.device)
        clean_up_after(self, channel.remove)

    def upload(self, batch: Any) -> Any:
        self._pipe.put(None, self._packer.pack(batch))
        _, parcel = self._pipe.get(timeout=None)
        self._card.hand_over(parcel.buffers)
        return unpack(*parcel)


def deliver(iterator: Any, batch: Any, asked_at: float) -> Any:
    """Pin or upload a batch for an iterator that could not do so ahead of time."""
    if iterator._pin_memory:
        batch = pin_memory(batch, iterator._pin_memory_device)
    if iterator._uploader is not None:
        batch = iterator._uploader.upload(batch)
    iterator._stats.count_batch(asked_at)
    return batch


def _take_loaded(loader: Any, state: State) -> Position | None:
    """Take the position that load_state_dict() has left, and return to its random streams."""
    loaded, state.loaded = state.loaded, None
    if loaded is None:
        return None
    assert loaded.now is not None
    # A state that holds only the generators leaves the process's streams as they are.
    loaded.now = _streams.save() | loaded.now
    if loaded.finished and loaded.sampler:
        # Take a stateful sampler through the end of its pass, where it may prepare the next.
        next(Indices(loader, loaded, None, watching=True), None)
    _streams.restore(loaded.now, generators_of(loader))
    if loaded.num_workers != loader.num_workers or not loaded.running:
        kept = loaded.num_workers == loader.num_workers and (
            loader.persistent_workers or loader.num_workers == 0
        )
        # Only a dataset's own state outlasts an epoch, and only where the dataset's copy does.
        saved = loaded.workers if kept else [{}] * (loader.num_workers or 1)
        loaded.workers = [{key: each[key] for key in each if key == "dataset"} for each in saved]
        loaded.num_workers = loader.num_workers
    return loaded


def _resume(position: Position) -> None:
    """End a replay. The generators stay where it has left them, which depends on the window."""
    if position.now is not None:
        _streams.restore(position.now)
        position.now = None


class InlineIterator(StockInlineIterator):
    """Makes the batches in the trainer."""

    def __init__(self, loader: Any) -> None:
        state = state_of(loader)
        generators = generators_of(loader)
        loaded = _take_loaded(loader, state)
        resumed = loaded if loaded and loaded.running else None
        position = resumed or Position(0, epoch=1, at_start=_streams.save(generators))
        if resumed and resumed.at_start:
            _streams.restore(resumed.at_start, generators)
        self._dynamic = state.options.dynamic
        watching = state.resumable and not self._dynamic
        self._samples = Samples(loader.dataset, loaded.workers[0] if loaded else {}, watching)
        super().__init__(loader)
        self._profile_name = f"enumerate(DataLoader)#{StockInlineIterator.__name__}.__next__"
        if resumed:
            self._base_seed = resumed.base_seed
        elif self._dynamic:
            # Start the sampler again after the seed is drawn, as happens with workers.
            position.at_start = _streams.save(generators)
        started = None if resumed or self._dynamic else self._sampler_iter
        self._sampler_iter: Indices = Indices(loader, position, started, state.resumable)
        batch = [None] * loader.batch_size if resumed and loader.batch_size else None
        self._samples.start(self._dataset_fetcher, batch)
        _resume(position)
        position.base_seed, position.samples = self._base_seed, self._samples
        self._num_yielded = position.done
        self._position = state.position = position
        self._stats = state.stats = Stats(0)
        card = state.card()
        self._uploader = Uploader(card) if card else None

    def __del__(self) -> None:
        # The loader keeps the position, which must not keep the dataset's iterator and its files.
        if position := vars(self).get("_position"):
            position.take_last_report()

    def _next_data(self) -> Any:
        asked_at = time.monotonic()
        try:
            batch = self._fetch(self._next_index())
        except StopIteration:
            self._position.finished = True
            raise
        return deliver(self, batch, asked_at)

    def _fetch(self, index: Any) -> Any:
        position, number = self._position, self._sampler_iter.number
        position.advance(number)
        if not self._dynamic:
            return self._samples.fetch(index)
        with _streams.preserved():
            _streams.seed_batch(position.base_seed, position.epoch, number)
            return self._samples.fetch(index)


class WorkerIterator(StockWorkerIterator):
    """Deals the sampler's indices to workers, a bounded number ahead of the trainer."""

    _worker_pool: WorkerPool | None = None

    def __init__(
        self, loader: Any, opens: bool = True, waiting: Callable[[], None] = lambda: None
    ) -> None:
        """Unless it `opens` them, the batches are parcels that any process can unpack.

        During a long wait it calls `waiting` now and then, which may raise.
        """
        self._state = state = state_of(loader)
        loaded = _take_loaded(loader, state)
        BaseIterator.__init__(self, loader)
        self._profile_name = f"enumerate(DataLoader)#{StockWorkerIterator.__name__}.__next__"
        self._prefetch_factor: int = loader.prefetch_factor
        self._in_order: bool = loader.in_order
        self._worker_init_fn = loader.worker_init_fn
        if isinstance(self._dataset, data.IterDataPipe | data.MapDataPipe):
            sharding = self._worker_init_fn, self._world_size, self._rank
            self._worker_init_fn = functools.partial(shard_and_init, *sharding)
        self._opens = opens
        self._waiting = waiting
        self._dynamic = state.options.dynamic
        self._card = state.card()
        self._epoch = 0
        self._pipe_seed: int | None = self._shared_seed
        if loaded and (loaded.running or (loaded.epoch and self._persistent_workers)):
            # These workers stand in for those of the saved epoch, so the seeds are not drawn anew.
            assert loaded.now is not None
            _streams.restore(loaded.now, generators_of(loader))
            self._base_seed, self._pipe_seed = loaded.base_seed, loaded.pipe_seed
            self._epoch = loaded.epoch - loaded.running
        state.iterators.add(self)
        self._begin_epoch(loader, loaded)

    @property
    def _workers(self) -> list[Any]:
        return self._worker_pool.processes if self._worker_pool else []

    @property
    def _shutdown(self) -> bool:
        return self._worker_pool is None or self._worker_pool.ended

    @property
    def _tasks_outstanding(self) -> int:
        pool = self._worker_pool
        return len(pool.pending) - len(pool.arrived) if pool else 0

    def _shutdown_workers(self) -> None:
        if self._worker_pool is not None:
            self._end_workers()

    def _start_workers(self, loader: Any, saved: list[dict[str, Any]]) -> WorkerPool:
        options = self._state.options
        restart = options.restart_workers or options.workers is not None
        # A handle can be opened once, and only while its sender lives.
        handles = self._opens and not restart
        job = Job(
            dataset=self._dataset,
            kind=self._dataset_kind,
            batched=self._auto_collation,
            collate_fn=self._collate_fn,
            drop_last=self._drop_last,
            base_seed=self._base_seed,
            pipe_seed=self._pipe_seed,
            init_fn=self._worker_init_fn,
            num_workers=self._num_workers,
            dynamic=self._dynamic,
            restart=restart,
            handles=handles,
            watching=self._state.resumable and not self._dynamic,
            # With a longer window, one more batch adds at most a quarter to the memory.
            gives_way=self._prefetch_factor * self._num_workers <= 2,
            first_epoch=self._epoch,
            saved=[each.copy() for each in saved],
        )
        device = self._card.device if self._card else CPU
        context, session = loader.multiprocessing_context or torch.multiprocessing, None
        if options.workers is not None:
            context, session = options.workers._launcher()
        channel = TrainerEnd(device, 1 if self._dynamic else self._num_workers, handles, session)
        pool = WorkerPool(job, channel, context, self._make_receiver)
        self._end_workers = clean_up_after(self, pool.shut_down)
        return pool

    def _make_receiver(self, pipe: Pipe) -> Receiver:
        if not self._pin_memory:
            return Receiver(pipe, self._opens)
        receiver = PinningReceiver(pipe, self._pin_memory_device)
        self._pin_memory_thread = receiver.thread
        return receiver

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._begin_epoch(loader, None)

    def _begin_epoch(self, loader: Any, loaded: Position | None) -> None:
        self._epoch += 1
        generators = generators_of(loader)
        resumed = loaded if loaded and loaded.running else None
        position = resumed or Position(
            self._num_workers,
            self._epoch,
            self._base_seed,
            self._pipe_seed,
            at_start=_streams.save(generators),
            workers=loaded.workers if loaded else [],
        )
        self._stats = Stats(self._num_workers)
        if self._worker_pool is None or self._worker_pool.ended:
            self._worker_pool = self._start_workers(loader, position.workers)
        pool = self._worker_pool
        if resumed and resumed.at_start:
            _streams.restore(resumed.at_start, generators)
        BaseIterator._reset(self, loader)
        # Abandoned tasks are still done, as in PyTorch: they advance the workers' random streams.
        while pool.pending:
            if pool.take(in_order=False) is None:
                pool.receive(self._timeout, self._waiting)
        pool.restarts = 0
        started = None if resumed else self._sampler_iter
        self._sampler_iter: Indices = Indices(loader, position, started, self._state.resumable)
        self._position = self._state.position = position
        self._state.stats = self._stats
        self._num_yielded = sum(each.get("batches", 0) for each in position.workers) or (
            position.done + len(position.early)
        )
        self._active = set(range(self._num_workers))
        self._turns: Iterator[int] = itertools.islice(
            itertools.cycle(range(self._num_workers)), position.next_worker, None
        )
        self._window = self._prefetch_factor * self._num_workers
        self._largest = 1
        self._stretch_bytes = min(STRETCH_BYTES, pool.channel.session.pools()[0]["limit"] // 4)
        for _ in range(self._window):
            self._assign_next(pool)
        _resume(position)

    def _has_room(self, pool: WorkerPool, worker: int) -> bool:
        if worker not in self._active:
            return False
        if self._in_order or not SKIPS_BUSY_WORKERS:
            return True
        # Out of order, a slow worker must not come to hold the whole window.
        share: int = self._window // len(self._active)
        return pool.load_of(worker) < share

    def _assign_next(self, pool: WorkerPool) -> None:
        turns = itertools.islice(self._turns, self._num_workers)
        queue = 0 if self._dynamic else next((w for w in turns if self._has_room(pool, w)), None)
        if queue is None:
            return
        try:
            index = self._next_index()
        except StopIteration:
            return
        pool.assign(queue, self._epoch, self._sampler_iter.number, self._shared_seed, index)

    def _stretch(self, pool: WorkerPool, arrived: Reply) -> None:
        """Keep the workers busy while the trainer waits for a slow batch."""
        self._largest = max(self._largest, arrived.nbytes)
        usual = self._prefetch_factor * self._num_workers
        longest = min(usual * STRETCH_FACTOR, self._stretch_bytes // self._largest)
        self._window = max(usual, min(self._window, longest))
        idle = self._tasks_outstanding < self._num_workers
        if idle and self._window < longest and next(iter(pool.pending)) not in pool.arrived:
            self._window += 1
            self._assign_next(pool)

    def _next_reply(self, pool: WorkerPool) -> Reply:
        while (taken := pool.take(self._in_order)) is None:
            arrived = pool.receive(self._timeout, self._waiting)
            self._stats.busy[arrived.header.worker] += arrived.header.seconds
            self._stats.restarts = pool.restarts
            if self._dynamic and self._in_order:
                self._stretch(pool, arrived)
        number, reply = taken
        position, worker = self._position, reply.header.worker
        position.advance(number)
        position.workers[worker].update(reply.header.state)
        position.next_worker = (worker + 1) % self._num_workers
        if reply.header.exhausted:
            self._active.discard(worker)
        return reply

    def __next__(self) -> Any:
        # PyTorch's adds only a profiler's event, which is slow, and a warning about the length.
        if profiler_enabled() or self._IterableDataset_len_called is not None:
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        asked_at = time.monotonic()
        pool = self._worker_pool
        assert pool is not None
        pool.raise_any_death()
        while pool.pending:
            try:
                reply = self._next_reply(pool)
            except Exception:
                # Another thread or a signal handler may have closed the loader during the wait.
                if pool.closed:
                    break
                raise
            if self._card is not None:
                self._card.hand_over(reply.buffers)
            if len(pool.pending) < self._window:
                self._assign_next(pool)
            if reply.header.exhausted:
                continue
            self._stats.count_batch(asked_at)
            if isinstance(reply.batch, ExceptionWrapper):
                reraise(reply.batch)
            return reply.batch
        # An epoch whose workers were ended early can still be resumed.
        self._position.finished |= not pool.ended
        if not self._persistent_workers:
            self._shutdown_workers()
        raise StopIteration
