"""Calls that Python drives on rings: the batches, and all of asyncio's.

They are coroutines, so that one body serves both. A blocking `Driver` waits without suspending.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from . import _core
from ._connection import Connection, has_passed, in_background
from ._errors import Error, Timeout, Unanswered

Prep: TypeAlias = Callable[..., bool]
# A position, a method of Ring, and its arguments after the book and the position.
Request: TypeAlias = tuple[int, Prep, tuple[Any, ...]]
# By position: the tags of pending requests, the outcomes in order of completion, and the errors.
Book: TypeAlias = tuple[dict[int, int], dict[int, Any], dict[int, Error]]

PUT, READ, END = _core.Ring.put, _core.Ring.read, _core.Ring.end
PUT_BATCH = _core.Ring.put_batch
LARGE_RING = 16384
POLL = 1_000_000
_STALL = 20_000_000


def new_book() -> Book:
    return {}, {}, {}


def keep_a_spare_ring(context: _core.Context) -> None:
    """Let the extension end leases on a ring. With none, each lease would be a round trip."""
    with contextlib.suppress(Error):
        if not context.ring(0, 0):
            # A ring that is dropped becomes a spare. A silent server gets only the grace.
            context.ring(_core.SMALL_RING, time.monotonic_ns())


class Driver:
    """The rings of one thread's calls."""

    put_flags = 0
    blocks = True
    """Whether the extension may wait for the server."""

    def __init__(self, connection: Connection) -> None:
        self.context = connection.context
        now = time.monotonic_ns()
        self.moment = min(_core.MOMENT, self.context.give_up_time(now) - now)
        """How long to wait for an answer that is not needed. It is no longer than the grace."""
        self.patience = self.moment if self.blocks else 0
        """How long an interrupted call waits to learn what its requests did."""
        spare = self.context.ring(0, 0)
        self.rings = [spare] if spare else []
        """The newest first."""

    def queue(self, prep: Prep, book: Book, position: int, args: tuple[Any, ...]) -> bool:
        """Queue a request, if that needs no wait."""
        for ring in self.rings:
            if prep(ring, book, position, *args):
                return True
            if ring.room() > 0:
                break
        return False

    try_start = queue

    def ring_for_puts(self) -> _core.Ring | None:
        """Give the ring on which a put may be queued at once."""
        return self.rings[0] if self.rings else None

    async def start_slowly(self, call: "Call", request: Request) -> None:
        """Queue a request that found no room."""
        position, prep, args = request
        while not self.queue(prep, call.book, position, args):
            await self.make_room(call)

    async def make_room(self, call: "Call") -> None:
        """Do what may let the next try of `queue` succeed."""
        call.check_time()
        if any(ring.room() > 0 for ring in self.rings):
            await self.sleep(call, time.monotonic_ns() + POLL)
        else:
            # Add a ring instead of waiting for room: those in flight may wait for this request.
            await self.add_ring(call, LARGE_RING if self.rings else _core.SMALL_RING)

    async def add_ring(self, call: "Call", entries: int) -> None:
        ring = self.context.ring(entries, call.deadline, call.handle)
        assert ring
        self.rings.insert(0, ring)

    async def sleep(self, call: "Call", until: int) -> None:
        """Wait for some completion, or until a time that may be 0 for none. It may end early."""
        self.reap(until)

    def reap(self, until: int, touched: list[Book] | None = None) -> None:
        """Submit, wait as `sleep` does, and enter the completions in their books."""
        if len(self.rings) == 1:
            return self.rings[0].reap(until, touched)
        busy = [ring for ring in self.rings if ring.in_flight()]
        for ring in busy[1:]:
            ring.reap(_core.AT_ONCE, touched)
            until = min(until or 2**63, time.monotonic_ns() + POLL)
        for ring in busy[:1]:
            ring.reap(until, touched)

    def sent_without_waiting(self) -> None:
        """Note that the server has yet to see something that later calls should not overtake."""

    def drain(self) -> None:
        """Wait a moment at most, until the server has seen all that was sent."""
        book, until = new_book(), time.monotonic_ns() + self.moment
        for position, ring in enumerate(self.rings):
            if ring.in_flight() and not ring.nop(book, position, None):
                self.reap(until)
        while book[0] and not has_passed(until):
            self.reap(until)

    def give_back(self, results: Iterable[_core.Result]) -> None:
        """Return tuples and leases that never reached the caller. It does not need the server."""
        rest = [result for result in results if result.owns()]
        with contextlib.suppress(Error):
            while rest:
                args = None, rest[-1], _core.END_RETURN
                if not self.queue(END, new_book(), 0, args):
                    self.reap(time.monotonic_ns() + self.patience)
                    if not self.queue(END, new_book(), 0, args):
                        break
                rest.pop()
                if not rest:
                    self.drain() if self.patience else self.sent_without_waiting()
        if rest:
            in_background(lambda: list(map(_core.Result.give_back, rest)))


