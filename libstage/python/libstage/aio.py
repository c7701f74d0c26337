"""Awaitable opens, puts and reads, with no thread for a wait.

A cancelled read takes nothing. A pop is made tentatively, and becomes final only once its task is
running again. A put that is cancelled too late has been stored.
"""

import asyncio
import contextlib
import functools
import operator
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Self, Unpack

from . import _core, _map, _session
from ._args import ReadParams
from ._connection import RING_ENTRIES, Closable, OpenHandle, deadline_after, pause_before
from ._driver import Call
from ._errors import Disconnected, Error, Finished, OutOfMemory, Timeout
from ._map import (
    PUT,
    READ,
    Item,
    Items,
    Keys,
    keys_to_pop,
    reporting_partial,
    stream_keys,
    without_waiting,
)
from ._results import Lease, Tuple
from ._schema import Indices, ReadOptions, describe

__all__ = ["Map", "Session", "open"]


async def open(
    endpoint: str | os.PathLike[str] | None = None,
    *,
    wait: bool = False,
    timeout: float | None = None,
    **options: Any,
) -> "Session":
    """As `libstage.open`. Each try at connecting takes a moment of the loop's executor."""
    deadline = deadline_after(timeout)
    connect = functools.partial(_session.open, endpoint, timeout=timeout, **options)
    while True:
        try:
            return Session(await asyncio.to_thread(connect))
        except Disconnected as absent:
            if not wait:
                raise
            await asyncio.sleep(pause_before(deadline, absent))


class Session:
    """The calls of a `libstage.Session` that can wait, as coroutines. The others are on `sync`."""

    def __init__(self, sync: _session.Session) -> None:
        self.sync = sync

    async def map(
        self,
        name: str,
        dtypes: Sequence[Any] | None = None,
        *,
        watched: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        **description: Any,
    ) -> "Map":
        """As `libstage.Session.map`."""
        flags = _session.open_flags(watched, wait)
        args = name, describe(dtypes, **description), flags, deadline_after(timeout)
        connection = self.sync._connection()
        with Call(Closable(connection)) as call:
            await call.run([(0, _core.Ring.open, args)])
        return Map(self.sync._adopt(connection, name, call.outcomes[0], watched))

    async def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """As `libstage.Session.empty`."""
        deadline = deadline_after(timeout)
        while True:
            try:
                return self.sync.empty(shape, dtype, wait=wait, timeout=0)
            except Timeout as full:
                await asyncio.sleep(pause_before(deadline, full))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.sync.close()


def _end_leases(call: Call, opened: OpenHandle, ack: bool) -> None:
    call.driver.end_lease(opened.handle, [result.token for result in call.outcomes.values()], ack)
    call.outcomes.clear()


@contextlib.contextmanager
def _leasing(opened: OpenHandle) -> Iterator[Call]:
    """Start a call, and nack its leases if the block raises."""
    with Call(opened) as call:
        try:
            yield call
        except BaseException:
            with contextlib.suppress(Error):
                _end_leases(call, opened, False)
            raise


