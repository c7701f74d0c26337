"""Runs a connection's requests from an asyncio loop, which waits on the rings' descriptors."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from . import _core
from ._connection import Connection, Link, Outcomes, Process, Request, copy_error
from ._errors import Error

_ENTRIES = 16384


class Driver:
    """Serves one loop, on its thread. It is known to the loop only while something waits."""

    def __init__(self, context: _core.Context) -> None:
        self._context = context
        self._rings: list[_core.Ring] = []
        self._tags = itertools.count()
        self._waiters: dict[int, asyncio.Future[None]] = {}
        self._outcomes: Outcomes = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._descriptors: list[int] = []
        self._pump_is_due = False

    @classmethod
    def of(cls, connection: Connection) -> "Driver":
        """Give the connection's driver for the running loop."""
        loop = asyncio.get_running_loop()
        with Process.current.lock:
            if loop not in connection.drivers:
                connection.drivers[loop] = cls(connection.context)
            return connection.drivers[loop]

    async def run(
        self, link: Link, request: Request, undo: Callable[[Any], None] | None = None
    ) -> Any:
        """Await a request. If it succeeds although the await is cancelled, `undo` gets that."""
        waiter = asyncio.get_running_loop().create_future()
        waker = functools.partial(_wake_from_any_thread, waiter)
        link.wakers.add(waker)
        try:
            link.check()
            outcome = await self._wait(request, waiter, undo)
        finally:
            link.wakers.remove(waker)
            if link.closing:
                link.close_if_unused()
        if isinstance(outcome, Error):
            raise copy_error(outcome)
        return outcome

    async def _wait(
        self, request: Request, waiter: asyncio.Future[None], undo: Callable[[Any], None] | None
    ) -> Any:
        tag = next(self._tags)
        ring = self._queue(tag, request)
        self._waiters[tag] = waiter
        self._loop = waiter.get_loop()
        self._pump_soon()
        try:
            await waiter
        except BaseException:
            outcome = self._conclude(ring, tag)
            if undo and not isinstance(outcome, Error):
                undo(outcome)
            raise
        return self._conclude(ring, tag)

    def _queue(self, tag: int, request: Request) -> _core.Ring:
        prep, args = request
        for ring in self._rings:
            if prep(ring, tag, *args):
                return ring
        # To wait for room could be to wait for this very request.
        self._rings.append(_core.Ring(self._context, _ENTRIES))
        return self._queue(tag, request)

    def _conclude(self, ring: _core.Ring, tag: int) -> Any:
        """Give a request's outcome. If it has none yet, cancel it and block for the answer."""
        try:
            while tag in self._waiters and not ring.cancel(tag):
                self._reap(ring, True)
            while tag in self._waiters:
                self._reap(ring, True)
        except Error as error:
            self._fail_all(error)
        self._pump_soon()
        return self._outcomes.pop(tag)

    def _reap(self, ring: _core.Ring, wait: bool) -> None:
        outcomes: Outcomes = {}
        try:
            ring.reap(outcomes, wait)
        finally:
            self._deliver(outcomes)

    def _deliver(self, outcomes: Outcomes) -> None:
        for tag, outcome in outcomes.items():
            self._outcomes[tag] = outcome
            _wake(self._waiters.pop(tag))

    def _fail_all(self, error: Error) -> None:
        self._deliver(dict.fromkeys(self._waiters, copy_error(error)))

    def _pump_soon(self) -> None:
        if self._loop is None or self._pump_is_due:
            return
        if self._loop.is_closed() or not self._waiters:
            self._rest()
        else:
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_is_due = False
        try:
            for ring in self._rings:
                self._reap(ring, False)
            if self._waiters:
                self._watch()
                if sum(ring.arm() for ring in self._rings):
                    self._pump_soon()
        except Error as error:
            self._fail_all(error)
        if not self._waiters:
            self._rest()

    def _watch(self) -> None:
        assert self._loop
        for ring in self._rings[len(self._descriptors) :]:
            # A copy, since another thread may close the session, and the number then be reused.
            self._descriptors.append(os.dup(ring.fileno()))
            self._loop.add_reader(self._descriptors[-1], self._pump)

    def _rest(self) -> None:
        while self._loop and self._descriptors:
            self._loop.remove_reader(self._descriptors[-1])
            os.close(self._descriptors.pop())
        self._loop = None


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done() and not waiter.get_loop().is_closed():
        waiter.set_result(None)


def _wake_from_any_thread(waiter: asyncio.Future[None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        waiter.get_loop().call_soon_threadsafe(_wake, waiter)
