"""The handles of a sharded map: which has a key, which are near, and which are lost."""

import asyncio
import concurrent.futures
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from .. import _core
from .._call import Call, copy_error
from .._connection import OpenHandle, Process
from .._driver import LoopDriver
from .._errors import Disconnected, Error, InvalidArgument, Timeout
from .._map import Map, checked_key

T = TypeVar("T")

# How long past its deadline a call waits for a shard that it has yet to connect to.
_GRACE = 250_000_000


def _shape_of(shard: Map) -> object:
    """Give what all shards must have in common. Their bounds and devices may differ."""
    return shard._description.fields, shard.groups, shard.ordered, shard._view


def listed(given: object) -> tuple[Any, ...]:
    """Give the members of a list of shards. A map given alone has none: iterating would pop it."""
    return tuple(given) if isinstance(given, Iterable) and not hasattr(given, "popitem") else ()


def _check(maps: Sequence[Map]) -> None:
    if not maps or not all(isinstance(each, Map) for each in maps):
        raise InvalidArgument("a sharded map is made of a list of one or more maps")
    seen = set()
    for each in maps:
        if _shape_of(each) != _shape_of(maps[0]):
            raise InvalidArgument(
                f"shards have the same fields, groups and order, but {each} differs from {maps[0]}"
            )
        if (each.session.endpoint, each.name) in seen:
            raise InvalidArgument(f"{each} was given twice")
        seen.add((each.session.endpoint, each.name))


class _Local:
    """What one process knows of the shards. A forked child starts afresh."""

    def __init__(self) -> None:
        self.process = Process.current
        self.opening: dict[int, concurrent.futures.Future[OpenHandle]] = {}
        self.lost: dict[int, tuple[OpenHandle | None, Error]] = {}
        """By shard: the handle that it had when it was lost, and why it was."""
        self.untold: set[int] = set()
        """The lost shards that no read has reported yet."""
        # From a random start, so that processes need not agree on anything.
        self.keys = itertools.count(2**62 + secrets.randbelow(2**62 - 2**48))


