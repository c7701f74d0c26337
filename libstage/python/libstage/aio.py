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
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _core, _map, _session
from ._connection import RING_ENTRIES, Gate, Link, deadline_after, pause_before
from ._driver import Call
from ._errors import Disconnected, Error, Finished, OutOfMemory, Timeout
from ._map import PUT, READ, Item, Items, Keys, at_once, keys_to_pop, storing, stream_keys
from ._results import Lease, Tuple
from ._schema import Indices, ReadOptions, describe

if TYPE_CHECKING:
    from ._core import Terms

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
        with Call(Gate(connection)) as call:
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


def _settle(call: Call, link: Link, ack: bool) -> None:
    call.driver.settle(link.handle, [result[4] for result in call.outcomes.values()], ack)
    call.outcomes.clear()


@contextlib.contextmanager
def _leasing(link: Link) -> Iterator[Call]:
    """Give back the call's leases unless the block ends well."""
    with Call(link) as call:
        try:
            yield call
        except BaseException:
            with contextlib.suppress(Error):
                _settle(call, link, False)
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
        link = self.sync._open(blocking=False)
        mask, tensors = self.sync._schema.pack(values, indices)
        deadline = deadline_after(timeout)
        with Call(link) as call:
            while not call.outcomes:
                try:
                    await call.run([(0, PUT, (link.handle, key, mask, deadline, tensors))])
                except OutOfMemory as full:
                    if not wait:
                        raise
                    await asyncio.sleep(pause_before(deadline, full))
                    # This raises if no wait could help.
                    with contextlib.suppress(Timeout):
                        return link.handle.put_patiently(key, mask, deadline_after(0), tensors)
        return int(call.outcomes[0])

    async def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """As `libstage.Map.put_many`."""
        link = self.sync._open(blocking=False)
        with Call(link) as call, storing(call.outcomes):
            for window in self.sync._puts(link, items, indices, timeout):
                await call.run(window)
        return [key for _, key in sorted(call.outcomes.items())]

    async def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Map.get`."""
        link = self.sync._open(blocking=False)
        terms, order = self.sync._schema.terms(indices, **options)
        with Call(link) as call:
            await call.run([(0, READ, (link.handle, _core.OP_GET, operator.index(key), terms))])
        return self.sync._schema.unpack(call.outcomes[0], order)

    async def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Map.pop`."""
        return (await self._pop([operator.index(key)], indices, options))[0][1]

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
        link = self.sync._open(blocking=False)
        terms, order = self.sync._schema.terms(indices, **options)
        with _leasing(link) as call:
            if len(keys) < 2 or keys[0] is None:
                await _take_ready(call, link, keys, terms)
            else:
                await _take_all(call, link, keys, terms)
            items = self.sync._items(keys, call.outcomes, order)
            _settle(call, link, True)
        return items

    async def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> Lease:
        """As `libstage.Map.lease`: `with await m.lease() as (key, values)`."""
        link = self.sync._open(blocking=False)
        terms, _ = self.sync._schema.terms(None, **options)
        with _leasing(link) as call:
            await call.run([(0, READ, (link.handle, _core.OP_LEASE, key, terms))])
            return self.sync._lease_of(link, call.outcomes[0])

    def __aiter__(self) -> AsyncIterator[Item]:
        """Pop items as they come, until the map is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> AsyncIterator[Item]:
        """As `libstage.Map.items`. A step that fails or is cancelled may be tried again."""
        return _Stream(self, start, options)


class _Stream:
    """A generator would end at the first timeout or cancel, as if the map were finished."""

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


async def _take(call: Call, link: Link, keys: list[int | None], first: int, terms: "Terms") -> None:
    mask, deadline, flags, max_bytes = terms
    terms = mask, deadline, flags | _core.AS_POP, max_bytes
    await call.run(
        (position, READ, (link.handle, _core.OP_LEASE, key, terms))
        for position, key in enumerate(keys, first)
    )


async def _take_ready(call: Call, link: Link, keys: list[int | None], terms: "Terms") -> None:
    """Wait for the first, and take those of the others that need no wait."""
    await _take(call, link, keys[:1], 0, terms)
    for first in range(1, len(keys), RING_ENTRIES):
        try:
            await _take(call, link, keys[first : first + RING_ENTRIES], first, at_once(terms))
        except (Timeout, Finished):
            return


async def _take_all(call: Call, link: Link, keys: list[int | None], terms: "Terms") -> None:
    """Hold none of the keys while waiting for another, since two such calls could deadlock."""
    while True:
        try:
            return await _take(call, link, keys, 0, at_once(terms))
        except Timeout:
            _settle(call, link, False)
        with Call(link) as gets:
            await gets.run(
                (position, READ, (link.handle, _core.OP_GET, key, terms))
                for position, key in enumerate(keys)
            )
