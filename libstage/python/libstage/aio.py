"""Awaitable puts and reads, with no thread for a wait.

A cancelled read takes nothing: it waits by a get or a lease, and the tuple leaves the map only
once the task is running again. A put that is cancelled too late has been stored.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from . import _core, _map
from ._connection import deadline_after
from ._driver import Driver
from ._errors import Error, Finished, LeaseEnded, Timeout
from ._results import Lease, Tuple
from ._schema import Indices

if TYPE_CHECKING:
    from ._core import Result

__all__ = ["Map"]


class Map:
    """The calls of a `libstage.Map` that can wait, as coroutines. The others are on `sync`."""

    def __init__(self, sync: _map.Map) -> None:
        self.sync = sync

    async def put(
        self, key: int | None, values: Any, indices: Indices = None, timeout: float | None = None
    ) -> int:
        """As `libstage.Map.put`."""
        link = self.sync._open()
        request = self.sync._put_request(link.handle, key, values, indices, deadline_after(timeout))
        return int(await Driver.of(link.connection).run(link, request))

    async def _read(
        self, op: int, key: int | None, mask: int, deadline: int, to_host: bool
    ) -> "Result":
        link = self.sync._open()

        def give_back(result: "Result") -> None:
            with contextlib.suppress(Error):
                self.sync._lease_of(link, result).nack()

        args = link.handle, key, mask, deadline, op, _core.TO_HOST if to_host else 0
        undo = give_back if op == _core.OP_LEASE else None
        result: Result = await Driver.of(link.connection).run(link, (_core.Ring.read, args), undo)
        return result

    async def get(
        self,
        key: int,
        indices: Indices = None,
        timeout: float | None = None,
        *,
        to_host: bool = False,
    ) -> Tuple:
        """As `libstage.Map.get`."""
        mask, order = self.sync._schema.choose(indices)
        deadline = deadline_after(timeout)
        result = await self._read(_core.OP_GET, _map.check_key(key), mask, deadline, to_host)
        return self.sync._schema.unpack(result, order)

    async def pop(
        self,
        key: int,
        indices: Indices = None,
        timeout: float | None = None,
        *,
        to_host: bool = False,
    ) -> Tuple:
        """As `libstage.Map.pop`."""
        mask, order = self.sync._schema.choose(indices)
        deadline = deadline_after(timeout)
        while True:
            await self._read(_core.OP_GET, _map.check_key(key), mask, deadline, to_host)
            with contextlib.suppress(Timeout):  # another reader was quicker
                return self.sync.pop(key, order, timeout=0, to_host=to_host)

    async def lease(
        self, key: int | None = None, timeout: float | None = None, *, to_host: bool = False
    ) -> Lease:
        """As `libstage.Map.lease`: `with await m.lease() as (key, values)`."""
        link = self.sync._open()
        key = None if key is None else _map.check_key(key)
        result = await self._read(_core.OP_LEASE, key, 0, deadline_after(timeout), to_host)
        return self.sync._lease_of(link, result)

    async def popitem(
        self, *, timeout: float | None = None, to_host: bool = False
    ) -> tuple[int, Tuple]:
        """Take all that remains of the next key, read-only. Statistics count it as a lease."""
        lease = await self.lease(None, timeout, to_host=to_host)
        with contextlib.suppress(LeaseEnded):  # a clear came after it
            lease.ack()
        return lease.key, lease.values

    def __aiter__(self) -> AsyncIterator[tuple[int, Tuple]]:
        """Pop items as they come, until the map is finished."""
        return self

    async def __anext__(self) -> tuple[int, Tuple]:
        try:
            return await self.popitem()
        except Finished:
            raise StopAsyncIteration from None
