"""`libstage.Sharded`."""

import operator
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, Self, TypeVar, Unpack, overload

import numpy as np

from .. import _core
from .._batch_reads import ragged_mask, with_terms
from .._batches import Items, Keys, keys_to_pop
from .._call import keep_a_spare_ring
from .._errors import Disconnected, Finished, InvalidArgument, Timeout
from .._lease import Lease, Leases
from .._map import Item, KeyArray, Map, least_after
from .._results import Tuple
from .._schema import Indices, ReadOptions
from . import loop, results
from .batches import BatchRead
from .named import NamedRead
from .puts import Put, in_turns
from .reads import Read
from .shards import Shards

T = TypeVar("T")
Work = Coroutine[Any, Any, None]

# A timeout that has passed at once. Unlike 0, it gives a silent server only the grace.
_INSTANT = 1e-9
# The members of a map's statistics that make no sum.
_NOT_SUMMED = {"size", "flags", "state", "nr_fields", "writers", "finished_writers", "age"}


def batch_of(
    read: BatchRead,
    op: int,
    count: int,
    min_count: int,
    linger: float,
    ragged: Iterable[int | str] = (),
) -> Work:
    """Check the terms of a batch, and give the coroutine that gathers it."""
    mask = ragged_mask(read.shards.schema, ragged)
    terms: tuple[int, ...] = with_terms(read.params, count, min_count, linger, mask)
    return read.batch(op, *terms[len(read.params) :])


def many_of(
    shards: Shards,
    keys: Keys,
    indices: Indices,
    min_count: int,
    linger: float,
    options: ReadOptions,
) -> tuple[Read, Work, Callable[[Read], list[Item]]]:
    """Give the read of a `pop_many`, its coroutine, and what makes its pairs."""
    wanted = keys_to_pop(keys) or []
    if isinstance(wanted, int):
        batch = BatchRead(shards, indices, options)
        return batch, batch_of(batch, _core.OP_POP_BATCH, wanted, min_count, linger), results.items
    if min_count != 1 or linger:
        raise InvalidArgument("min_count and linger are for a count, not for a list of keys")
    read, named = NamedRead(shards, indices, options), wanted
    return read, read.pop_all(named), lambda read: results.named_items(read, named)


