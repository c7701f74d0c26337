"""Runs a connection's requests from an asyncio loop, which waits on the rings' descriptors."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any, Self

from . import _core
from ._connection import Closable, Connection, Outcomes, Process, Request
from ._errors import Closed, Disconnected, Error, Imported

_ENTRIES = 16384
_POLL_SECONDS = 0.01


class Call:
    """One coroutine's requests. Inside its `with` block, closing the `Closable` ends them."""

    def __init__(self, closable: Closable) -> None:
        self.outcomes: Outcomes = {}
        self.driver = Driver.of(closable.connection)
        self.loop = asyncio.get_running_loop()
        self._closable = closable
        self._pending: dict[int, tuple[_core.Ring, Request]] = {}
        self._error: Error | None = None
        self._withdrawing = False
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._closable.wakers.add(self._wake_from_any_thread)
        return self

    def __exit__(self, *error: object) -> None:
        self._closable.wakers.remove(self._wake_from_any_thread)
        if self._closable.closing:
            self._closable.close_if_unused()

    async def run(self, requests: Iterable[Request]) -> None:
        """Await requests, as `OpenHandle.run` waits for them."""
        self._error, self._withdrawing = None, False
        try:
            for request in requests:
                self._start(request)
            while self._pending and not self._error and not self._closable.closing:
                await self._sleep()
        except GeneratorExit:
            self._withdraw_blocking()
            raise
        finally:
            if self._pending:
                await self._withdraw()
        if self._error:
            raise _copy_error(self._error)

    def _start(self, request: Request) -> None:
        if self._closable.closing:
            raise Closed("the map handle or its session is closed")
        tag, ring = self.driver.start(self, request)
        self._pending[tag] = ring, request

    def complete(self, tag: int, outcome: Any) -> None:
        """Take a request's outcome from the driver."""
        _, request = self._pending.pop(tag)
        position, _, _ = request
        if isinstance(outcome, Imported) and not self._withdrawing:
            try:
                return self._start(request)
            except Error as error:
                outcome = _copy_error(error)
        if isinstance(outcome, Imported):
            outcome = Closed("the read was withdrawn")
        if not isinstance(outcome, Error):
            self.outcomes[position] = outcome
        elif not self._error:
            self._error = outcome
        if self._error or not self._pending:
            self._wake()

    def _sleep(self) -> "asyncio.Future[None]":
        self._waiter = self.loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done() and not self.loop.is_closed():
            self._waiter.set_result(None)

    def _wake_from_any_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._wake)

    def _cancel_pending(self) -> None:
        if not self._withdrawing:
            self._withdrawing = True
            for tag, (ring, _) in list(self._pending.items()):
                self.driver.cancel(ring, tag)

    async def _withdraw(self) -> None:
        self._cancel_pending()
        try:
            while self._pending:
                await self._sleep()
        finally:
            # If the task is cancelled a second time it may never run again, so finish here.
            self._withdraw_blocking()

    def _withdraw_blocking(self) -> None:
        self._cancel_pending()
        while self._pending:
            ring, _ = next(iter(self._pending.values()))
            self.driver.reap(ring, wait=True)


