"""One set of workers for several trainers.

A service runs the loader of the first trainer. The Nth iterator of each trainer makes a short queue
for the Nth epoch, and the service puts each batch in all of them, by reference.
"""

# mypy: allow-subclassing-any

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import libstage

from ._channel import POLL_SECONDS, Pipe
from ._host import clean_up_after
from ._iterators import Uploader, WorkerIterator, deliver, reraise
from ._packing import CPU, Packer, Parcel, unpack
from ._private import BaseIterator, ExceptionWrapper
from ._service import Members, Seat
from ._state import ATTRIBUTE, State, state_of
from ._stats import Stats
from ._worker import wrap_exception
from ._worker_pool import GRACE_SECONDS

_GONE = libstage.NotFound, libstage.Removed


def _counters(loader: Any) -> list[Any]:
    """Find what a trainer may call set_epoch() on."""
    parts = loader.sampler, loader.batch_sampler, loader.dataset
    return [each for each in parts if hasattr(type(each), "set_epoch")]


class Feeder:
    """The service. It waits for every trainer at the start of an epoch."""

    def __init__(self, loader: Any, members: Members) -> None:
        options = state_of(loader).options
        self._loader = loader
        self._members = members
        self._trainers: int = options.trainers or 1
        # Each trainer pins its own batches, or sends them to its card.
        own = dataclasses.replace(options, device=CPU, share=None, trainers=None)
        vars(loader).update({ATTRIBUTE: State(own, resumable=False)}, pin_memory=False, timeout=0)
        self._batches: WorkerIterator | None = None

    def run(self) -> None:
        try:
            for epoch in itertools.count(1):
                if not self._await_all():
                    break
                self._run_epoch(epoch)
        finally:
            state_of(self._loader).close()

    def _await_all(self) -> bool:
        members, timeout = self._members, 0.0
        while members.update(timeout):
            asked = [messages for seat, messages in members.messages.items() if self._seated(seat)]
            if members.joined >= self._trainers and asked and all(asked):
                return True
            timeout = POLL_SECONDS
        return False

    def _seated(self, seat: int) -> bool:
        return seat < self._trainers

    def _run_epoch(self, epoch: int) -> None:
        session, pipes = self._members.session, {}
        for seat, messages in self._members.messages.items():
            if self._seated(seat):
                numbers = messages.pop(0)
                # The queue is gone if the trainer has already dropped its iterator.
                with contextlib.suppress(*_GONE):
                    pipes[seat] = Pipe(session, f"{seat}-{epoch}", CPU)
        for counter, number in zip(_counters(self._loader), numbers, strict=False):
            if number is not None:
                counter.set_epoch(number)
        for header, parcel in self._parcels() if pipes else ():
            for seat, pipe in list(pipes.items()):
                try:
                    pipe.put(header, parcel, functools.partial(self._check, seat, epoch))
                except _GONE:
                    pipes.pop(seat).close()
            if not pipes:
                break
        for pipe in pipes.values():
            pipe.close()

    def _check(self, seat: int, epoch: int) -> None:
        """Remove the queue of a trainer that has died, which ends a put to it."""
        self._members.update(timeout=0)
        if seat not in self._members.messages:
            with contextlib.suppress(libstage.NotFound):
                self._members.session.remove_container(f"{seat}-{epoch}")

    def _parcels(self) -> Iterator[tuple[tuple[bool, list[float]], Parcel]]:
        """Yield an epoch's batches and then its end, each with whether it is last and the stats."""
        loader, ending = self._loader, None
        try:
            if self._batches is not None and loader.persistent_workers:
                self._batches._reset(loader)
            else:
                state_of(loader).close()
                self._batches = WorkerIterator(loader, opens=False, waiting=self._abandon_if_alone)
            for parcel in self._batches:
                yield (False, state_of(loader).stats.busy), parcel
        except Exception:
            ending = wrap_exception("in the process that runs the shared DataLoader workers")
        yield (True, state_of(loader).stats.busy), Packer(None).pack(ending)

    def _abandon_if_alone(self) -> None:
        if not self._members.update(timeout=0):
            raise RuntimeError("every trainer has left")


def _take_seat(loader: Any) -> Seat:
    options = state_of(loader).options
    terms = {"trainers": options.trainers, "batch_size": loader.batch_size}
    with contextlib.suppress(TypeError):
        terms["samples"] = len(loader.dataset)
    deadline = time.monotonic() + GRACE_SECONDS
    while True:
        seat = Seat("share", str(options.share), terms, lambda m: Feeder(loader, m).run())
        if seat.number < (options.trainers or 1):
            return seat
        # The trainers of an earlier run may be just leaving.
        seat.close()
        if time.monotonic() > deadline:
            raise ValueError(f"share {options.share!r} has had its {options.trainers} trainers")
        time.sleep(3 * POLL_SECONDS)


class SharedIterator(BaseIterator):
    """Takes an epoch's batches from the service."""

    def __init__(self, loader: Any) -> None:
        self._state = state = state_of(loader)
        if state.seat is None:
            state.seat, state.shared_epochs = _take_seat(loader), 0
        super().__init__(loader)
        self._seat = state.seat
        card = state.card()
        self._uploader = Uploader(card) if card else None
        self._leave: Any = lambda: None
        state.iterators.add(self)
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        # An earlier iterator that is still held would keep the service in its epoch.
        for iterator in list(self._state.iterators):
            iterator._shutdown_workers()
        self._state.shared_epochs += 1
        session, container = self._seat.session, f"{self._seat.number}-{self._state.shared_epochs}"
        pipe = Pipe.create(session, container, CPU, capacity=loader.prefetch_factor)

        def leave() -> None:
            with contextlib.suppress(libstage.Error):
                session.remove_container(container)
            pipe.close()

        self._pipe: Pipe | None = pipe
        self._leave = clean_up_after(self, leave)
        self._failure: ExceptionWrapper | None = None
        self._num_yielded = 0
        self._stats = self._state.stats = Stats(self._num_workers)
        numbers = (getattr(each, "epoch", None) for each in _counters(loader))
        self._seat.tell([None if each is None else int(each) for each in numbers])

    def _shutdown_workers(self) -> None:
        self._pipe = None
        self._leave()

    def _receive(self, pipe: Pipe) -> tuple[bool, Any]:
        try:
            (last, self._stats.busy), parcel = pipe.get(self._timeout or math.inf)
        except libstage.Timeout:
            raise RuntimeError(f"DataLoader timed out after {self._timeout:g} seconds") from None
        except libstage.Disconnected as error:
            raise RuntimeError("the process that runs the shared workers has ended") from error
        if self._uploader is not None:
            return last, unpack(*parcel)
        # Every trainer has the same buffers, and any may write to its batch.
        own = Packer(self._seat.session)
        return last, unpack(parcel.skeleton, [own.copy(each) for each in parcel.buffers])

    def _next_data(self) -> Any:
        asked_at = time.monotonic()
        try:
            last, batch = self._receive(self._pipe) if self._pipe else (True, self._failure)
        except Exception:
            # Another thread or a signal handler may have closed the loader during the wait.
            if self._pipe is not None:
                raise
            last, batch = True, None
        if last:
            self._failure = batch
            self._shutdown_workers()
        if isinstance(batch, ExceptionWrapper):
            reraise(batch)
        if last:
            raise StopIteration
        return deliver(self, batch, asked_at)
