"""Reads that span shards.

Each collects results that it can still give back. Its caller makes values of them, and only then
keeps them, so a read that fails or is cancelled takes nothing.

Pops are leases until then. So their keys go back even if this process is killed, and no other
reader sees a stream end while they are away. But a restart ends a lease and offers its key again.
So where a shard reconnects they are real pops, whose tuples can go back to the next server.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import _core
from .._args import ReadParams, new_tuple
from .._batches import read_all
from .._call import Call, copy_error
from .._connection import OpenHandle, has_passed
from .._errors import Closed, Disconnected, Error, Finished, LeaseEnded, Timeout
from .._schema import Indices, ReadOptions
from .shards import Shards, withdraw

T = TypeVar("T")

# How long a shard has to say whether it has a key, before the next is asked too.
_TURN_SECONDS = 0.05
# Past a deadline, what all turns get together, and the least that a shard gets. These come out of
# the part of the grace that is left for returning.
_LAST_MOMENT = 10_000_000
# No request can wait on a finished shard. So a read that waits on others asks it again this often.
RECHECK_SECONDS = 0.5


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
        outcomes = self.call.outcomes.values()  # A count is no Result, and has taken nothing.
        self.call.driver.give_back(each for each in outcomes if isinstance(each, _core.Result))
        self.call.outcomes.clear()


def earlier(deadline: int, other: int) -> int:
    """Give the earlier of two times. The first may be 0, for never."""
    return min(deadline or other, other)


class Read:
    """One call's read."""

    def __init__(self, shards: Shards, indices: Indices, options: ReadOptions) -> None:
        self.shards = shards
        self.params, self.order = shards.schema.params(indices, **options)
        self.parts: list[Part] = []
        self.leases_for_pops = False
        """Whether the parts are leases that stand for pops, and so are to be acknowledged."""
        self._finished: set[int] = set()
        self._emptied: set[int] = set()
        """The shards that had nothing more when they were last asked."""
        self._grace_spent = 0

    def note_nothing_from(self, index: int, asked_at: int) -> None:
        """Take account of a shard that the caller has asked by itself."""
        self._emptied.add(index)
        if self.params.deadline:
            self._grace_spent = max(time.monotonic_ns() - max(self.params.deadline, asked_at), 0)

    def results(self) -> dict[int, _core.Result]:
        """Give all that was read, in the form that `Handle.kept` takes."""
        return dict(enumerate(each for part in self.parts for each in part.call.outcomes.values()))

    def keep(self, make: Callable[["Read"], T]) -> T:
        """Hand over what `make` makes of the results. No call follows that: see `Map._read`."""
        made = make(self)
        if self.parts and self.leases_for_pops:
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

    def _op_for_pops(self) -> int:
        """Choose between leases and real pops, and give the request that takes one key."""
        if self.shards.reconnect:
            return _core.OP_POP
        self.leases_for_pops = True
        self.params = self.params._replace(flags=self.params.flags | _core.AS_POP)
        return _core.OP_LEASE

    def _live(self) -> list[int]:
        return [index for index in self.shards.nearest_first() if index not in self._finished]

    def _turn(self, until: int) -> float:
        """Give a shard's seconds until the next is asked, so that all are asked by `until`."""
        if until <= _core.AT_ONCE:
            return _TURN_SECONDS
        left = max(until - time.monotonic_ns(), 0) + _LAST_MOMENT / len(self.shards.maps)
        return min(left / 1e9, _TURN_SECONDS)

    async def _ask(
        self, index: int, op: int, keys: list[Any], params: ReadParams, parts: list[Part]
    ) -> None:
        opened, call = await self.shards.begin(index, params.deadline)
        parts.append(Part(index, opened, call))
        if self._grace_spent:
            call.until = max(call.until - self._grace_spent, time.monotonic_ns() + _LAST_MOMENT)
        if params.flags & _core.NOWAIT:
            params = new_tuple(ReadParams, (params.mask, 0, *params[2:]))
        try:
            await read_all(call, op, keys, params)
        except Closed:
            call.check_open()  # This says what was closed.
            raise

    async def _race(self, op: int, key: int | None, until: int, terms: Sequence[int] = ()) -> bool:
        """Add one shard's answer to `parts`, or say that none came by `until`.

        The shards are first asked in turn, so that a busy map sends nothing that has to go back.
        Then the read waits on all of them. `terms` are those of a batch.
        """
        mask, _, flags, max_bytes = self.params
        tasks: dict[asyncio.Task[None], tuple[int, bool]] = {}
        asked: list[Part] = []
        seen_to_end: set[int] = set()
        unasked = [index for index in self._live() if index not in self._emptied]
        idle = [index for index in self._live() if index in self._emptied]

        def start(index: int, waits: bool) -> None:
            how = flags if waits else flags | _core.NOWAIT
            params = new_tuple(ReadParams, (mask, until, how, max_bytes, *terms))
            tasks[asyncio.create_task(self._ask(index, op, [key], params, asked))] = index, waits

        try:
            while True:
                polling = bool(unasked)
                if polling:
                    start(unasked.pop(0), False)
                elif not has_passed(until):
                    while idle:
                        start(idle.pop(), True)
                    self._tell_of_a_loss()
                if not tasks:
                    return False
                finished = [] if polling else list(self._finished)
                turn = self._turn(until) if polling else RECHECK_SECONDS if finished else None
                done, _ = await asyncio.wait(tasks, timeout=turn, return_when="FIRST_COMPLETED")
                ends_a_wait = any(tasks[task][1] for task in done)
                for task in done:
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
                        seen_to_end.update([index] * waited)
                    elif isinstance(error, Disconnected):
                        self.shards.lose(index, error)
                    else:
                        raise error
                if not done or ends_a_wait and not self._live():
                    # They may have been reset or aborted since, or have had a key back. But if
                    # all have ended together, that is the end even if a reset follows at once.
                    again = [index for index in finished if not (done and index in seen_to_end)]
                    self._finished.difference_update(again)
                    seen_to_end.difference_update(again)
                    unasked += again
        finally:
            try:
                await withdraw(tasks)
            finally:
                for part in asked:
                    part.give_back()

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

    async def one(self, op: int, key: int | None = None, terms: Sequence[int] = ()) -> None:
        """Read from whichever shard can answer first."""
        if not await self._race(op, key, self.params.deadline, terms):
            raise self._nothing_came()

    async def pop(self) -> None:
        """Pop the next key of whichever shard has one."""
        await self.one(self._op_for_pops())

    async def latest(self, least: int) -> None:
        """Wait for a key from `least` on, and then ask each other shard for a larger one."""
        await self.one(_core.OP_LATEST, least)
        while (best := self.parts[-1]).result.key < 2**63 - 1:
            self._emptied.add(best.shard)
            now = time.monotonic_ns()
            if not await self._race(_core.OP_LATEST, best.result.key + 1, now):
                break
            del self.parts[0]