class Driver:
    """Runs one loop's requests, on its thread. The loop watches it only while a call waits."""

    def __init__(self, connection: Connection) -> None:
        self._context = connection.context
        self._unconfirmed = connection.unconfirmed
        self._rings: list[_core.Ring] = []
        self._tags = itertools.count()
        self._calls: dict[int, Call] = {}
        self._tokens: dict[int, int] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._descriptors: list[int] = []
        self._pump_is_due = False

    @classmethod
    def of(cls, connection: Connection) -> "Driver":
        """Give the connection's driver for the running loop."""
        loop = asyncio.get_running_loop()
        with Process.current.lock:
            if loop not in connection.drivers:
                connection.drivers[loop] = cls(connection)
            return connection.drivers[loop]

    def start(self, call: Call, request: Request) -> tuple[int, _core.Ring]:
        """Queue a request whose outcome is to go to `call`. Return its tag and its ring."""
        _, prep, args = request
        tag, ring = self._queue(prep, args)
        self._calls[tag] = call
        self._loop = call.loop
        self._pump_soon()
        return tag, ring

    def end_lease(self, handle: _core.Handle, tokens: Iterable[int], ack: bool) -> None:
        """End leases without awaiting the answer, so that the task cannot be cancelled here."""
        with contextlib.suppress(Disconnected):
            for token in tokens:
                tag, _ = self._queue(_core.Ring.end_lease, (handle, token, ack))
                self._tokens[tag] = token
                self._unconfirmed[token] = handle, ack
        for ring in self._rings:
            self.reap(ring)

    def _queue(self, prep: Callable[..., bool], args: tuple[Any, ...]) -> tuple[int, _core.Ring]:
        tag = next(self._tags)
        for ring in self._rings:
            if prep(ring, tag, *args):
                return tag, ring
        # Add a ring instead of waiting for room: the requests in flight may wait for this one.
        self._rings.append(_core.Ring(self._context, _ENTRIES))
        return self._queue(prep, args)

    def cancel(self, ring: _core.Ring, tag: int) -> None:
        """Cancel a request. Its outcome is still delivered."""
        try:
            while tag in self._calls and not ring.cancel(tag):
                self.reap(ring, wait=True)
        except Error as error:
            self._fail_all(error)
        self._pump_soon()

    def reap(self, ring: _core.Ring, wait: bool = False) -> None:
        """Submit, and hand out what has completed."""
        outcomes: Outcomes = {}
        try:
            try:
                ring.reap(outcomes, wait, False)
            finally:
                self._deliver(outcomes)
        except Error as error:
            self._fail_all(error)
        if outcomes:
            self._pump_soon()

    def _deliver(self, outcomes: Outcomes) -> None:
        for tag, outcome in outcomes.items():
            if tag in self._calls:
                self._calls.pop(tag).complete(tag, outcome)
            elif tag in self._tokens:
                self._unconfirmed.pop(self._tokens.pop(tag), None)

    def _fail_all(self, error: Error) -> None:
        self._deliver(dict.fromkeys(self._calls, _copy_error(error)))
        self._leave_loop()

    def _pump_soon(self) -> None:
        if self._loop is None or self._pump_is_due:
            return
        if self._loop.is_closed() or not self._calls:
            self._leave_loop()
        else:
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_is_due = True
        try:
            for ring in self._rings:
                self.reap(ring)
        finally:
            self._pump_is_due = False
        if not self._calls:
            return self._leave_loop()
        try:
            self._watch()
            if sum(ring.arm() for ring in self._rings):
                self._pump_soon()
        except (Closed, Disconnected) as error:
            self._fail_all(error)
        except (Error, OSError):
            # No descriptor could be opened. The requests are still parked, so poll on a timer.
            assert self._loop
            self._pump_is_due = True
            self._loop.call_later(_POLL_SECONDS, self._pump)

    def _watch(self) -> None:
        assert self._loop
        for ring in self._rings[len(self._descriptors) :]:
            # Watch a duplicate: if another thread closes the session, the number may be reused.
            self._descriptors.append(os.dup(ring.fileno()))
            self._loop.add_reader(self._descriptors[-1], self._pump)

    def _leave_loop(self) -> None:
        while self._loop and self._descriptors:
            self._loop.remove_reader(self._descriptors[-1])
            os.close(self._descriptors.pop())
        self._loop = None


def _copy_error(error: Error) -> Error:
    """Give the exception to raise for an outcome.

    A frame that holds the exception that it raises is a cycle, which would keep the caller's
    arrays, and so the pool's memory, until a collection.
    """
    copy = type(error)(*error.args)
    vars(copy).update(vars(error))
    return copy
