"""Making blocking calls for a coroutine, in their order with what its loop has sent."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from . import _core
from ._call import Call
from ._connection import Connection, Process, deadline_after
from ._driver import in_thread, in_thread_until_cancelled
from ._errors import Error
from ._session import Session

T = TypeVar("T")


async def drain(connection: Connection) -> None:
    """Wait a moment at most, until the server has seen the acks that this loop has sent."""
    driver = connection.undrained.pop(threading.get_ident(), None)
    if driver:
        with contextlib.suppress(Error):
            call = Call(driver, None, 0)
            call.until = deadline_after(_core.MOMENT / 1e9)
            await call.run([(0, _core.Ring.nop, (None,))])


async def _drain_all(sessions: Iterable[Session]) -> None:
    for session in sessions:
        if connection := session._connections.get(Process.current):
            await drain(connection)


async def query(sessions: Iterable[Session], work: Callable[[], T]) -> T:
    """As `ask`, for a call that changes nothing, and so may be interrupted by a cancel."""
    await _drain_all(sessions)
    return await in_thread_until_cancelled(work)


async def ask(sessions: Iterable[Session], work: Callable[[], T], daemon: bool = True) -> T:
    """Make a blocking call that never parks, after the acks that this loop has sent."""
    if not asyncio._get_running_loop():
        return work()  # The collector is closing a coroutine whose loop has gone.
    try:
        await _drain_all(sessions)
    except asyncio.CancelledError:
        if not daemon:
            in_thread(work, daemon)
        raise
    return await in_thread(work, daemon)
