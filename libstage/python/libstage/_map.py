"""The blocking calls on a map."""

import errno
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._args import ReadParams
from ._batch_reads import columns_of, is_one_request, items_of, leases_of, ragged_mask, with_terms
from ._batches import Items, Keys, keys_to_pop, pop_ready, put_all, read_all
from ._call import Call, Driver
from ._columns import put_columns
from ._connection import OpenHandle, deadline_after
from ._errors import Error, Finished, Imported, InvalidArgument, OutOfMemory, can_be_waited_out
from ._handle import MapHandle
from ._lease import Lease, Leases
from ._results import Tuple
from ._schema import Indices, ReadOptions

Item: TypeAlias = tuple[int, Tuple]
KeyArray: TypeAlias = NDArray[np.int64]

_POP, _LEASE, _WAIT = _core.OP_POP, _core.OP_LEASE, _core.WAIT


def checked_key(key: int) -> int:
    """Give a key as a Python integer."""
    if not -(2**63) <= operator.index(key) < 2**63:
        raise InvalidArgument("the key does not fit in 64 bits with a sign")
    return operator.index(key)


def least_after(after: int | None) -> int:
    """Give the least key that will do for a `Map.latest`."""
    return -(2**63) if after is None else operator.index(after) + 1


def _can_get(handle: _core.Handle, key: int) -> bool:
    """Ask a server of 0.1.0 for a key in the only way that it knows, which misses a leased one."""
    params = ReadParams(0, _core.AT_ONCE, _core.NOWAIT | _core.TO_HOST, max_bytes=1)
    try:
        handle.read(_core.OP_GET, key, params)
    except Error as error:
        if error.errno not in (errno.E2BIG, errno.ENODATA, errno.EAGAIN, errno.EPIPE):
            raise
        return error.errno in (errno.E2BIG, errno.ENODATA)
    return True


def _borrow_call(opened: OpenHandle, deadline: int) -> Call:
    try:
        driver = opened.connection.spare_drivers.pop()
    except IndexError:
        driver = Driver(opened.connection)
    return Call(driver, opened.handle, deadline)