class Call:
    """The requests of one call, and what has become of them."""

    when_stalled: Callable[[], Iterable[Request]] | None = None
    """Gives more requests, when those that are pending have made no progress for a while."""

    def __init__(
        self, driver: Driver, handle: _core.Handle | None, deadline: int, book: Book | None = None
    ) -> None:
        self.driver = driver
        self.handle = handle
        self.deadline = deadline
        self.until = deadline and driver.context.give_up_time(deadline)
        """When the server has had its grace. 0 is never."""
        self.patience = driver.patience
        self.book = book or ({}, {}, {})
        self.pending, self.outcomes, self.errors = self.book
        self.unanswered: list[int] = []
        """The positions of requests that were given up after the server may have begun them."""

    def renew(self) -> None:
        """Give the server its grace anew, for requests that are made after a long time's work."""
        self.until = self.driver.context.give_up_time(self.deadline)

    def check_open(self) -> None:
        """Raise if the handle or the session is closed."""
        (self.handle or self.driver.context).check()

    def check_time(self) -> None:
        """Raise if the call is to wait no longer."""
        self.check_open()
        if has_passed(self.until):
            raise Timeout("timed out: the server does not answer")

    async def run(self, requests: Iterable[Request]) -> None:
        """Run requests until all are done or one fails, and withdraw the rest.

        However this ends, `outcomes` has all that are known to have succeeded.
        """
        self.errors.clear()
        try:
            await self.start(requests)
            if len(self.pending) > 1:
                self.renew()
            if self.pending or self.errors:
                await self.wait()
        except BaseException as error:
            await self.stop(error)
            raise
        finally:
            if self.pending:
                self._give_up()

    async def stop(self, cause: BaseException) -> None:
        """Withdraw the requests that are pending, and give up those that get no answer."""
        try:
            if self.pending and not isinstance(cause, GeneratorExit):
                await self._withdraw(cause)
        finally:
            if self.pending:
                self._give_up()

    async def start(self, requests: Iterable[Request]) -> None:
        """Queue requests, which may wait for a ring or a buffer."""
        book, try_start = self.book, self.driver.try_start
        for position, prep, args in requests:
            if not try_start(prep, book, position, args):
                if self.pending:
                    self.renew()
                await self.driver.start_slowly(self, (position, prep, args))

    async def wait(self) -> None:
        """Wait for the pending requests, and raise the first error."""
        while self.pending and not self.errors:
            before, until = len(self.pending), self.until
            if self.when_stalled:
                until = min(until or 2**63, time.monotonic_ns() + _STALL)
            await self.driver.sleep(self, until)
            if len(self.pending) == before:
                self.check_time()
                if self.when_stalled and has_passed(until):
                    await self.start(self.when_stalled())
            elif self.pending and has_passed(self.until):
                self.renew()
        if self.errors:
            raise copy_error(next(iter(self.errors.values())))

    async def _withdraw(self, cause: BaseException) -> None:
        """Cancel what is pending, and wait briefly for the answers."""
        with contextlib.suppress(Error):
            if not isinstance(cause, Exception):
                until = min(time.monotonic_ns() + self.patience, self.until or 2**63)
            elif self.errors or not has_passed(self.until):
                until = self.driver.context.give_up_time(time.monotonic_ns())
            else:
                return
            if not has_passed(until):
                for ring in self.driver.rings:
                    for tag in self.pending.values():
                        ring.cancel(tag)
            # The answers come even if the handle has been closed.
            listener = Call(self.driver, None, 0, self.book)
            while self.pending and not has_passed(until):
                await self.driver.sleep(listener, until)

    def _give_up(self) -> None:
        for position, tag in self.pending.items():
            if not any([ring.give_up(tag) for ring in self.driver.rings]):
                self.unanswered.append(position)
        self.pending.clear()
        self.driver.sent_without_waiting()

    def raise_if_unanswered(self, error: BaseException) -> None:
        """Turn the `Timeout` of a call that changes a map into `Unanswered`, if that is true."""
        if self.unanswered and type(error) is Timeout:
            raise Unanswered("the server does not answer, and may yet do what was asked") from None


def copy_error(error: Error) -> Error:
    """Give the exception to raise for an outcome.

    A frame that holds the exception that it raises is a cycle, which would keep the caller's
    arrays, and so the pool's memory, until a collection.
    """
    copy = type(error)(*error.args)
    vars(copy).update(vars(error))
    return copy
