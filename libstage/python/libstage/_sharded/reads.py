"""Reads that span shards.

Each collects results that it can still give back. Its caller makes values of them, and only then
keeps them, so a read that fails or is cancelled takes nothing.

Pops are leases until then. So their keys go back even if this process is killed, and no other
reader sees a stream end while they are away.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import _core
from .._args import ReadParams, new_tuple
from .._batches import read_all
from .._call import Call, copy_error, keep_a_spare_ring
from .._connection import OpenHandle, has_passed
from .._driver import in_thread_until_cancelled
from .._errors import Closed, Disconnected, Error, Finished, InvalidArgument, LeaseEnded, Timeout
from .._schema import Indices, ReadOptions
from .shards import Shards, withdraw

T = TypeVar("T")

# How long a shard has to say whether it has a key, before the next is asked too.
_TURN_SECONDS = 0.05
# How long a batch that is too short is held while nothing comes: at first, and at most.
_FIRST_HOLD, _LONGEST_HOLD = 50_000_000, 2_000_000_000
_dice = random.SystemRandom()


class Part(NamedTuple):
    """What one request to one shard has read."""

    shard: int
    opened: OpenHandle
    call: Call

    @property
    def result(self) -> _core.Result:
        result: _core.Result = self.call.outcomes[0]
        return result

    def give_back(self) -> None:
        self.call.driver.give_back(self.call.outcomes.values())
        self.call.outcomes.clear()


def _earlier(deadline: int, other: int) -> int:
    return min(deadline or other, other)


def _after_about(hold: int) -> int:
    """Give a random time, so that two readers that stall each other do not give up together."""
    return time.monotonic_ns() + _dice.randrange(hold, 2 * hold)


class Read:
    """One call's read."""

    def __init__(self, shards: Shards, indices: Indices, options: ReadOptions) -> None:
        self.shards = shards
        self.params, self.order = shards.schema.params(indices, **options)
        self.parts: list[Part] = []
        self.pops = False
        """Whether the parts are leases that stand for pops, and so are to be acknowledged."""
        self._finished: set[int] = set()
        self._emptied: set[int] = set()
        """The shards that had nothing more when they were last asked."""

    def results(self) -> dict[int, _core.Result]:
        """Give all that was read, in the form that `Handle.kept` takes."""
        return dict(enumerate(each for part in self.parts for each in part.call.outcomes.values()))

    def keep(self, make: Callable[["Read"], T]) -> T:
        """Hand over what `make` makes of the results. No call follows that: see `Map._read`."""
        made = make(self)
        if self.parts and self.pops:
            for part in self.parts:
                keep_a_spare_ring(part.opened.connection.context)
            results = self.results()
            try:
                self.parts[0].opened.handle.popped = results
            except (LeaseEnded, Disconnected):
                return made  # Its keys have been dropped or their server has gone since the read.
        elif self.parts:
            self.parts[0].opened.handle.kept = self.results()
        return made

    def give_back(self) -> None:
        while self.parts:
            self.parts.pop().give_back()

    def _lease_for_pops(self) -> None:
        self.pops = True
        self.params = self.params._replace(flags=self.params.flags | _core.AS_POP)

    def _live(self) -> list[int]:
        return [index for index in self.shards.nearest_first() if index not in self._finished]

    async def _ask(
        self, index: int, op: int, keys: list[Any], params: ReadParams, parts: list[Part]
    ) -> None:
        opened, call = await self.shards.begin(index, params.deadline)
        parts.append(Part(index, opened, call))
        if params.flags & _core.NOWAIT:
            params = new_tuple(ReadParams, (params.mask, 0, *params[2:]))
        try:
            await read_all(call, op, keys, params)
        except Closed:
            call.check_open()  # This says what was closed.
            raise

    async def _race(
        self, op: int, key: int | None, until: int, terms: Callable[[int], Sequence[int]]
    ) -> bool:
        """Add one shard's answer to `parts`, or say that none came by `until`.

        The shards are first asked in turn, so that a busy map sends nothing that has to go back.
        Then the read waits on all of them. `terms` gives those of a batch for each shard.
        """
        mask, _, flags, max_bytes = self.params
        tasks: dict[asyncio.Task[None], tuple[int, bool]] = {}
        asked: list[Part] = []
        unasked = [index for index in self._live() if index not in self._emptied]
        idle = [index for index in self._live() if index in self._emptied]

        def start(index: int, waits: bool) -> None:
            how = flags if waits else flags | _core.NOWAIT
            params = new_tuple(ReadParams, (mask, until, how, max_bytes, *terms(index)))
            tasks[asyncio.create_task(self._ask(index, op, [key], params, asked))] = index, waits

        try:
            while True:
                polling = bool(unasked)
                if polling:
                    start(unasked.pop(0), False)
                elif not has_passed(until):
                    while idle:
                        start(idle.pop(), True)
                    if not self.parts:
                        self._tell_of_a_loss()
                if not tasks:
                    return False
                turn = _TURN_SECONDS if polling else None
                await asyncio.wait(tasks, timeout=turn, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in tasks if task.done()]:
                    index, waited = tasks.pop(task)
                    error = task.exception()
                    if error is None:
                        won = next(p for p in asked if p.shard == index and p.call.outcomes)
                        asked.remove(won)
                        self.parts.append(won)
                        self.shards.served(index)
                        return True
                    if isinstance(error, Timeout):
                        self._emptied.add(index)
                        idle += [] if waited else [index]
                    elif isinstance(error, Finished):
                        self._finished.add(index)
                    elif isinstance(error, Disconnected):
                        self.shards.lose(index, error)
                    else:
                        raise error
        finally:
            try:
                await withdraw(tasks)
            finally:
                for part in asked:
                    part.give_back()
                for task in tasks:
                    if task.done() and not task.cancelled():
                        task.exception()  # Or asyncio would log it.

    def _tell_of_a_loss(self) -> None:
        """Raise once for each lost shard: what this read would wait for may have been there."""
        untold = self.shards.local.untold
        for index, error in self.shards.lost().items():
            if index in untold:
                untold.discard(index)
                raise copy_error(error)

    def _nothing_came(self) -> Error:
        lost = list(self.shards.lost().values())
        if self._live():
            return Timeout("; ".join(["timed out: the shards have too few keys", *map(str, lost)]))
        # A stream that has lost a shard must not seem to be whole.
        return copy_error(lost[0]) if lost else Finished("every shard of the map is finished")

    async def one(self, op: int, key: int | None = None) -> None:
        """Read from whichever shard can answer first."""
        if not await self._race(op, key, self.params.deadline, lambda _: ()):
            raise self._nothing_came()

    async def pop(self) -> None:
        """Pop the next key of whichever shard has one."""
        self._lease_for_pops()
        await self.one(_core.OP_LEASE)

    async def latest(self, least: int) -> None:
        """Wait for a key from `least` on, and then ask each other shard for a larger one."""
        await self.one(_core.OP_LATEST, least)
        while (best := self.parts[-1]).result.key < 2**63 - 1:
            self._emptied.add(best.shard)
            now = time.monotonic_ns()
            if not await self._race(_core.OP_LATEST, best.result.key + 1, now, lambda _: ()):
                break
            del self.parts[0]

    async def named(self, keys: list[int]) -> None:
        """Pop all of `keys`.

        Two readers that each held a key of the other's would wait for ever, even on a finished map.
        So one that is stalled gives its keys back, and waits for the rest without taking them.
        """
        looking = self.params
        self._lease_for_pops()
        while True:
            until = _earlier(looking.deadline, _after_about(_FIRST_HOLD))
            try:
                holding = self.params._replace(deadline=until)
                return await self._ask_for(_core.OP_LEASE, keys, holding, self.parts)
            except Timeout:
                if has_passed(looking.deadline):
                    raise
            lacking = set(keys) - {result.key for result in self.results().values()}
            self.give_back()
            await self._ask_for(_core.OP_GET, list(lacking), looking, [])

    async def _ask_for(
        self, op: int, keys: list[int], params: ReadParams, parts: list[Part]
    ) -> None:
        await self.shards.together(
            {
                index: self._ask(index, op, [keys[at] for at in positions], params, parts)
                for index, positions in self.shards.split(keys).items()
            }
        )

    async def batch(self, op: int, count: int, min_count: int, linger: int, ragged: int) -> None:
        """Gather a batch in parts.

        Two readers that each held too few keys could wait for each other for ever. So one that is
        stalled gives its keys back, and waits until some shard has gained its share of what was
        lacking: one must have, before there can be enough.
        """
        if self.params.max_bytes:
            raise InvalidArgument("max_bytes cannot bound a batch that comes from several shards")
        if op != _core.OP_LEASE_BATCH:
            self._lease_for_pops()
        deadline, hold, ends_at = self.params.deadline, _FIRST_HOLD, 0
        seen = [0] * len(self.shards.maps)

        def terms(index: int) -> Sequence[int]:
            share = -((sum(seen) - min_count) // len(seen))
            return count - have, 1 if have else min(seen[index] + share, count), 0, ragged

        while (have := sum(len(part.result.keys) for part in self.parts)) < count:
            if have >= min_count:
                ends_at = ends_at or _earlier(deadline, time.monotonic_ns() + linger)
            until = _earlier(ends_at or deadline, _after_about(hold)) if have else deadline
            if await self._race(op, None, until, terms):
                if not self.pops and self.parts[-1].result.rows[0].deliveries > 1:
                    while len(self.parts) > 1:  # It is leased alone, as in one map.
                        self.parts.pop(0).give_back()
                    return
                if not have:
                    self._emptied.clear()  # They were asked for more than one key.
                self._emptied.add(self.parts[-1].shard)
                continue
            if has_passed(ends_at):
                return
            if have and await self._all_finished():
                # Look once more, for keys that came just before the finish.
                ends_at = time.monotonic_ns()
                self._emptied.clear()
            elif not ends_at:
                if not have or has_passed(deadline):
                    raise self._nothing_came()
                seen = [0] * len(seen)
                for part in self.parts:
                    seen[part.shard] += len(part.result.keys)
                self.give_back()
                self._finished.clear()
            hold = min(2 * hold, _LONGEST_HOLD)

    async def _all_finished(self) -> bool:
        """Say whether no more can come. A shard does not say so while this read leases its keys."""
        live = [self.shards.maps[index] for index in self._live()]
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(_LONGEST_HOLD / 1e9):
                return await in_thread_until_cancelled(
                    lambda: all(each.stats()["finished"] for each in live)
                )
        return False