class Map(MapHandle):
    """A handle on a map of tuples under integer keys, from `Session.map`.

    Any thread may use it. After a fork, or unpickled in another process, it opens the map anew.
    `indices` chooses fields by position or name, in any order. Every read takes these `options`:

    - `timeout` is in seconds: None, the default, waits for ever, and 0 not at all.
    - `to_host=True` copies a GPU map's tensors to the host.
    - `max_bytes` makes a read of a larger payload fail with `TooLarge`, and take nothing.

    Each option of the map's description is an attribute.
    """

    def put(
        self,
        key: int | None,
        values: Any,
        indices: Indices = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> int | Any:
        """Give some or all fields of a key, waiting for room, and return the key.

        A key of None takes the next unused one. `values` is a list or tuple with a value for each
        chosen field, a dictionary by name, or the array of a single field. An array that lies in
        the pool is not copied, so write nothing to it afterwards. If the pool is full this raises
        `OutOfMemory`, or with `wait` waits for memory too.

        On a `posted` handle it returns the key as it was given, once the put is queued. It may
        instead raise the error of an earlier put, as `flush` does, and then queues nothing.
        """
        opened, flags = self._opened, _WAIT if wait else 0
        if opened is not None and indices is None and not opened.connection.undrained:
            try:
                stored = opened.handle.put_usual(key, values, timeout, flags)
                if stored is not NotImplemented:
                    return stored
            except OutOfMemory as full:
                if not (wait and can_be_waited_out(full)):
                    raise
        deadline = deadline_after(timeout)
        handle = self._open(deadline).handle
        mask, tensors = self._schema.pack(values, indices)
        try:
            return handle.put(key, tensors, deadline, mask, flags)
        except OutOfMemory as full:
            if not (wait and can_be_waited_out(full)):
                raise
        return handle.put_waiting_for_memory(key, mask, deadline, tensors)

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until this handle's posted puts are stored, or raise the oldest one's error.

        That error has `late` set, and the put's `key`. Each is raised once. A flush that times out
        withdraws nothing.
        """
        deadline = deadline_after(timeout)
        self._open(deadline).handle.flush(deadline, 0)

    def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """Put pairs of a key and values with many in flight at once, and return their keys.

        If one fails, those that wait are withdrawn, and the exception's `partial` lists the
        position in `items` and the key of each that was stored, which may include later ones. Its
        `unanswered` lists the positions of those whose fate the server did not tell in time.
        """
        deadline = deadline_after(timeout)
        opened = self._open(deadline)
        if self.posted:
            opened.handle.await_batches(deadline)
        call = _borrow_call(opened, deadline)
        try:
            put_all(call, self._schema, self._is_bounded(), items, indices).send(None)
        except StopIteration as done:
            keys: list[int] = done.value
        finally:
            opened.connection.spare_drivers.append(call.driver)
        return keys

    def put_batch(
        self,
        keys: Iterable[int] | None,
        columns: Any,
        indices: Indices = None,
        *,
        timeout: float | None = None,
    ) -> KeyArray | Any:
        """Put a key for each row of some columns in one request, and return the keys.

        With None the map picks them. `columns` are given as the values of a `put` are. Each is an
        array whose first dimension counts the keys, a `Ragged`, or a list with a value for each
        key. The rows enter in order. If one fails, the exception's `stored` counts those before it.

        On a `posted` handle it returns once the batch is queued, as `put` does, and gives None for
        keys that the map is to pick.
        """
        deadline = deadline_after(timeout)
        opened = self._open(deadline)
        call = _borrow_call(opened, deadline)
        poster = opened.handle if self.posted else None
        try:
            put_columns(call, self._schema, keys, columns, indices, poster).send(None)
        except StopIteration as done:
            stored: KeyArray = done.value
        finally:
            opened.connection.spare_drivers.append(call.driver)
        return stored

    def _is_bounded(self) -> bool:
        return bool(self.capacity or self.memory_limit)

    def _read(self, op: int, key: int | None, indices: Indices, options: ReadOptions) -> Any:
        """Return a `Lease` for a lease, and otherwise the key and the values.

        Python runs a signal's handler where a function begins, where a loop goes round, and after
        a call into C. So from setting `kept` to the user's code there must be none of those.
        """
        opened, result, order = self._opened, None, None
        if opened is not None and indices is None and not opened.connection.undrained:
            result = opened.handle.read_usual(op, key, options)
            if result is not None and result.named and op != _LEASE:
                return result.kept_item
        if opened is None or result is None:
            params, order = self._schema.params(indices, **options)
            opened = self._open(params.deadline)
            try:
                result = opened.handle.read(op, key, params)
            except Imported:
                result = self._read_after_import(opened, op, key, params)
        try:
            if op == _LEASE:
                made: Any = Lease(result, self._schema.unpack(result), self._schema)
            else:
                made = result.key, self._schema.unpack(result, order)
        except BaseException:
            result.give_back()
            raise
        opened.handle.kept = result
        return made

    def _read_after_import(
        self, opened: OpenHandle, op: int, key: int | None, params: ReadParams
    ) -> _core.Result:
        while True:
            try:
                return opened.handle.read(op, key, params)
            except Imported:
                pass

    def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """Wait for a key to be complete, and return read-only views. The map keeps the tuple."""
        values: Tuple = self._read(_core.OP_GET, operator.index(key), indices, options)[1]
        return values

    def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """Wait for a key to be complete, and take fields of it. The last frees its slot."""
        opened = self._opened
        # The usual case of `_read` is spelled out, to save its call.
        if not (opened is None or key is None or opened.connection.undrained) and indices is None:
            result = opened.handle.read_usual(_POP, key, options)
            if result is not None:
                return result.kept_values
        values: Tuple = self._read(_POP, operator.index(key), indices, options)[1]
        return values

    def popitem(self, indices: Indices = None, **options: Unpack[ReadOptions]) -> Item:
        """Pop the next key: the smallest if the map is ordered, and otherwise the oldest."""
        item: Item = self._read(_POP, None, indices, options)
        return item

    def latest(
        self, after: int | None = None, indices: Indices = None, **options: Unpack[ReadOptions]
    ) -> Item:
        """Wait for a complete key above `after`, and return the largest. The map keeps it."""
        item: Item = self._read(_core.OP_LATEST, least_after(after), indices, options)
        return item

    def _read_batch(
        self, op: int, params: ReadParams, make: Callable[..., Any], *args: object
    ) -> Any:
        """Return what `make` makes of the schema, the result and `args`. See `_read`."""
        opened = self._open(params.deadline)
        result = self._read_after_import(opened, op, None, params)
        try:
            made = make(self._schema, result, *args)
        except BaseException:
            result.give_back()
            raise
        opened.handle.kept = result
        return made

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
        """Pop the next keys as `pop_many` does, and return them with an array for each field.

        That has a row for each key. A field in `ragged` may differ in its first dimension, and
        comes as a `Ragged`. Any other mismatch raises `InvalidArgument`, and takes nothing.
        """
        opened = self._opened
        if not (opened is None or linger or opened.connection.undrained) and indices is None:
            result = opened.handle.pop_batch_usual(count, min_count, ragged, options)
            if result is not None:
                usual: tuple[KeyArray, Tuple] = result.kept_item
                return usual
        params, order = self._schema.params(indices, **options)
        params = with_terms(params, count, min_count, linger, ragged_mask(self._schema, ragged))
        batch: tuple[KeyArray, Tuple] = self._read_batch(
            _core.OP_POP_COLUMNS, params, columns_of, order
        )
        return batch

    def pop_many(
        self,
        keys: Keys,
        indices: Indices = None,
        *,
        min_count: int = 1,
        linger: float = 0,
        **options: Unpack[ReadOptions],
    ) -> list[Item]:
        """Pop several keys, and return pairs of a key and values.

        Given a number, it takes the next keys once that many are ready, or once `min_count` have
        been ready for `linger` seconds. A finished stream gives what is left. Given keys, it waits
        for all of them. If it fails, the `partial` of the `Error` has the pairs that were taken.
        """
        params, order = self._schema.params(indices, **options)
        opened, wanted = self._open(params.deadline), keys_to_pop(keys)
        if is_one_request(opened.handle, wanted, min_count, linger):
            params = with_terms(params, cast(int, wanted), min_count, linger)
            items: list[Item] = self._read_batch(_core.OP_POP_BATCH, params, items_of, order)
            return items
        call = _borrow_call(opened, params.deadline)
        try:
            try:
                if isinstance(wanted, int):
                    pop_ready(call, wanted, params).send(None)
                else:
                    read_all(call, _POP, wanted, params).send(None)
            except StopIteration:
                pass
            except Error as error:
                partial = self._items(wanted, call.outcomes, order)
                opened.handle.kept = call.outcomes
                error.partial, call.outcomes = partial, {}
                raise
            items = self._items(wanted, call.outcomes, order)
        except BaseException:
            if call.outcomes:
                call.driver.give_back(call.outcomes.values())
            opened.connection.spare_drivers += [call.driver]
            raise
        # Unlike append(), this is no call: see `_read`.
        opened.connection.spare_drivers += [call.driver]
        opened.handle.kept = call.outcomes
        return items

    def _items(
        self, wanted: list[int] | int, outcomes: dict[int, Any], order: Sequence[int] | None
    ) -> list[Item]:
        """Give the pairs that were read: named keys in the caller's order, others as they came."""
        positions = outcomes if isinstance(wanted, int) else sorted(outcomes)
        results = map(outcomes.__getitem__, positions)
        return [
            (
                each.key,
                each.tensors if each.named and not order else self._schema.unpack(each, order),
            )
            for each in results
        ]

    def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> Lease:
        """Borrow all that remains of a key, or of the next one, while other readers wait.

        If the lease is dropped, the session closes or the process dies before `Lease.ack`, the key
        is offered again.
        """
        lease: Lease = self._read(_LEASE, key, None, options)
        return lease

    def lease_many(
        self, count: int, *, min_count: int = 1, linger: float = 0, **options: Unpack[ReadOptions]
    ) -> Leases[Lease]:
        """Lease the next keys, when `pop_many` would take them.

        A key that has been delivered before comes alone, so that it cannot condemn others.
        """
        params = with_terms(self._schema.params(None, **options)[0], count, min_count, linger)
        leases: Leases[Lease] = self._read_batch(
            _core.OP_LEASE_BATCH, params, leases_of, Leases, Lease, self._schema
        )
        return leases

    def __iter__(self) -> Iterator[Item]:
        """Pop items as they come, until the map is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> Iterator[Item]:
        """Pop consecutive keys, or from None whichever are next, until the map is finished.

        A step that times out or is interrupted may be tried again.
        """
        stream = _Stream(None if start is None else operator.index(start), options, Finished)
        stream._source = self
        return stream

    def __contains__(self, key: object) -> bool:
        """Say whether a complete key is there, even if it is leased. This takes nothing."""
        try:
            number = operator.index(key)  # type: ignore[arg-type]
        except TypeError:
            return False
        if not -(2**63) <= number < 2**63:
            return False
        handle = self._open().handle
        try:
            return bool(handle.contains(number))
        except Error as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
        return _can_get(handle, number)

    @overload
    def drop(self, key: int) -> bool: ...
    @overload
    def drop(self, *, below: int) -> int: ...
    def drop(self, key: int | None = None, *, below: int | None = None) -> int:
        """Remove a key in any state, void its leases, and say whether it was there.

        With `below`, do so for every lower key and return how many. Until a reset, puts and reads
        of such keys then raise `Stale`.
        """
        if key is not None and below is None:
            return bool(self._open().handle.drop(checked_key(key), False))
        if key is None and below is not None:
            return self._open().handle.drop(checked_key(below), True)
        raise InvalidArgument("drop takes either a key or below=")

    def entries(self) -> list[dict[str, Any]]:
        """List the keys, each with the members of `struct stage_key_info`. Times are in ns.

        `state`, `fields` and `groups` are given by name. The server is asked a page at a time, so
        a key that comes or goes meanwhile may be left out.
        """
        handle = self._open().handle
        records, cursor = handle.entries(0)
        while cursor:
            page, cursor = handle.entries(cursor)
            records += page
        return list(map(self._schema.entry, records))

    def size(self) -> int:
        """Count the complete keys, with those partly popped or leased."""
        return self._open().handle.size()

    def incomplete_size(self) -> int:
        """Count the keys that still lack a field."""
        return self._open().handle.incomplete_size()

    def stats(self) -> dict[str, Any]:
        """Give the members of `struct stage_map_stats`, with `finished` and `aborted`."""
        stats = self._open().handle.stats()
        stats["finished"] = bool(stats["state"] & _core.STATE_FINISHED)
        stats["aborted"] = bool(stats["state"] & _core.STATE_ABORTED)
        return stats

    def clear(self) -> None:
        """Drop all keys. Waiting puts go ahead, and readers keep waiting."""
        self._open().handle.control(_core.OP_CLEAR)

    def finish(self) -> None:
        """Say that one writer is done. The last of the map's `writers` ends the stream."""
        self._open().handle.control(_core.OP_FINISH)

    def abort(self, message: str = "the map was aborted") -> None:
        """Fail every waiting and later put and read with `Aborted` and this message."""
        self._open().handle.abort(message.replace("\0", "\\0").encode(errors="backslashreplace"))

    def reset(self) -> None:
        """Clear the map and undo `finish` and `abort`, for the next epoch."""
        self._open().handle.control(_core.OP_RESET)


class _Stream(_core.Items):
    """The iterator of `Map.items`."""

    _source: Map

    def _read(self, key: int | None) -> Item:
        """Make a step that the extension does not, and give it what it needs for the next."""
        opened = self._source._opened
        if opened:
            self._handle, self._undrained = opened.handle, opened.connection.undrained
            self._opened = opened
        item: Item = self._source._read(_POP, key, None, self._options)
        return item

    def __contains__(self, item: object) -> bool:
        raise TypeError("searching a stream would pop it: use `key in m`")

    def close(self) -> None:
        """End the iteration, as for a generator."""
        self._ended = True