class Sharded:
    """One map over several handles, usually of as many servers. A hash of a key picks its shard.

    Every process must list the same shards in the same order. The calls are those of `Map`. A read
    of the next key takes from whichever shard has one, those on this host first. Order and bounds
    hold for each shard by itself.

    A request for a shard whose server is gone raises `Disconnected`, which names it. Reads of the
    next key carry on with the others: they raise that error once, when they first have to wait,
    and again in the place of `Finished`.
    """

    _opened = None
    """For the iterator of `Map.items`: with no one handle to read, it always calls `_read`."""

    def __init__(self, shards: Iterable[Map]) -> None:
        self._shards = Shards(shards)
        self._views: dict[str | None, Sharded] = {}
        self.shards = self._shards.maps
        first = self.shards[0]
        self.name = first.name
        self.names, self.dtypes, self.shapes = first.names, first.dtypes, first.shapes
        self.groups, self.ordered = first.groups, first.ordered

    def shard_of(self, key: int) -> int:
        """Give the position in `shards` of the one that has a key, as `stage_shard_of` does."""
        return self._shards.index_of(key)

    def group(self, name: str) -> "Sharded":
        """As `Map.group`."""
        return self._view(name, [shard.group(name) for shard in self.shards])

    @property
    def dead(self) -> "Sharded":
        """As `Map.dead`."""
        return self._view(None, [shard.dead for shard in self.shards])

    def _view(self, name: str | None, parts: list[Map]) -> "Sharded":
        view = self._views.get(name)
        if view is None or view.shards != tuple(parts):
            view = self._views[name] = Sharded(parts)
        return view

    def _run(self, work: Work) -> None:
        """As any blocking call, this one must not overtake what the caller's own loop has sent."""
        for index in range(len(self.shards)):
            opened = self._shards.opened(index)
            if opened and opened.connection.undrained and loop.is_nested():
                opened.connection.drain()
        loop.run(work)

    def put(
        self,
        key: int | None,
        values: Any,
        indices: Indices = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> int:
        """As `Map.put`. For None, this process picks a key of 2**62 or more."""
        number = self._shards.new_key() if key is None else key
        self._shards.on(
            self.shard_of(number),
            lambda shard: shard.put(number, values, indices, wait=wait, timeout=timeout),
        )
        return operator.index(number)

    def flush(self, *, timeout: float | None = None) -> None:
        """As `Map.flush`, with `timeout` for each shard."""
        self._shards.on_each(lambda shard: shard.flush(timeout=timeout))

    def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """As `Map.put_many`. Only a list or a tuple has many items in flight at once."""
        put = Put(self._shards, indices, timeout)
        try:
            for turn in in_turns(items):
                self._run(put.many(turn))
            return put.keys
        except BaseException as error:
            put.tell(error)
            raise

    def put_batch(
        self,
        keys: Iterable[int] | None,
        columns: Any,
        indices: Indices = None,
        *,
        timeout: float | None = None,
    ) -> KeyArray:
        """As `Map.put_batch`, in one request for each shard.

        If a row fails, later ones may be stored all the same: `partial` lists all, as for
        `put_many`.
        """
        put = Put(self._shards, indices, timeout)
        try:
            self._run(put.batch(keys, columns))
            return np.array(put.keys, np.int64)
        except BaseException as error:
            put.tell(error)
            raise

    def _read(self, op: int, key: int | None, indices: Indices, options: ReadOptions) -> Any:
        """As `Map._read`, for a get, a pop or a lease."""
        if key is not None:
            index = self.shard_of(key)
            return self._shards.on(index, lambda shard: shard._read(op, key, indices, options))
        read = Read(self._shards, indices, options)
        made = self._read_nearest(op, read, options)
        if made is not None:
            return made
        if op == _core.OP_LEASE:
            return self._take(read, read.one(op), _lease)
        return self._take(read, read.pop(), results.item)

    def _read_nearest(self, op: int, read: Read, options: ReadOptions) -> Any:
        """Try the shard whose turn it is, which on a busy map spares the read an event loop."""
        shards = self._shards
        hurried = _core.AT_ONCE < read.params.deadline < time.monotonic_ns() + _core.MOMENT
        for index in shards.nearest_first()[:1]:
            # A blocking call would first wait a moment for what the loop has sent.
            if (opened := shards.opened(index)) and not (hurried and opened.connection.undrained):
                shards.served(index)
                asked_at = time.monotonic_ns()
                try:
                    at_once: ReadOptions = {**options, "timeout": _INSTANT}
                    return self.shards[index]._read(op, None, read.order, at_once)
                except Timeout:
                    # A read that does not wait owes a slow shard more than the grace.
                    if read.params.deadline != _core.AT_ONCE:
                        read.note_nothing_from(index, asked_at)
                except (Finished, Disconnected):
                    pass
        return None

    def _take(self, read: Read, work: Work, make: Callable[[Read], T]) -> T:
        """Run a read, and keep its results once `make` has made values of them."""
        try:
            self._run(work)
            for part in read.parts:
                keep_a_spare_ring(part.opened.connection.context)
            return read.keep(make)
        except BaseException:
            read.give_back()
            raise

    def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `Map.get`."""
        values: Tuple = self._read(_core.OP_GET, operator.index(key), indices, options)[1]
        return values

    def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """As `Map.pop`."""
        values: Tuple = self._read(_core.OP_POP, operator.index(key), indices, options)[1]
        return values

    def popitem(self, indices: Indices = None, **options: Unpack[ReadOptions]) -> Item:
        """Pop the next key of whichever shard has one."""
        item: Item = self._read(_core.OP_POP, None, indices, options)
        return item

    def latest(
        self, after: int | None = None, indices: Indices = None, **options: Unpack[ReadOptions]
    ) -> Item:
        """As `Map.latest`. It asks every shard, so a map of one server suits it better."""
        read = Read(self._shards, indices, options)
        return self._take(read, read.latest(least_after(after)), results.item)

    def pop_batch(
        self,
        count: int,
        indices: Indices = None,
        *,
        min_count: int = 1,
        linger: float = 0,
        ragged: Iterable[int | str] = (),
        **options: Unpack[ReadOptions],
    ) -> tuple[KeyArray, Tuple]:
        """As `Map.pop_batch`. The counts are of all shards together."""
        read = BatchRead(self._shards, indices, options)
        work = batch_of(read, _core.OP_POP_COLUMNS, count, min_count, linger, ragged)
        return self._take(read, work, results.columns)

    def pop_many(
        self,
        keys: Keys,
        indices: Indices = None,
        *,
        min_count: int = 1,
        linger: float = 0,
        **options: Unpack[ReadOptions],
    ) -> list[Item]:
        """As `Map.pop_many`, except that one that fails has taken nothing."""
        # No star in the last call: Python would look for signals after it, and lose the batch.
        read, work, make = many_of(self._shards, keys, indices, min_count, linger, options)
        return self._take(read, work, make)

    def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> Lease:
        """As `Map.lease`."""
        lease: Lease = self._read(_core.OP_LEASE, key, None, options)
        return lease

    def lease_many(
        self, count: int, *, min_count: int = 1, linger: float = 0, **options: Unpack[ReadOptions]
    ) -> Leases[Lease]:
        """As `Map.lease_many`. The counts are of all shards together."""
        read, schema = BatchRead(self._shards, None, options), self._shards.schema
        leases: Leases[Lease] = self._take(
            read,
            batch_of(read, _core.OP_LEASE_BATCH, count, min_count, linger),
            lambda read: results.leases(read, Leases, Lease, lambda _: schema),
        )
        return leases

    def __iter__(self) -> Iterator[Item]:
        """Pop items as they come, until every shard is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> Iterator[Item]:
        """As `Map.items`. Consecutive keys come in their order, whichever shards they are in."""
        return Map.items(self, start, **options)  # type: ignore[arg-type]

    def __contains__(self, key: object) -> bool:
        """As `key in m` for a `Map`."""
        try:
            index = self.shard_of(key)  # type: ignore[arg-type]
        except (TypeError, InvalidArgument):
            return False
        return self._shards.on(index, lambda shard: key in shard)

    @overload
    def drop(self, key: int) -> bool: ...
    @overload
    def drop(self, *, below: int) -> int: ...
    def drop(self, key: int | None = None, *, below: int | None = None) -> int:
        """As `Map.drop`."""
        if key is not None and below is None:
            return self._shards.on(self.shard_of(key), lambda shard: shard.drop(key))
        if key is None and below is not None:
            return sum(self._shards.on_each(lambda shard: shard.drop(below=below)))
        raise InvalidArgument("drop takes either a key or below=")

    def entries(self) -> list[dict[str, Any]]:
        """As `Map.entries`."""
        listed = [entry for entries in self._shards.on_each(Map.entries) for entry in entries]
        return sorted(listed, key=operator.itemgetter("key"))

    def size(self) -> int:
        """As `Map.size`."""
        return sum(self._shards.on_each(Map.size))

    def incomplete_size(self) -> int:
        """As `Map.incomplete_size`."""
        return sum(self._shards.on_each(Map.incomplete_size))

    def stats(self) -> dict[str, Any]:
        """Give the sums of the counters of `Map.stats`, and under "shards" each one's own."""
        each = self._shards.on_each(Map.stats)
        counters = [name for name, value in each[0].items() if type(value) is int]
        return {
            **{
                name: sum(one[name] for one in each) for name in counters if name not in _NOT_SUMMED
            },
            "finished": all(one["finished"] for one in each),
            "aborted": any(one["aborted"] for one in each),
            "shards": each,
        }

    def clear(self) -> None:
        """As `Map.clear`, on one shard after another."""
        self._shards.on_each(Map.clear)

    def finish(self) -> None:
        """As `Map.finish`, on one shard after another."""
        self._shards.on_each(Map.finish)

    def abort(self, message: str = "the map was aborted") -> None:
        """As `Map.abort`, on one shard after another."""
        self._shards.on_each(lambda shard: shard.abort(message))

    def reset(self) -> None:
        """As `Map.reset`, on one shard after another."""
        self._shards.on_each(Map.reset)

    def close(self) -> None:
        """Close the handle of every shard."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._shards.on_each(lambda shard: shard.__exit__(kind, error, traceback))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharded, (self.shards,)

    def __repr__(self) -> str:
        return f"<libstage.Sharded {self.name!r} in {len(self.shards)} shards>"


def _lease(read: Read) -> Lease:
    return Lease(read.parts[0].result, results.item(read)[1], read.shards.schema)
