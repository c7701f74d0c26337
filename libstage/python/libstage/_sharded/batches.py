"""Reads of a count of keys, which are gathered from the shards in parts.

A reader that waited with some keys in hand would keep them from other readers, who might hold the
rest. So it waits with nothing, and takes once the shards say that they have enough between them.
"""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Coroutine
from typing import Any

from .. import _core
from .._args import ReadParams, new_tuple
from .._connection import has_passed
from .._errors import Disconnected, Error, Finished, InvalidArgument, Timeout
from .._schema import Indices, ReadOptions
from .reads import RECHECK_SECONDS, Part, Read, earlier
from .shards import Shards, withdraw

# How long a shard has at first to send the keys that it has just counted.
_TIME_TO_TAKE = 2_000_000_000

Turn = tuple[list[Coroutine[Any, Any, None]], float | None]
"""Requests to start, and the seconds until the next turn."""


def _share(keys: int, shards: int) -> int:
    """Give how many of that many keys some shard must have."""
    return -(-keys // shards)


class BatchRead(Read):
    def __init__(self, shards: Shards, indices: Indices, options: ReadOptions) -> None:
        super().__init__(shards, indices, options)
        self._op = self._count = self._ragged = 0
        self._ready: dict[int, int] = {}
        """By shard, how many keys it had when it was last counted."""
        self._ended: set[int] = set()
        """The shards that are finished, but may still have keys or leases."""
        self._silent: set[int] = set()
        """Those that have not answered in time. Only a wait asks them again."""
        self._patience = 0
        """What a shard gets beyond its usual time, since one has been too slow."""

    async def batch(self, op: int, count: int, min_count: int, linger: int, ragged: int) -> None:
        """Pop or lease from `min_count` to `count` keys."""
        if self.params.max_bytes:
            raise InvalidArgument("max_bytes cannot bound a batch that comes from several shards")
        if op != _core.OP_LEASE_BATCH:
            self._op_for_pops()
        self._op, self._count, self._ragged = op, count, ragged
        deadline, ends_at = self.params.deadline, 0
        while True:
            before = self._total()
            await self._count_now(min_count)
            ready = self._total()
            ends_at = ends_at or earlier(deadline, time.monotonic_ns() + linger)
            ends_at = ends_at if ready >= min_count else 0
            if ready >= count or has_passed(ends_at) or ready and self._ended >= {*self._live()}:
                if await self._take(min(min_count, ready)):
                    return
            elif deadline == _core.AT_ONCE and ready > before:
                continue  # Parked puts may make up the rest.
            elif has_passed(deadline) or not self._live():
                raise self._nothing_came()
            elif ready:
                await self._wait_for(count if ends_at else min_count, ends_at)
            else:
                self._emptied.update(self._live())
                terms = count, _share(min_count, len(self._live())), 0, ragged
                if min_count == 1 and not linger:
                    # Any shard's answer will do, and then each key wakes only one reader.
                    return await self.one(op, None, terms)
                await self.one(op | _core.ONLY_COUNT, None, terms)
                self._silent.discard(self.parts.pop().shard)

    def _nothing_came(self) -> Error:
        error = super()._nothing_came()
        for index in self._silent.intersection(self._live()):
            error.args = (f"{error}; shard {index}, {self.shards.maps[index].session}, is late",)
        return error

    def _total(self) -> int:
        return sum(self._ready.values())

    def _at_once(self, within: int) -> ReadParams:
        """Give the parameters of a request that does not park, and has that long to be answered."""
        until = earlier(self.params.deadline, time.monotonic_ns() + within + self._patience)
        return self.params._replace(deadline=until, flags=self.params.flags | _core.NOWAIT)

    async def _try(
        self, index: int, op: int, params: ReadParams, count: int, least: int, parts: list[Part]
    ) -> bool:
        """Add a shard's answer to `parts`, or note why there is none."""
        began, asked = time.monotonic_ns(), list[Part]()
        try:
            terms = new_tuple(ReadParams, (*params, count, least, 0, self._ragged))
            await self._ask(index, op, [None], terms, asked)
            self._silent.discard(index)
            return True
        except Timeout as error:
            if error.errno != errno.EAGAIN:
                self._silent.add(index)
                self._patience = 2 * (time.monotonic_ns() - began)
        except Finished:
            self._finished.add(index)
        except Disconnected as error:
            self.shards.lose(index, error)
        finally:
            parts += [part for part in asked if part.call.outcomes]
        return False

    async def _count_one(self, index: int, params: ReadParams, least: int) -> None:
        """Learn how many keys a shard has, once it has `least` or `params` let it wait no more."""
        counted: list[Part] = []
        if await self._try(index, self._op | _core.ONLY_COUNT, params, self._count, least, counted):
            self._ready[index], ended = counted[0].call.outcomes[0]
            self._ended.update([index] * ended)

    async def _count_now(self, min_count: int) -> None:
        """Count the nearest shard's keys, and the others' too unless those fill the batch."""
        had = self._ready if self._total() < min_count else {}
        self._ready, self._ended, self._finished = {}, set(), set()
        asked, params = [i for i in self._live() if i not in self._silent], self._at_once(0)
        # A full shard admits parked puts for a count, if that brings it up to what is asked.
        share = _share(min_count - sum(had.values()), len(asked) or 1)
        counts = [self._count_one(i, params, had.get(i, 0) + share) for i in asked]
        turns = [(counts[:1], self._turn(self.params.deadline)), (counts[1:], None)]
        await _run_until(turns, lambda: self._total() >= self._count)

    async def _wait_for(self, goal: int, until: int) -> None:
        """Wait until the shards may have `goal` keys: one must first gain its share of the rest."""
        self._tell_of_a_loss()
        asked = [i for i in self._live() if i not in self._ended or not self._ready[i]]
        if self._finished or self._ended:
            until = earlier(until, time.monotonic_ns() + int(RECHECK_SECONDS * 1e9))
        share = _share(goal - self._total(), len(asked))
        counts = [self._count_one(i, self.params, self._ready.get(i, 0) + share) for i in asked]
        seconds = (until - time.monotonic_ns()) / 1e9 if until else None
        await _run_until([(counts, seconds)], lambda: True)

    async def _take(self, least: int) -> bool:
        """Take what was counted, nearest first, unless others have left fewer than `least` keys.

        All readers ask the shards in the same order, and each for as much as the rest cannot make
        up. So of two that want the same keys, one usually fails with nothing to give back.
        """
        shares, to_come = {}, 0
        for index in self._live():
            if share := min(self._ready.get(index, 0), self._count - to_come):
                shares[index], to_come = share, to_come + share
        for index, share in sorted(shares.items()):
            to_come -= share
            needed, params = least - to_come, self._at_once(_TIME_TO_TAKE)
            if await self._try(index, self._op, params, share, max(needed, 1), self.parts):
                self.shards.served(index)
                got = self.parts[-1].result
                if self._op == _core.OP_LEASE_BATCH and got.rows[0].deliveries > 1:
                    while len(self.parts) > 1:  # It is leased alone, as in one map.
                        self.parts.pop(0).give_back()
                    break
                least -= max(needed, len(got.keys))  # A server may cut a batch short.
            elif needed > 0:
                self.give_back()
                return False
        return bool(self.parts)


async def _run_until(turns: list[Turn], enough: Callable[[], bool]) -> None:
    """Run requests until all have ended, or one has and that is `enough`. Withdraw the rest."""
    tasks: list[asyncio.Task[None]] = []
    try:
        for requests, seconds in turns:
            tasks += map(asyncio.create_task, requests)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while tasks:
                        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                        for task in [task for task in tasks if task.done()]:
                            tasks.remove(task)
                            task.result()
                        if enough():
                            return
    finally:
        try:
            await withdraw(tasks)
        finally:
            for requests, _ in turns:
                for never_begun in requests:
                    never_begun.close()
