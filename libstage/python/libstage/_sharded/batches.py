"""Reads of several keys, which are gathered from the shards in parts.

Two readers that each held too few keys could wait for each other for ever. So one that is stalled
gives its keys back, and waits for the rest without taking them. One that holds real pops does that
at once, since they would be lost if it were killed.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Sequence

from .. import _core
from .._args import ReadParams
from .._connection import has_passed
from .._driver import in_thread_until_cancelled
from .._errors import Error, InvalidArgument, Timeout
from .reads import Part, Read

# How long a batch that is too short is held while nothing comes: at first, and at most.
_FIRST_HOLD, _LONGEST_HOLD = 50_000_000, 2_000_000_000
# Just enough to put two readers of the same keys out of step.
_HOLD_OF_POPS = 1_000_000
_dice = random.SystemRandom()


def _earlier(deadline: int, other: int) -> int:
    return min(deadline or other, other)


def _after_about(hold: int) -> int:
    """Give a random time, so that two readers that stall each other do not give up together."""
    return time.monotonic_ns() + _dice.randrange(hold, 2 * hold)


def _share(goal: int, seen: list[int]) -> int:
    """Give how many keys some shard must gain, before they can have `goal` between them."""
    return -((sum(seen) - goal) // len(seen))


class BatchRead(Read):
    async def named(self, keys: list[int]) -> None:
        """Pop all of `keys`."""
        looking, op = self.params, self._op_for_pops()
        hold = _FIRST_HOLD if self.leases_for_pops else _HOLD_OF_POPS
        while True:
            until = _earlier(looking.deadline, _after_about(hold))
            try:
                holding = self.params._replace(deadline=until)
                return await self._ask_for(op, keys, holding, self.parts)
            except Timeout:
                if has_passed(looking.deadline):
                    raise
            lacking = set(keys) - {result.key for result in self.results().values()}
            self.give_back()
            await self._ask_for(_core.OP_GET, list(lacking), looking, [])
            hold = min(2 * hold, _LONGEST_HOLD)  # The keys may only have been slow to arrive.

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
        """Pop or lease from `min_count` to `count` keys."""
        if self.params.max_bytes:
            raise InvalidArgument("max_bytes cannot bound a batch that comes from several shards")
        pops = op != _core.OP_LEASE_BATCH and self._op_for_pops() == _core.OP_POP
        await (self._gather_pops if pops else self._gather_leases)(
            op, count, min_count, linger, ragged
        )

    def _held(self) -> int:
        return sum(len(part.result.keys) for part in self.parts)

    def _let_go(self) -> list[int]:
        """Give all keys back, and say how many each shard had."""
        seen = [0] * len(self.shards.maps)
        for part in self.parts:
            seen[part.shard] += len(part.result.keys)
        self.give_back()
        return seen

    async def _gather_leases(
        self, op: int, count: int, min_count: int, linger: int, ragged: int
    ) -> None:
        deadline, hold, ends_at = self.params.deadline, _FIRST_HOLD, 0
        seen = [0] * len(self.shards.maps)

        def terms(index: int) -> Sequence[int]:
            least = 1 if have else min(seen[index] + _share(min_count, seen), count)
            return count - have, least, 0, ragged

        while (have := self._held()) < count:
            if have >= min_count:
                ends_at = ends_at or _earlier(deadline, time.monotonic_ns() + linger)
            until = _earlier(ends_at or deadline, _after_about(hold)) if have else deadline
            came = await self._race(op, None, until, terms)
            if came and not self.leases_for_pops and self.parts[-1].result.rows[0].deliveries > 1:
                while len(self.parts) > 1:  # It is leased alone, as in one map.
                    self.parts.pop(0).give_back()
                return
            if any(part.shard in self.shards.lost() for part in self.parts):
                # Those leases have ended, and their server may offer the keys again.
                self.give_back()
                self._finished.clear()
                self._emptied.clear()
                ends_at, seen = 0, [0] * len(seen)
                continue
            if came:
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
                seen = self._let_go()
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

    async def _gather_pops(
        self, op: int, count: int, min_count: int, linger: int, ragged: int
    ) -> None:
        """By turns, wait with nothing in hand, and take what all shards have without waiting."""
        deadline, hold, ends_at = self.params.deadline, _FIRST_HOLD, 0
        seen = [0] * len(self.shards.maps)

        def a_share_more(index: int) -> Sequence[int]:
            share = _share(count if ends_at else min_count, seen)
            return count, min(seen[index] + share, count), 0, ragged

        def the_rest(_: int) -> Sequence[int]:
            return count - have, 1, 0, ragged

        while True:
            # A finished shard is not waited on, though another reader may give keys back to it.
            wakes_at = ends_at or (_after_about(hold) if self._finished else 0)
            seconds = (wakes_at - time.monotonic_ns()) / 1e9 if wakes_at else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    came = await self._race(op, None, deadline, a_share_more)
                    if not (came or ends_at or any(seen) and not self._live()):
                        break
            self._finished.clear()
            self._emptied.clear()
            while (have := self._held()) < count:
                if have >= min_count:
                    ends_at = ends_at or _earlier(deadline, time.monotonic_ns() + linger)
                    if has_passed(ends_at):
                        self._emptied.add(self.parts[-1].shard)
                until = _earlier(ends_at or deadline, _after_about(hold))
                if not await self._race(op, None, until, the_rest, parks=False):
                    break
            if have < min_count:
                ends_at = 0
            if have == count or has_passed(ends_at) or have and not self._live():
                return
            if has_passed(deadline) or not self._live():
                break
            seen, hold = self._let_go(), min(2 * hold, _LONGEST_HOLD)
        raise self._nothing_came()
