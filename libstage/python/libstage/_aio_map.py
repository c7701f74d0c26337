"""The awaitable calls on a map."""

import asyncio
import contextlib
import operator
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Self, Unpack, cast

from . import _core, _map
from ._aio_ask import ask, drain, query
from ._aio_lease import AsyncLease, AsyncLeases
from ._args import ReadParams, Value
from ._batch_reads import columns_of, is_one_request, items_of, leases_of, ragged_mask, with_terms
from ._batches import Items, Keys, keys_to_pop, pop_ready, put_all, read_all, without_waiting
from ._call import PUT, Call
from ._columns import put_columns
from ._connection import (
    OpenHandle,
    Process,
    deadline_after,
    has_passed,
    pause_before,
)
from ._driver import LoopDriver, in_thread_until_cancelled
from ._errors import Disconnected, Error, Finished, OutOfMemory, Timeout, can_be_waited_out
from ._map import Item, KeyArray
from ._results import Tuple
from ._schema import Indices, ReadOptions


class Map:
    """A `libstage.Map`, which is `sync`, with its calls as coroutines."""

    def __init__(self, sync: _map.Map) -> None:
        self.sync = sync

    def group(self, name: str) -> "Map":
        """As `libstage.Map.group`."""
        return Map(self.sync.group(name))

    @property
    def dead(self) -> "Map":
        """As `libstage.Map.dead`."""
        return Map(self.sync.dead)

    async def _begin(self, deadline: int) -> tuple[OpenHandle, Call]:
        opened = self.sync._opened
        if opened is None or opened.connection.process is not Process.current:
            opened = await in_thread_until_cancelled(lambda: self.sync._open(deadline))
        return opened, Call(LoopDriver.of(opened.connection), opened.handle, deadline)

    async def put(
        self,
        key: int | None,
        values: Any,
        indices: Indices = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> int | Any:
        """As `libstage.Map.put`. A put that cannot be posted at once waits for its answer."""
        if not self.sync.posted:
            deadline = deadline_after(timeout)
            return await self._put(key, *self.sync._schema.pack(values, indices), wait, deadline)
        opened, flags = self.sync._opened, _core.NO_ASK | (_core.WAIT if wait else 0)
        if opened and indices is None and not (opened.nr_unposted or opened.connection.undrained):
            given = opened.handle.put_usual(key, values, timeout, flags)
            if given is not NotImplemented:
                return given
        deadline = deadline_after(timeout)
        mask, tensors = self.sync._schema.pack(values, indices)
        opened, call = await self._begin(deadline)
        driver = LoopDriver.of(opened.connection)
        async with driver.turn_to_post(opened, deadline):
            await drain(opened.connection)
            given = opened.handle.put(key, tensors, deadline, mask, flags)
            if given is NotImplemented:
                # Either the server has to be asked for a buffer, or the window is full.
                with contextlib.suppress(OutOfMemory):
                    tensors = [await driver.into_pool(call, value) for value in tensors]
                    await call.run([(0, _core.Ring.nop, (opened.handle,))])
                given = opened.handle.put(key, tensors, deadline, mask, flags)
            if given is NotImplemented:
                stored = await self._put(key, mask, tensors, wait, deadline)
                given = None if key is None else stored
        return given

    async def flush(self, *, timeout: float | None = None) -> None:
        """As `libstage.Map.flush`. While the map is full, it looks a hundred times a second."""
        deadline = deadline_after(timeout)
        opened, call = await self._begin(deadline)
        while True:
            try:
                await call.run([(0, _core.Ring.nop, (opened.handle,))])
            except Disconnected:
                opened.handle.flush(_core.AT_ONCE, 0)  # This names the puts that may be lost.
                raise
            try:
                opened.handle.flush(0, _core.NO_ASK)
                return
            except Timeout as unfinished:
                await asyncio.sleep(pause_before(deadline, unfinished))

    async def _put(
        self, key: int | None, mask: int, tensors: list[Value], wait: bool, deadline: int
    ) -> int:
        opened, call = await self._begin(deadline)
        driver, flags, placed = LoopDriver.of(opened.connection), _core.NO_ASK, tensors
        while not call.outcomes:
            try:
                await call.run([(0, PUT, (opened.handle, key, mask, deadline, placed, flags))])
            except OutOfMemory as full:
                if not (wait and can_be_waited_out(full)):
                    raise
                # A GPU's memory cannot be waited for.
                if flags & _core.WAIT and "GPU" in str(self.sync.device):
                    raise
                if flags & _core.WAIT and has_passed(deadline):
                    raise Timeout(f"timed out: {full}") from None
                flags, placed = flags | _core.WAIT, []
            except Error as error:
                # A close can come just after the put has been stored.
                if not call.outcomes:
                    call.raise_if_unanswered(error)
                    raise
            if not placed:
                call.errors.clear()
                placed = await driver.gather(call, tensors)
                call.renew()
        return int(call.outcomes[0])

    async def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """As `libstage.Map.put_many`."""
        _, call = await self._begin(deadline_after(timeout))
        return await put_all(call, self.sync._schema, self.sync._is_bounded(), items, indices)

    async def put_batch(
        self,
        keys: Iterable[int] | None,
        columns: Any,
        indices: Indices = None,
        *,
        timeout: float | None = None,
    ) -> KeyArray:
        """As `libstage.Map.put_batch`."""
        _, call = await self._begin(deadline_after(timeout))
        return await put_columns(call, self.sync._schema, keys, columns, indices)

    async def _read(self, op: int, key: int | None, indices: Indices, options: ReadOptions) -> Any:
        """As `libstage.Map._read`. The tuple is kept only once the task is running again."""
        params, order = self.sync._schema.params(indices, **options)
        opened, call = await self._begin(params.deadline)
        try:
            await read_all(call, op, [key], params)
            result = call.outcomes[0]
            values = self.sync._schema.unpack(result, order)
            made = (
                AsyncLease(result, values, (self.sync._schema, opened.connection))
                if op == _core.OP_LEASE
                else (result.key, values)
            )
        except BaseException:
            call.driver.give_back(call.outcomes.values())
            raise
        opened.handle.kept = result
        return made

    async def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Map.get`."""
        values: Tuple = (await self._read(_core.OP_GET, operator.index(key), indices, options))[1]
        return values

    async def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `libstage.Map.pop`."""
        values: Tuple = (await self._read(_core.OP_POP, operator.index(key), indices, options))[1]
        return values

    async def popitem(self, indices: Indices = None, **options: Unpack[ReadOptions]) -> Item:
        """As `libstage.Map.popitem`."""
        item: Item = await self._read(_core.OP_POP, None, indices, options)
        return item

    async def latest(
        self, after: int | None = None, indices: Indices = None, **options: Unpack[ReadOptions]
    ) -> Item:
        """As `libstage.Map.latest`."""
        item: Item = await self._read(_core.OP_LATEST, _map.least_after(after), indices, options)
        return item

    async def _read_batch(
        self, op: int, params: ReadParams, make: Callable[..., Any], *args: object
    ) -> Any:
        """As `libstage.Map._read_batch`."""
        opened, call = await self._begin(params.deadline)
        try:
            await read_all(call, op, [None], params)
            made = make(self.sync._schema, call.outcomes[0], *args)
        except BaseException:
            call.driver.give_back(call.outcomes.values())
            raise
        opened.handle.kept = call.outcomes
        return made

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
        """As `libstage.Map.pop_batch`."""
        params, order = self.sync._schema.params(indices, **options)
        mask = ragged_mask(self.sync._schema, ragged)
        params = with_terms(params, count, min_count, linger, mask)
        batch: tuple[KeyArray, Tuple] = await self._read_batch(
            _core.OP_POP_COLUMNS, params, columns_of, order
        )
        return batch

    async def pop_many(
        self,
        keys: Keys,
        indices: Indices = None,
        *,
        min_count: int = 1,
        linger: float = 0,
        **options: Unpack[ReadOptions],
    ) -> list[Item]:
        """As `libstage.Map.pop_many`, except that one that fails has taken nothing."""
        params, order = self.sync._schema.params(indices, **options)
        wanted = keys_to_pop(keys)
        opened, call = await self._begin(params.deadline)
        if is_one_request(opened.handle, wanted, min_count, linger):
            params = with_terms(params, cast(int, wanted), min_count, linger)
            items: list[Item] = await self._read_batch(_core.OP_POP_BATCH, params, items_of, order)
            return items
        try:
            if isinstance(wanted, int):
                await pop_ready(call, wanted, params)
            else:
                await _pop_together(call, wanted, params)
            items = self.sync._items(wanted, call.outcomes, order)
        except BaseException:
            call.driver.give_back(call.outcomes.values())
            raise
        opened.handle.kept = call.outcomes
        return items

    async def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> AsyncLease:
        """As `libstage.Map.lease`: `async with await m.lease() as (key, values)`.

        That block awaits the answer to its ack. `ack`, `nack` and `renew` send at once, and give an
        answer that may be awaited. A plain `with` only sends.
        """
        lease: AsyncLease = await self._read(_core.OP_LEASE, key, None, options)
        return lease

    async def lease_many(
        self, count: int, *, min_count: int = 1, linger: float = 0, **options: Unpack[ReadOptions]
    ) -> AsyncLeases:
        """As `libstage.Map.lease_many`: `async with await m.lease_many(32) as leases`."""
        params = with_terms(self.sync._schema.params(None, **options)[0], count, min_count, linger)
        opened, _ = await self._begin(params.deadline)
        made = AsyncLeases, AsyncLease, (self.sync._schema, opened.connection)
        leases: AsyncLeases = await self._read_batch(_core.OP_LEASE_BATCH, params, leases_of, *made)
        return leases

    async def contains(self, key: int) -> bool:
        """As `key in m` for a `libstage.Map`."""
        return await query([self.sync.session], lambda: key in self.sync)

    async def drop(self, key: int | None = None, *, below: int | None = None) -> int:
        """As `libstage.Map.drop`. It goes ahead even if it is cancelled."""
        drop: Callable[..., int] = self.sync.drop
        # As a task of its own, it comes after the reads that have just been cancelled.
        asking = ask([self.sync.session], lambda: drop(key, below=below), daemon=False)
        return await asyncio.shield(asking)

    async def entries(self) -> list[dict[str, Any]]:
        """As `libstage.Map.entries`."""
        return await query([self.sync.session], self.sync.entries)

    async def size(self) -> int:
        """As `libstage.Map.size`."""
        return await query([self.sync.session], self.sync.size)

    async def incomplete_size(self) -> int:
        """As `libstage.Map.incomplete_size`."""
        return await query([self.sync.session], self.sync.incomplete_size)

    async def stats(self) -> dict[str, Any]:
        """As `libstage.Map.stats`."""
        return await query([self.sync.session], self.sync.stats)

    async def clear(self) -> None:
        """As `libstage.Map.clear`."""
        return await ask([self.sync.session], self.sync.clear)

    async def finish(self) -> None:
        """As `libstage.Map.finish`."""
        return await ask([self.sync.session], self.sync.finish)

    async def abort(self, message: str = "the map was aborted") -> None:
        """As `libstage.Map.abort`."""
        return await ask([self.sync.session], lambda: self.sync.abort(message))

    async def reset(self) -> None:
        """As `libstage.Map.reset`."""
        return await ask([self.sync.session], self.sync.reset)

    async def close(self) -> None:
        """As `libstage.Map.close`."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await ask([self.sync.session], lambda: self.sync.__exit__(*error), daemon=False)

    def __aiter__(self) -> AsyncIterator[Item]:
        """Pop items as they come, until the map is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> AsyncIterator[Item]:
        """As `libstage.Map.items`. A step that fails or is cancelled may be tried again."""
        return Stream(self, start, options)


class Stream:
    """The iterator of `Map.items`. Unlike a generator, it survives a timeout or a cancel."""

    def __init__(self, source: Map, start: int | None, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._key = None if start is None else operator.index(start)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            item: Item = await self._source._read(_core.OP_POP, self._key, None, self._options)
        except Finished:
            raise StopAsyncIteration from None
        if self._key is not None:
            self._key += 1
        return item


async def _pop_together(call: Call, keys: list[int], params: ReadParams) -> None:
    """Pop all the keys at once. It waits holding none, since two such calls could deadlock."""
    while True:
        await read_all(Call(call.driver, call.handle, call.deadline), _core.OP_GET, keys, params)
        try:
            call.renew()
            return await read_all(call, _core.OP_POP, keys, without_waiting(params))
        except Timeout:
            if has_passed(call.deadline):
                raise
        call.driver.give_back(call.outcomes.values())
        call.outcomes.clear()
