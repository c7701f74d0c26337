"""Runs a connection's requests from an asyncio loop, which waits on the rings' descriptors."""

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import errno
import mmap
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from . import _core
from ._args import Value
from ._call import PUT, PUT_BATCH, Book, Call, Driver, Prep, Request, new_book
from ._connection import Connection, OpenHandle, has_passed
from ._errors import Closed, Disconnected, Error, Timeout

T = TypeVar("T")

_POLL_SECONDS = 0.01
_NEVER_SECONDS = 1e9
# More than the server's record of a tensor. A put with no copies waits for this much.
_RECORD_BOUND = 2048
# Each takes a thread and a ring. Further ones queue in the loop.
_MOST_WAITS_FOR_MEMORY = 32

_drivers_by_loop: "weakref.WeakKeyDictionary[object, weakref.WeakSet[LoopDriver]]"
_drivers_by_loop = weakref.WeakKeyDictionary()


def in_thread(work: Callable[[], T], daemon: bool = True) -> "asyncio.Future[T]":
    """Make a blocking call on a thread of its own, since a loop waits for its executor to end."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="libstage.aio", daemon=daemon).start()
    return asyncio.wrap_future(outcome)


async def in_thread_until_cancelled(work: Callable[[], T]) -> T:
    """As `in_thread`, but a cancel interrupts the call, so that its thread does not stay behind."""
    cancels: list[None] = []
    try:
        return await in_thread(lambda: _core.call_until(cancels, work))
    finally:
        cancels.append(None)


async def _acquire(turn: asyncio.Lock | asyncio.Semaphore, deadline: int, obstacle: str) -> None:
    try:
        async with asyncio.timeout((deadline - time.monotonic_ns()) / 1e9 if deadline else None):
            await turn.acquire()
    except TimeoutError:
        raise Timeout(f"timed out: {obstacle}") from None


def _drivers_of(loop: asyncio.AbstractEventLoop) -> "weakref.WeakSet[LoopDriver]":
    """Give the set of drivers that are told when the loop closes."""
    drivers = _drivers_by_loop.get(loop)
    if drivers is None:
        drivers = _drivers_by_loop[loop] = weakref.WeakSet()

        def never() -> None:
            """A loop has no hook for its close, but it drops its timers then."""

        loop.call_later(_NEVER_SECONDS, never, context=contextvars.Context())
        weakref.finalize(never, _abandon_all, drivers).atexit = False
    return drivers


def _abandon_all(drivers: "weakref.WeakSet[LoopDriver]") -> None:
    for driver in drivers:
        driver.abandon()


class LoopDriver(Driver):
    """Runs one loop's requests, on its thread. The loop watches it only while a call waits."""

    put_flags = _core.NO_ASK
    blocks = False

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.thread = threading.get_ident()
        self._awaited, self._undrained = connection.awaited, connection.undrained
        self._hosts = connection.hosts
        self._waiters: dict[int, asyncio.Future[None]] = {}
        """By the id of the call's book."""
        self._touched: list[Book] = []
        self._line: collections.deque[Call] = collections.deque()
        """The calls that wait for a ring or a buffer. Puts queue behind them, to stay in order."""
        self._making: dict[int, asyncio.Future[_core.Ring | None]] = {}
        """The rings that are being made, by their size."""
        self._turns: dict[OpenHandle, asyncio.Lock] = {}
        self._memory_waits: asyncio.Semaphore | None = None
        self._nr_memory_waits = 0
        self._overdue: Book = new_book()
        """That of the last call whose answer did not come in its moment."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._descriptors: dict[_core.Ring, int] = {}
        self._pump_is_due = False

    @classmethod
    def of(cls, connection: Connection) -> "LoopDriver":
        """Give the connection's driver for the running loop."""
        loop = asyncio.get_running_loop()
        driver = connection.loop_drivers.get(loop)
        if driver is None:
            driver = connection.loop_drivers[loop] = cls(connection)
            _drivers_of(loop).add(driver)
        driver.thread = threading.get_ident()
        return driver

    def try_start(self, prep: Prep, book: Book, position: int, args: tuple[Any, ...]) -> bool:
        return not (self._line and prep in (PUT, PUT_BATCH)) and self.queue(
            prep, book, position, args
        )

    def ring_for_puts(self) -> _core.Ring | None:
        return None if self._line else super().ring_for_puts()

    async def start_slowly(self, call: Call, request: Request) -> None:
        position, prep, args = request
        self._line.append(call)
        try:
            while self._line[0] is not call:
                call.check_time()
                await self.sleep(call, call.until)
            if self.queue(prep, call.book, position, args):
                return
            if prep is PUT and not self._hosts:
                *head, values, _ = args
                args = (*head, [await self.into_pool(call, value) for value in values], 0)
            while not self.queue(prep, call.book, position, args):
                # A batch says what buffer it needs only once a ring has room for it.
                if prep is PUT_BATCH and isinstance(args[-1][0], int):
                    args[-1][0] = await self.allocate(call, args[-1][0])
                else:
                    await self.make_room(call)
        finally:
            self._line.remove(call)
            if self._line:
                self._wake(self._line[0].book)

    @contextlib.asynccontextmanager
    async def turn_to_post(self, opened: OpenHandle, deadline: int) -> AsyncIterator[None]:
        """Let the puts that could not be posted at once go one by one, in their order."""
        turn = self._turns.setdefault(opened, asyncio.Lock())
        opened.nr_unposted += 1
        try:
            await _acquire(turn, deadline, "earlier posted puts have not ended")
            try:
                yield
            finally:
                turn.release()
        finally:
            opened.nr_unposted -= 1
            if not opened.nr_unposted:
                self._turns.pop(opened, None)

    async def into_pool(self, call: Call, value: Value) -> Value:
        """Copy a value that a put would have to copy, so that the put asks for no buffer."""
        size = self.context.bytes_to_copy(value.memory)
        if not size:
            return value
        buffer = await self.allocate(call, size)
        self.context.copy(buffer, value.memory)
        buffer.mark_copy()
        return value._replace(memory=buffer)

    async def allocate(self, call: Call, size: int) -> _core.Buffer:
        """Ask the server for a buffer, within the time that `call` has."""
        allocation = Call(self, call.handle, call.deadline)
        allocation.until = call.until
        # A call that is at the head of the line must not join its tail.
        start = super().start_slowly if self._line and self._line[0] is call else self.start_slowly
        try:
            await start(allocation, (0, _core.Ring.alloc, (None, size)))
        except Error as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            # A server of 0.1.0 allocates only for a blocking call.
            args = size, 0, call.deadline
            return await in_thread_until_cancelled(lambda: self.context.alloc(*args))
        await allocation.run(())
        buffer: _core.Buffer = allocation.outcomes[0]
        return buffer

    async def wait_for_memory(self, call: Call, size: int) -> _core.Buffer:
        """Allocate with one request, which keeps its place for as long as the pool is full."""
        # A semaphore that outlived its waits would keep the loop alive.
        turn = self._memory_waits = self._memory_waits or asyncio.Semaphore(_MOST_WAITS_FOR_MEMORY)
        args = size, _core.WAIT, call.deadline, call.handle
        self._nr_memory_waits += 1
        try:
            await _acquire(turn, call.deadline, "the pool is full, and others wait for memory")
            try:
                return await in_thread_until_cancelled(lambda: self.context.alloc(*args))
            finally:
                turn.release()
        finally:
            self._nr_memory_waits -= 1
            if not self._nr_memory_waits:
                self._memory_waits = None

    async def gather(self, call: Call, values: list[Value]) -> list[Value]:
        """Wait for one buffer that takes all of a put's copies, and copy them there.

        Waiting for a second while holding the first could deadlock with another put.
        """
        sizes = [self.context.bytes_to_copy(value.memory) for value in values]
        starts, used = [], 0
        for size in sizes:
            starts.append(used + -used % mmap.PAGESIZE)
            used = starts[-1] + size if size else used
        room = await self.wait_for_memory(call, used or len(values) * _RECORD_BOUND)
        room.mark_copy()
        gathered = []
        for value, start, size in zip(values, starts, sizes, strict=True):
            part = memoryview(room)[start : start + size]
            if size:
                self.context.copy(part, value.memory)
            gathered.append(value._replace(memory=part) if size else value)
        return gathered

    async def add_ring(self, call: Call, entries: int) -> None:
        if self._hosts:
            return await super().add_ring(call, entries)
        making = self._making.get(entries) or self._make_ring(entries)
        while making is self._making.get(entries):
            call.check_time()
            await self.sleep(call, call.until)
        making.result()

    def _make_ring(self, entries: int) -> "asyncio.Future[_core.Ring | None]":
        """Begin a ring for all the calls that need one. It outlasts those that give up."""

        def adopt(making: "asyncio.Future[_core.Ring | None]") -> None:
            del self._making[entries]
            if not making.exception() and (ring := making.result()):
                self.rings.insert(0, ring)
            self._wake_all()

        making = self._making[entries] = in_thread(lambda: self.context.ring(entries, 0))
        making.add_done_callback(adopt)
        return making

    async def sleep(self, call: Call, until: int) -> None:
        if self._hosts and call.pending:
            self.reap(_core.AT_ONCE)
            if call.errors or not call.pending:
                return await asyncio.sleep(0)  # Other tasks still get their turn.
        if self._loop and not self._waiters:
            self._leave_loop()  # A signal's handler kept the last waiter from it.
        loop = self._loop = asyncio.get_running_loop()
        waiter, key = loop.create_future(), id(call.book)
        delay = (until - time.monotonic_ns()) / 1e9 if until else None
        timer = None if delay is None else loop.call_later(delay, self._wake, call.book)
        try:
            self._waiters[key] = waiter
            # First say that a call waits, then look for a close: a closer does the reverse.
            self._awaited.add(self)
            call.check_open()
            self._pump_soon()
            await waiter
        finally:
            self._waiters.pop(key, None)
            if timer:
                timer.cancel()
            if not self._waiters:
                self._leave_loop()
        if call.pending and not call.errors:
            # The loop may have been too busy to look, and a lost server shows here too.
            self.reap(_core.AT_ONCE)

    def reap(self, until: int, touched: list[Book] | None = None) -> None:
        try:
            super().reap(until, self._touched)
        finally:
            while self._touched:
                pending, _, errors = book = self._touched[-1]
                if errors or not pending:
                    self._wake(book)
                self._touched.pop()
            # Reaping may have used up a wake-up that the rings were armed for.
            self._pump_soon()

    def sent_without_waiting(self) -> None:
        if not self._hosts:
            self._undrained[self.thread] = self
        self._pump_soon()

    def wait_a_moment(self, call: Call) -> None:
        """Hold up the loop for a call's answers, unless the server is known to be slow."""
        until = time.monotonic_ns() + self.moment
        if not self._overdue[0]:
            while call.pending and not has_passed(until):
                self.reap(until)
            self._overdue = call.book if call.pending else self._overdue

    def _wake(self, book: Book) -> None:
        waiter = self._waiters.get(id(book))
        if waiter and not waiter.done() and not waiter.get_loop().is_closed():
            waiter.set_result(None)

    def _wake_all(self) -> None:
        for waiter in self._waiters.values():
            if not waiter.done():
                waiter.set_result(None)

    def wake_all(self) -> None:
        """Make every waiting call look for a close. Any thread may call this."""
        loop = self._loop
        if loop:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(self._wake_all)

    def _pump_soon(self) -> None:
        if self._loop and not self._pump_is_due and not self._loop.is_closed():
            self._loop.call_soon(self._pump)
            self._pump_is_due = True

    def _pump(self) -> None:
        again = True
        self._pump_is_due = True
        try:
            self.reap(_core.AT_ONCE)
            again = self._arm()
        except (Closed, Disconnected):
            again = False
            self._wake_all()
        except (Error, OSError):
            # No descriptor could be opened. The requests are still parked, so poll on a timer.
            again = False
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._pump_soon)
        finally:
            self._pump_is_due = False
            if again:
                self._pump_soon()

    def _arm(self) -> bool:
        """Have the loop run the pump at the next completion. Say whether one is there already."""
        if not self._loop or all(waiter.done() for waiter in reversed(self._waiters.values())):
            return False
        for ring in self.rings:
            if ring not in self._descriptors:
                # Watch a duplicate: if another thread closes the session, the number may be reused.
                self._descriptors[ring] = os.dup(ring.fileno())
                self._loop.add_reader(self._descriptors[ring], self._pump)
        return any([ring.arm() for ring in self.rings])

    def abandon(self) -> None:
        """Give up the requests of tasks that a closed loop will never run again."""
        self._making.clear()
        if self._loop and self._loop.is_closed():
            self._waiters.clear()
            self._leave_loop()
            self.rings = []

    def _leave_loop(self) -> None:
        while self._loop and self._descriptors:
            _, descriptor = self._descriptors.popitem()
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        self._loop, self._pump_is_due = None, False
        self._awaited.discard(self)
