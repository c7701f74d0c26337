"""`libstage.aio.Sharded`."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from .. import _core, _map, aio
from .._aio_ask import ask, query
from .._aio_lease import AsyncLease, AsyncLeases, _send
from .._aio_map import Stream
from .._batches import Items, Keys
from .._errors import Disconnected, Error, Timeout
from .._map import Item, KeyArray
from .._results import Tuple
from .._schema import Indices, ReadOptions
from . import blocking, results
from .batches import BatchRead
from .blocking import Work, batch_of, many_of
from .puts import Put, in_turns
from .reads import Read
from .shards import listed

T = TypeVar("T")


class Sharded:
    """A `libstage.Sharded`, which is `sync`, with its calls as coroutines.

    It is made of one of those, or of a list of maps of either kind.
    """

    def __init__(self, shards: blocking.Sharded | Iterable[aio.Map | _map.Map]) -> None:
        if not isinstance(shards, blocking.Sharded):
            maps = [each.sync if isinstance(each, aio.Map) else each for each in listed(shards)]
            shards = blocking.Sharded(maps)
        self.sync = shards
        self._shards = shards._shards
        self._sessions = [each.session for each in shards.shards]

    def group(self, name: str) -> "Sharded":
        """As `libstage.Sharded.group`."""
        return Sharded(self.sync.group(name))

    @property
    def dead(self) -> "Sharded":
        """As `libstage.Sharded.dead`."""
        return Sharded(self.sync.dead)

    async def _on_shard(self, key: int, work: Callable[[aio.Map], Any]) -> Any:
        index = self._shards.index_of(key)
        try:
            return await work(aio.Map(self._shards.maps[index]))
        except (Disconnected, Timeout) as error:
            raise self._shards.blame(index, error) from None

    async def put(
        self,
        key: int | None,
        values: Any,
        indices: Indices = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> int:
        """As `libstage.Sharded.put`."""
        number = self._shards.new_key() if key is None else _map.checked_key(key)
        await self._on_shard(
            number, lambda shard: shard.put(number, values, indices, wait=wait, timeout=timeout)
        )
        return number

    async def flush(self, *, timeout: float | None = None) -> None:
        """As `libstage.Sharded.flush`."""
        shards = enumerate(map(aio.Map, self._shards.maps))
        await self._shards.together({i: shard.flush(timeout=timeout) for i, shard in shards})

    async def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """As `libstage.Sharded.put_many`."""
        put = Put(self._shards, indices, timeout)
        try:
            for turn in in_turns(items):
                await put.many(turn)
            return put.keys
        except BaseException as error:
            put.tell(error)
            raise

    async def put_batch(
        self,
        keys: Iterable[int] | None,
        columns: Any,
        indices: Indices = None,
        *,
        timeout: float | None = None,
    ) -> KeyArray:
        """As `libstage.Sharded.put_batch`."""
        put = Put(self._shards, indices, timeout)
        try:
            await put.batch(keys, columns)
            return np.array(put.keys, np.int64)
        except BaseException as error:
            put.tell(error)
            raise

    async def _read(self, op: int, key: int | None, indices: Indices, options: ReadOptions) -> Any:
        """As `libstage.aio.Map._read`, for a get, a pop or a lease."""
        if key is not None:
            return await self._on_shard(key, lambda shard: shard._read(op, key, indices, options))
        read = Read(self._shards, indices, options)
        if op == _core.OP_LEASE:
            return await _take(read, read.one(op), _lease)
        return await _take(read, read.pop(), results.item)

    async def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Sharded.get`."""
        values: Tuple = await self._on_shard(key, lambda shard: shard.get(key, indices, **options))
        return values

    async def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Sharded.pop`."""
        values: Tuple = await self._on_shard(key, lambda shard: shard.pop(key, indices, **options))
        return values

    async def popitem(self, indices: Indices = None, **options: Unpack[ReadOptions]) -> Item:
        """As `libstage.Sharded.popitem`."""
        item: Item = await self._read(_core.OP_POP, None, indices, options)
        return item

    async def latest(
        self, after: int | None = None, indices: Indices = None, **options: Unpack[ReadOptions]
    ) -> Item:
        """As `libstage.Sharded.latest`."""
        read = Read(self._shards, indices, options)
        return await _take(read, read.latest(_map.least_after(after)), results.item)

    async def pop_batch(
        self,
        count: int,
        indices: Indices = None,
        *,
        min_count: int = 1,
        linger: float = 0,
        ragged: Iterable[int | str] = (),
        **options: Unpack[ReadOptions],
    ) -> tuple[KeyArray, Tuple]:
        """As `libstage.Sharded.pop_batch`."""
        read = BatchRead(self._shards, indices, options)
        work = batch_of(read, _core.OP_POP_COLUMNS, count, min_count, linger, ragged)
        return await _take(read, work, results.columns)

    async def pop_many(
        self,
        keys: Keys,
        indices: Indices = None,
        *,
        min_count: int = 1,
        linger: float = 0,
        **options: Unpack[ReadOptions],
    ) -> list[Item]:
        """As `libstage.Sharded.pop_many`."""
        return await _take(*many_of(self._shards, keys, indices, min_count, linger, options))

    async def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> AsyncLease:
        """As `libstage.aio.Map.lease`."""
        lease: AsyncLease = await self._read(_core.OP_LEASE, key, None, options)
        return lease

    async def lease_many(
        self, count: int, *, min_count: int = 1, linger: float = 0, **options: Unpack[ReadOptions]
    ) -> AsyncLeases:
        """As `libstage.Sharded.lease_many`."""
        read = BatchRead(self._shards, None, options)
        work = batch_of(read, _core.OP_LEASE_BATCH, count, min_count, linger)
        return await _take(read, work, _leases)

    async def contains(self, key: int) -> bool:
        """As `key in m` for a `libstage.Sharded`."""
        return await query(self._sessions, lambda: key in self.sync)

    async def drop(self, key: int | None = None, *, below: int | None = None) -> int:
        """As `libstage.Sharded.drop`. It goes ahead even if it is cancelled."""
        drop: Callable[..., int] = self.sync.drop
        asking = ask(self._sessions, lambda: drop(key, below=below), daemon=False)
        return await asyncio.shield(asking)

    async def entries(self) -> list[dict[str, Any]]:
        """As `libstage.Sharded.entries`."""
        return await query(self._sessions, self.sync.entries)

    async def size(self) -> int:
        """As `libstage.Sharded.size`."""
        return await query(self._sessions, self.sync.size)

    async def incomplete_size(self) -> int:
        """As `libstage.Sharded.incomplete_size`."""
        return await query(self._sessions, self.sync.incomplete_size)

    async def stats(self) -> dict[str, Any]:
        """As `libstage.Sharded.stats`."""
        return await query(self._sessions, self.sync.stats)

    async def clear(self) -> None:
        """As `libstage.Sharded.clear`."""
        return await ask(self._sessions, self.sync.clear)

    async def finish(self) -> None:
        """As `libstage.Sharded.finish`."""
        return await ask(self._sessions, self.sync.finish)

    async def abort(self, message: str = "the map was aborted") -> None:
        """As `libstage.Sharded.abort`."""
        return await ask(self._sessions, functools.partial(self.sync.abort, message))

    async def reset(self) -> None:
        """As `libstage.Sharded.reset`."""
        return await ask(self._sessions, self.sync.reset)

    async def close(self) -> None:
        """As `libstage.Sharded.close`."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await ask(self._sessions, lambda: self.sync.__exit__(*error), daemon=False)

    def __aiter__(self) -> AsyncIterator[Item]:
        """Pop items as they come, until every shard is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> AsyncIterator[Item]:
        """As `libstage.Sharded.items`."""
        return Stream(self, start, options)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharded, (self.sync,)


async def _take(read: Read, work: Work, make: Callable[[Read], T]) -> T:
    """Run a read, and keep its results with no further wait in which it could be cancelled."""
    try:
        await work
        return _acknowledged(read, make(read)) if read.leases_for_pops else read.keep(make)
    except BaseException:
        read.give_back()
        raise


def _lease(read: Read) -> AsyncLease:
    part = read.parts[0]
    origin = read.shards.schema, part.opened.connection
    return AsyncLease(part.result, results.item(read)[1], origin)


class _Leases(AsyncLeases):
    """Leases of several connections. Each one's are ended, whatever becomes of the others."""

    __slots__ = ()

    def _by_connection(self) -> list[AsyncLeases]:
        runs = itertools.groupby(self, lambda lease: lease._origin[1])
        return [AsyncLeases(leases) for _, leases in runs]

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        with contextlib.ExitStack() as stack:
            for leases in self._by_connection():
                stack.callback(leases.__exit__, kind, error, traceback)

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for leases in self._by_connection():
                stack.push_async_callback(leases.__aexit__, kind, error, traceback)


def _leases(read: Read) -> AsyncLeases:
    schema = read.shards.schema
    leases: AsyncLeases = results.leases(
        read, _Leases, AsyncLease, lambda part: (schema, part.opened.connection)
    )
    return leases


def _acknowledged(read: Read, made: T) -> T:
    """Do what `Read.keep` does for pops, without waiting for any server."""
    for part in read.parts:
        part.opened.handle.check()
    for part in read.parts:
        origin = read.shards.schema, part.opened.connection
        leases = [AsyncLease(each, Tuple(), origin) for each in part.call.outcomes.values()]
        with contextlib.suppress(Error):  # Raising would lose the keys of the parts before it.
            _send(leases, _core.END_ACK)
    return made