class Shards:
    def __init__(self, maps: Iterable[Map]) -> None:
        self.maps: tuple[Map, ...] = listed(maps)
        _check(self.maps)
        self.schema = self.maps[0]._schema
        self.reconnect = any(
            each.session._client.flags & _core.OPEN_RECONNECT for each in self.maps
        )
        """Whether any shard outlasts a restart of its server."""
        self._local = _Local()
        near = ["://" not in each.session.endpoint for each in self.maps]
        self._tiers = [[i for i in range(len(near)) if near[i] is tier] for tier in (True, False)]
        for tier in self._tiers:
            # Or all readers would begin with the same shard.
            secrets.SystemRandom().shuffle(tier)

    @property
    def local(self) -> _Local:
        if self._local.process is not Process.current:
            self._local = _Local()
        return self._local

    def index_of(self, key: int) -> int:
        return _core.shard_of(checked_key(key), len(self.maps))

    def split(self, keys: Iterable[int]) -> dict[int, list[int]]:
        """Give, by shard, the positions of its keys."""
        positions: dict[int, list[int]] = {}
        for position, key in enumerate(keys):
            positions.setdefault(self.index_of(key), []).append(position)
        return positions

    def new_key(self) -> int:
        """Pick an automatic key, of a shard that is not known to be lost if there is one."""
        if self.maps[0].ordered:
            raise InvalidArgument(
                "an ordered sharded map cannot pick keys, since no count is common to its shards"
            )
        lost = self.lost()
        while True:
            key = next(self.local.keys)
            if not lost or len(lost) == len(self.maps) or self.index_of(key) not in lost:
                return key

    def nearest_first(self) -> list[int]:
        """List the shards that are not lost: this host's first, and equals by turns."""
        lost = self.lost()
        return [index for tier in self._tiers for index in tier if index not in lost]

    def served(self, index: int) -> None:
        """Send a shard to the back of its tier."""
        self._tiers = [sorted(tier, key=index.__eq__) for tier in self._tiers]

    def opened(self, index: int) -> OpenHandle | None:
        opened = self.maps[index]._opened
        return opened if opened and opened.connection.process is Process.current else None

    def lost(self) -> dict[int, Error]:
        """Give the shards whose servers are gone, but for those that have been opened since."""
        known = self.local.lost.copy().items()
        return {index: error for index, (had, error) in known if self.opened(index) is had}

    def lose(self, index: int, cause: Error) -> Error:
        """Note that a shard's server is gone, and give the error that names it."""
        error = Disconnected(f"shard {index}, {self.maps[index].session}, is lost: {cause}")
        vars(error).update(vars(cause))
        if index not in self.lost():
            self.local.untold.add(index)
        self.local.lost[index] = self.opened(index), error
        return copy_error(error)

    def blame(self, index: int, error: Exception) -> Exception:
        """Give what to raise for a shard's error. A loss or a timeout is made to name the shard."""
        if isinstance(error, Disconnected):
            return self.lose(index, error)
        if isinstance(error, Timeout):
            error.args = (f"shard {index}, {self.maps[index].session}: {error}",)
        return error

    def on(self, index: int, work: Callable[[Map], T]) -> T:
        try:
            return work(self.maps[index])
        except (Disconnected, Timeout) as error:
            raise self.blame(index, error) from None

    def on_each(self, work: Callable[[Map], T]) -> list[T]:
        """Work on every shard even if one fails, and then raise the first error."""
        outcomes, errors = [], []
        for index in range(len(self.maps)):
            try:
                outcomes.append(self.on(index, work))
            except Error as error:
                errors.append(copy_error(error))
        if errors:
            raise errors.pop(0)
        return outcomes

    def _open(self, index: int, outcome: "concurrent.futures.Future[OpenHandle]") -> None:
        try:
            outcome.set_result(self.maps[index]._open())
        except (Disconnected, Timeout) as error:
            self.lose(index, error)
            outcome.set_exception(Disconnected(*error.args))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            del self.local.opening[index]

    async def begin(self, index: int, deadline: int) -> tuple[OpenHandle, Call]:
        """Begin a call on a shard. One thread opens it, however many calls come and go."""
        opened = self.opened(index)
        if opened is None:
            mine: concurrent.futures.Future[OpenHandle] = concurrent.futures.Future()
            mine.set_running_or_notify_cancel()
            opening = self.local.opening.setdefault(index, mine)
            if opening is mine:
                threading.Thread(target=self._open, args=(index, mine), daemon=True).start()
            left = max(deadline - time.monotonic_ns(), 0) + _GRACE
            try:
                async with asyncio.timeout(None if deadline in (0, _core.AT_ONCE) else left / 1e9):
                    opened = await asyncio.wrap_future(opening)
            except TimeoutError:
                raise Timeout(f"timed out: {self.maps[index].session} does not answer") from None
        return opened, Call(LoopDriver.of(opened.connection), opened.handle, deadline)

    async def together(self, work: dict[int, Coroutine[Any, Any, None]]) -> None:
        """Run each shard's work at once, since one's may wait for another's.

        An error withdraws the rest and is raised. After a lost shard's, the others carry on first.
        """
        errors: list[BaseException] = []

        async def run(index: int) -> None:
            try:
                await work[index]
            except Disconnected as error:
                errors.append(self.blame(index, error))
            except Exception as error:
                errors.insert(0, self.blame(index, error))
                for task in tasks - {asyncio.current_task()}:
                    task.cancel()

        tasks = {asyncio.create_task(run(index)) for index in work}
        try:
            if tasks:
                await asyncio.wait(tasks)
        finally:
            await withdraw(tasks)
            for never_begun in work.values():
                never_begun.close()
        if errors:
            raise errors.pop(0)


async def withdraw(tasks: Collection["asyncio.Task[Any]"]) -> None:
    """Cancel tasks and see them end, which takes a moment at most, even if this is cancelled."""
    running, cancelled = [task for task in tasks if task.cancel()], False
    while not all(task.done() for task in running):
        try:
            await asyncio.wait(running)
        except asyncio.CancelledError:
            cancelled = True
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Or asyncio would log it.
    if cancelled:
        raise asyncio.CancelledError