class Map:
    """The calls of a `libstage.Map` that can wait, as coroutines. The others are on `sync`."""

    def __init__(self, sync: _map.Map) -> None:
        self.sync = sync

    async def put(
        self,
        key: int | None,
        values: Any,
        indices: Indices = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> int:
        """As `libstage.Map.put`."""
        opened = self.sync._open(blocking=False)
        mask, tensors = self.sync._schema.pack(values, indices)
        deadline = deadline_after(timeout)
        with Call(opened) as call:
            while not call.outcomes:
                try:
                    await call.run([(0, PUT, (opened.handle, key, mask, deadline, tensors))])
                except OutOfMemory as full:
                    if not wait:
                        raise
                    await asyncio.sleep(pause_before(deadline, full))
                    # Try the blocking put once. It raises if the tuple can never fit the pool.
                    with contextlib.suppress(Timeout):
                        return opened.handle.put_waiting_for_memory(
                            key, mask, deadline_after(0), tensors
                        )
        return int(call.outcomes[0])

    async def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """As `libstage.Map.put_many`."""
        opened = self.sync._open(blocking=False)
        with Call(opened) as call, reporting_partial(call.outcomes):
            for window in self.sync._puts(opened, items, indices, timeout):
                await call.run(window)
        return [key for _, key in sorted(call.outcomes.items())]

    async def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Map.get`."""
        opened = self.sync._open(blocking=False)
        params, order = self.sync._schema.params(indices, **options)
        with Call(opened) as call:
            await call.run([(0, READ, (opened.handle, _core.OP_GET, operator.index(key), params))])
        return self.sync._schema.unpack(call.outcomes[0], order)

    async def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Map.pop`."""
        [(_, values)] = await self._pop([operator.index(key)], indices, options)
        return values

    async def popitem(self, indices: Indices = None, **options: Unpack[ReadOptions]) -> Item:
        """As `libstage.Map.popitem`."""
        return (await self._pop([None], indices, options))[0]

    async def pop_many(
        self, keys: Keys, indices: Indices = None, **options: Unpack[ReadOptions]
    ) -> list[Item]:
        """As `libstage.Map.pop_many`, except that one that fails has taken nothing."""
        return await self._pop(keys_to_pop(keys), indices, options)

    async def _pop(
        self, keys: list[int | None], indices: Indices, options: ReadOptions
    ) -> list[Item]:
        opened = self.sync._open(blocking=False)
        params, order = self.sync._schema.params(indices, **options)
        with _leasing(opened) as call:
            if len(keys) < 2 or keys[0] is None:
                await _take_ready(call, opened, keys, params)
            else:
                await _take_all(call, opened, keys, params)
            items = self.sync._items(keys, call.outcomes, order)
            _end_leases(call, opened, True)
        return items

    async def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> Lease:
        """As `libstage.Map.lease`: `with await m.lease() as (key, values)`."""
        opened = self.sync._open(blocking=False)
        params, _ = self.sync._schema.params(None, **options)
        with _leasing(opened) as call:
            await call.run([(0, READ, (opened.handle, _core.OP_LEASE, key, params))])
            return self.sync._lease_of(opened, call.outcomes[0])

    def __aiter__(self) -> AsyncIterator[Item]:
        """Pop items as they come, until the map is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> AsyncIterator[Item]:
        """As `libstage.Map.items`. A step that fails or is cancelled may be tried again."""
        return _Stream(self, start, options)


class _Stream:
    """The iterator of `Map.items`. Unlike a generator, it survives a timeout or a cancel."""

    def __init__(self, source: Map, start: int | None, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._keys = stream_keys(start)
        self._key = next(self._keys)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            (item,) = await self._source._pop([self._key], None, self._options)
        except Finished:
            raise StopAsyncIteration from None
        self._key = next(self._keys)
        return item


async def _take(
    call: Call, opened: OpenHandle, keys: list[int | None], first: int, params: ReadParams
) -> None:
    params = ReadParams(params.mask, params.deadline, params.flags | _core.AS_POP, params.max_bytes)
    await call.run(
        (position, READ, (opened.handle, _core.OP_LEASE, key, params))
        for position, key in enumerate(keys, first)
    )


async def _take_ready(
    call: Call, opened: OpenHandle, keys: list[int | None], params: ReadParams
) -> None:
    """Wait for the first, and take those of the others that need no wait."""
    await _take(call, opened, keys[:1], 0, params)
    for first in range(1, len(keys), RING_ENTRIES):
        try:
            await _take(
                call, opened, keys[first : first + RING_ENTRIES], first, without_waiting(params)
            )
        except (Timeout, Finished):
            return


async def _take_all(
    call: Call, opened: OpenHandle, keys: list[int | None], params: ReadParams
) -> None:
    """Lease all the keys at once. It waits holding none, since two such calls could deadlock."""
    while True:
        try:
            return await _take(call, opened, keys, 0, without_waiting(params))
        except Timeout:
            _end_leases(call, opened, False)
        with Call(opened) as gets:
            await gets.run(
                (position, READ, (opened.handle, _core.OP_GET, key, params))
                for position, key in enumerate(keys)
            )
