"""Pops of a list of keys, which take all of them or none."""

import random
import time

from .. import _core
from .._args import ReadParams
from .._connection import has_passed
from .._errors import Timeout
from .reads import Part, Read, earlier

# How long some of the keys are held while the others do not come: at first, and at most.
_FIRST_HOLD, _LONGEST_HOLD = 50_000_000, 2_000_000_000
_dice = random.SystemRandom()


class NamedRead(Read):
    async def pop_all(self, keys: list[int]) -> None:
        """Pop all of `keys`.

        Two readers that each held a key of the other's would wait for ever, even on a finished map.
        So one that is stalled gives its keys back, and waits for the rest without taking them. Real
        pops are not as safe to hold as leases, so those begin with that wait.
        """
        looking, op, hold = self.params, self._op_for_pops(), _FIRST_HOLD
        lacking = [] if self.leases_for_pops else keys
        while True:
            await self._ask_for(_core.OP_GET, lacking, looking, [])
            # The time is random, so that two readers that stall each other do not give up together.
            until = time.monotonic_ns() + _dice.randrange(hold, 2 * hold)
            try:
                holding = self.params._replace(deadline=earlier(looking.deadline, until))
                return await self._ask_for(op, keys, holding, self.parts)
            except Timeout:
                if has_passed(looking.deadline):
                    raise
            lacking = list(set(keys) - {result.key for result in self.results().values()})
            self.give_back()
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
