"""Awaitable calls. The event loop never waits for the server, and a wait costs no thread.

Cancellation takes effect at once. A cancelled read takes nothing, and a put that is cancelled too
late has been stored.
"""

import asyncio
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from . import _core, _session
from ._aio_ask import ask, query
from ._aio_map import Map
from ._call import Call
from ._connection import (
    Connection,
    Process,
    deadline_after,
    pause_before,
)
from ._convert import from_memory
from ._driver import LoopDriver, in_thread, in_thread_until_cancelled
from ._errors import Disconnected, OutOfMemory, Timeout
from ._pack import Packing
from ._posted import window_of
from ._schema import describe

if TYPE_CHECKING:
    from ._sharded.awaited import Sharded
else:

    def __getattr__(name: str) -> type:
        """Import `Sharded` at its first use, since it is built on this module."""
        if name != "Sharded":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._sharded.awaited import Sharded

        return Sharded


__all__ = ["Map", "Session", "Sharded", "open"]


async def open(
    endpoint: str | os.PathLike[str] | None = None,
    *,
    wait: bool = False,
    timeout: float | None = None,
    **options: Any,
) -> "Session":
    """As `libstage.open`. Each try at connecting takes a thread."""
    deadline = deadline_after(timeout)
    connect = functools.partial(_session.open, endpoint, timeout=timeout, **options)
    while True:
        try:
            return Session(await in_thread_until_cancelled(connect))
        except Disconnected as absent:
            if not wait:
                raise
            await asyncio.sleep(pause_before(deadline, absent))


class Session:
    """A `libstage.Session`, which is `sync`, with its calls as coroutines."""

    def __init__(self, sync: _session.Session) -> None:
        self.sync = sync

    async def _connection(self, deadline: int) -> Connection:
        connection = self.sync._connections.get(Process.current)
        return connection or await in_thread_until_cancelled(
            lambda: self.sync._connection(deadline)
        )

    async def map(
        self,
        name: str,
        dtypes: Sequence[Any] | None = None,
        *,
        watched: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        posted: int = False,
        **description: Any,
    ) -> "Map":
        """As `libstage.Session.map`."""
        flags, deadline = _session.open_flags(watched, wait), deadline_after(timeout)
        window = window_of(posted)
        args = None, name, describe(dtypes, **description), flags, deadline
        connection = await self._connection(deadline)
        call = _session_call(connection, deadline, wait)
        await call.run([(0, _core.Ring.open, args)])
        handle = call.outcomes[0]
        if window:
            await in_thread(functools.partial(handle.post_puts, window, deadline))
        return Map(self.sync._adopt(connection, name, handle, watched, posted))

    async def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """As `libstage.Session.empty`."""
        kind, dims, size = _session.layout(shape, dtype)
        deadline = deadline_after(timeout)
        connection = await self._connection(deadline)
        try:
            memory = await _allocate(connection, size, deadline, wait)
            return from_memory(kind, dims, memory, -1, False)
        except OutOfMemory:
            if not wait:
                raise
        driver = LoopDriver.of(connection)
        memory = await driver.wait_for_memory(Call(driver, None, deadline), size)
        return from_memory(kind, dims, memory, -1, False)

    async def pack(self, tree: Any, *, wait: bool = False, timeout: float | None = None) -> Any:
        """As `libstage.Session.pack`."""
        packing = Packing(tree)
        out = await self.empty(packing.size, "uint8", wait=wait, timeout=timeout)
        return packing.write(out, (await self._connection(0)).context.copy)

    async def remove(self, name: str) -> None:
        """As `libstage.Session.remove`."""
        return await ask([self.sync], lambda: self.sync.remove(name))

    async def remove_container(self, name: str) -> int:
        """As `libstage.Session.remove_container`."""
        return await ask([self.sync], lambda: self.sync.remove_container(name))

    async def _snapshot(
        self, call: Callable[..., dict[str, int]], progress: _session.Progress
    ) -> dict[str, int]:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def report(done: int, total: int) -> None:
            if abandoned.is_set():
                raise InterruptedError
            if progress:
                loop.call_soon_threadsafe(progress, done, total)

        try:
            return await ask([self.sync], lambda: call(progress=report))
        finally:
            abandoned.set()

    async def save(
        self,
        path: str | os.PathLike[str],
        maps: str | Iterable[str] | None = None,
        *,
        timeout: float | None = None,
        progress: _session.Progress = None,
    ) -> dict[str, int]:
        """As `libstage.Session.save`. One that is cancelled too late has replaced the file."""
        call = functools.partial(self.sync.save, path, maps, timeout=timeout)
        return await self._snapshot(call, progress)

    async def restore(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float | None = None,
        progress: _session.Progress = None,
    ) -> dict[str, int]:
        """As `libstage.Session.restore`. One that is cancelled too late has restored all."""
        call = functools.partial(self.sync.restore, path, timeout=timeout)
        return await self._snapshot(call, progress)

    async def stats(self) -> dict[str, Any]:
        """As `libstage.Session.stats`."""
        return await query([self.sync], self.sync.stats)

    async def maps(self) -> list[dict[str, Any]]:
        """As `libstage.Session.maps`."""
        return await query([self.sync], self.sync.maps)

    async def groups(self) -> list[dict[str, Any]]:
        """As `libstage.Session.groups`."""
        return await query([self.sync], self.sync.groups)

    async def rings(self) -> list[dict[str, Any]]:
        """As `libstage.Session.rings`."""
        return await query([self.sync], self.sync.rings)

    async def pools(self) -> list[dict[str, Any]]:
        """As `libstage.Session.pools`."""
        return await query([self.sync], self.sync.pools)

    async def quotas(self) -> list[dict[str, Any]]:
        """As `libstage.Session.quotas`."""
        return await query([self.sync], self.sync.quotas)

    async def holders(self) -> list[dict[str, Any]]:
        """As `libstage.Session.holders`."""
        return await query([self.sync], self.sync.holders)

    async def waits(self) -> list[dict[str, Any]]:
        """As `libstage.Session.waits`."""
        return await query([self.sync], self.sync.waits)

    async def devices(self) -> list[dict[str, Any]]:
        """As `libstage.Session.devices`."""
        return await query([self.sync], self.sync.devices)

    async def close(self) -> None:
        """As `libstage.Session.close`."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await ask([self.sync], lambda: self.sync.__exit__(*error), daemon=False)


def _session_call(connection: Connection, deadline: int, wait: bool) -> Call:
    """Begin an open or an allocation. Without `wait` it never parks, and has the peer timeout."""
    call = Call(LoopDriver.of(connection), None, deadline)
    if not wait and not deadline:
        call.until = connection.context.give_up_time(_core.AT_ONCE)
    return call


async def _allocate(connection: Connection, size: int, deadline: int, wait: bool) -> Any:
    try:
        return connection.context.alloc(size, _core.NO_ASK, deadline)
    except Timeout as error:
        if error.errno != errno.EAGAIN:
            raise
    return await LoopDriver.of(connection).allocate(_session_call(connection, deadline, wait), size)
