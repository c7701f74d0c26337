"""Batches of puts and reads, for blocking calls and asyncio alike."""

import contextlib
import functools
import itertools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from . import _core
from ._args import ReadParams
from ._call import LARGE_RING, PUT, READ, Call, Request
from ._connection import in_background
from ._errors import Closed, Error, Finished, Imported, InvalidArgument, Timeout, Unanswered
from ._schema import Indices, Schema

Items: TypeAlias = Iterable[tuple[int | None, Any]]
Keys: TypeAlias = int | Iterable[int]

# The payload that a put_many may have in flight. A put that waits for room keeps its copy in the
# pool, so on a bounded map there should be few of them.
_NARROW_WINDOW = 1 << 20
_WIDE_WINDOW = 64 << 20


class _Window:
    """Fills up a window of a `put_many` that the extension has left, or has not begun."""

    def __init__(self, call: Call, schema: Schema, order: Indices, limit: int, nbytes: int) -> None:
        self._call = call
        self._schema = schema
        self._order = order
        self._limit = limit
        self._bytes = nbytes
        self._rest: Iterator[tuple[int, tuple[int | None, Any]]] = iter(())
        self._readers: list[int] | None = None
        """Receives how many reads are parked, while a thread asks the server."""

    def fill(self, first: int, items: Iterator[tuple[int | None, Any]]) -> Iterator[Request]:
        """Give the requests to add to those in the book, whose positions begin at `first`."""
        count = sum(map(len, self._call.book))
        self._rest = enumerate(itertools.islice(items, _core.SMALL_RING - count), first + count)
        return self._fill()

    def _fill(self) -> Iterator[Request]:
        call, pack, order = self._call, self._schema.pack, self._order
        handle, deadline, flags = call.handle, call.deadline, call.driver.put_flags
        call.when_stalled = None
        for position, (key, values) in self._rest if self._bytes < self._limit else ():
            mask, tensors = pack(values, order)
            yield position, PUT, (handle, key, mask, deadline, tensors, flags)
            for _, _, memory in tensors:
                self._bytes += (
                    len(memory) if type(memory) is bytes else getattr(memory, "nbytes", 0)
                )
            if self._bytes >= self._limit:
                break
        if self._limit <= self._bytes < _WIDE_WINDOW:
            call.when_stalled = self._widen

    def _widen(self) -> Iterable[Request]:
        """If a reader waits while these puts do, the key that it wants may be a later one."""
        if self._readers is None:
            self._readers = []
            in_background(functools.partial(_count_readers, self._call.handle, self._readers))
        elif self._readers:
            starving, self._readers = self._readers[0], None
            if starving:
                self._limit = min(2 * self._bytes, _WIDE_WINDOW)
                return self._fill()
        return ()


def _count_readers(handle: _core.Handle | None, answer: list[int]) -> None:
    try:
        answer.append(handle.stats()["parked_reads"] if handle else 0)
    except Error:
        answer.append(0)


async def put_all(
    call: Call, schema: Schema, bounded: bool, items: Items, indices: Indices
) -> list[int]:
    """Put `items`, a window at a time, and give their keys. Any exception says what was done."""
    call.patience = call.driver.moment
    keys: list[int] = []
    try:
        try:
            driver, limit = call.driver, _NARROW_WINDOW if bounded else _WIDE_WINDOW
            order = None if indices is None else schema.choose(indices)[1]
            rest, lazy = iter(items), type(items) not in (list, tuple)
            terms = lazy, call.deadline, limit, driver.put_flags, driver.blocks
            while True:
                ring = None if order else driver.ring_for_puts()
                if ring:
                    left = ring.put_many(call.book, keys, call.handle, rest, *terms)
                else:
                    left = next(((0, [item]) for item in rest), None)
                if not left:
                    return keys
                window = _Window(call, schema, order, limit, left[0])
                call.renew()
                await call.run(window.fill(len(keys), itertools.chain(left[1], rest)))
                keys += [key for _, key in sorted(call.outcomes.items())]
                call.outcomes.clear()
        except BaseException as error:
            await call.stop(error)
            call.raise_if_unanswered(error)
            raise
    except BaseException as error:
        stored = dict(enumerate(keys)) | call.outcomes
        in_doubt = [at for at, why in call.errors.items() if isinstance(why, Unanswered)]
        vars(error).update(
            partial=sorted(stored.items()), unanswered=sorted(call.unanswered + in_doubt)
        )
        raise
    finally:
        call.when_stalled = None  # a cycle, which would keep the caller's arrays


def keys_to_pop(keys: Keys) -> list[int] | int:
    """Check the argument of a `pop_many`."""
    if type(keys) is int and keys >= 0:
        return keys
    if isinstance(keys, (list, range, Iterable)):
        wanted = list(map(operator.index, keys))
        if len(set(wanted)) < len(wanted):
            raise InvalidArgument("pop_many was given a key twice")
        return wanted
    if operator.index(keys) < 0:
        raise InvalidArgument(f"cannot pop {keys} keys")
    return operator.index(keys)


def without_waiting(params: ReadParams) -> ReadParams:
    """Give the parameters of the same read with no wait."""
    return ReadParams(params.mask, 0, params.flags | _core.NOWAIT, params.max_bytes)


async def read_all(
    call: Call, op: int, keys: list[Any], params: ReadParams, first: int = 0
) -> None:
    """Read `keys`, of which None is the next. All wait at once, so each demands its put."""
    if len(keys) > _core.SMALL_RING and len(call.driver.rings) < 2:
        # A thread can sleep on only one ring, so keep the batch off the small one.
        if not call.driver.rings:
            await call.driver.add_ring(call, _core.SMALL_RING)
        await call.driver.add_ring(call, LARGE_RING)

    def reads() -> Iterator[Request]:
        """Queue what fits on the newest ring in one go, and give the rest."""
        done, handle, driver = 0, call.handle, call.driver
        if driver.rings:
            ring = driver.rings[0]
            done = ring.read_many(call.book, first, handle, op, keys, params, driver.blocks)
        for i in range(done, len(keys)):
            yield first + i, READ, (handle, op, keys[i], params)

    requests: Iterable[Request] = reads()
    while True:
        try:
            return await call.run(requests)
        except Imported:
            rest = [(i, key) for i, key in enumerate(keys, first) if i not in call.outcomes]
            requests = [(i, READ, (call.handle, op, key, params)) for i, key in rest]


async def pop_ready(call: Call, count: int, params: ReadParams) -> None:
    """Wait for the next key, and take up to `count` of those that are ready."""
    await read_all(call, _core.OP_POP, [None] * min(count, 1), params)
    # With a tuple in hand, the call waits for no more than the grace.
    call.deadline, params = time.monotonic_ns(), without_waiting(params)
    with contextlib.suppress(Timeout, Finished, Closed):
        for first in range(1, count, _core.SMALL_RING):
            call.renew()
            keys = [None] * min(count - first, _core.SMALL_RING)
            await read_all(call, _core.OP_POP, keys, params, first)
