"""One process's connection to a server, and the blocking calls that run on its rings."""

import errno
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from . import _core
from ._errors import Closed, Disconnected, Error, InvalidArgument, Timeout

# A method of Ring, and its arguments after the tag.
Request: TypeAlias = tuple[Callable[..., bool], tuple[Any, ...]]
Outcomes: TypeAlias = dict[int, Any]
T = TypeVar("T")

RING_ENTRIES = 128
_SLICE = 100_000_000
_FOREVER = 2**32


def deadline_after(timeout: float | None) -> int:
    """Give the library's form of a timeout in seconds."""
    if timeout is None or timeout > _FOREVER:
        return 0
    if not timeout >= 0:
        raise InvalidArgument(f"a timeout is None or at least 0, not {timeout!r}")
    return time.monotonic_ns() + int(timeout * 1e9)


def unsigned(name: str, value: int, bits: int) -> int:
    """Check a number that C would otherwise cut to size."""
    if not 0 <= operator.index(value) < 1 << bits:
        raise InvalidArgument(f"{name} is out of range: {value}")
    return operator.index(value)


def in_slices(call: Callable[[int], T], deadline: int) -> T:
    """Wait in a call that takes a deadline, returning to Python for signals and closes."""
    while True:
        end = time.monotonic_ns() + _SLICE
        last = 0 < deadline <= end
        try:
            return call(deadline if last else end)
        except Error as error:
            if error.errno != errno.EINTR and (last or not isinstance(error, Timeout)):
                raise


class Process:
    """`current` is replaced in a forked child, which is how handles know to reconnect."""

    current: "Process"

    def __init__(self) -> None:
        self.lock = threading.RLock()
        Process.current = self


Process()
os.register_at_fork(after_in_child=Process)


class Connection:
    def __init__(self, context: _core.Context) -> None:
        self.process = Process.current
        self.context = context
        self.dependents: weakref.WeakSet[Any] = weakref.WeakSet()
        """What must be closed first: handles, and the drivers of `aio`."""
        self.watched: set[Any] = set()
        """Keeps the handles that only a close may end."""
        self._spare: list[_core.Ring] = []
        self._busy: dict[_core.Ring, int] = {}

    def run(self, requests: Iterable[Request], outcomes: Outcomes) -> None:
        """Run requests until all are done or one fails, and withdraw the rest.

        However this ends, `outcomes` has the outcome of each request that ran, by its position.
        """
        try:
            ring = self._spare.pop()
        except IndexError:
            ring = _core.Ring(self.context, RING_ENTRIES)
        fresh: Outcomes = {}
        try:
            self._busy[ring] = threading.get_ident()
            for tag, (prep, args) in enumerate(requests):
                while not prep(ring, tag, *args):
                    ring.reap(fresh, True)
                    _collect(fresh, outcomes)
            while ring.reap(fresh, True):
                _collect(fresh, outcomes)
            _collect(fresh, outcomes)
        except BaseException:
            try:
                _withdraw(ring, fresh)
            finally:
                outcomes.update(fresh)
                self._busy.pop(ring, None)
            self._spare.append(ring)
            raise
        del self._busy[ring]
        self._spare.append(ring)

    def close(self) -> None:
        with self.process.lock:
            dependents = list(self.dependents)
        for dependent in dependents:
            dependent.close()
        # Their waits have been cancelled, but a tuple may be on its way to another thread.
        while set(self._busy.copy().values()) - {threading.get_ident()}:
            time.sleep(0.0002)
        self.context.close()


def _collect(fresh: Outcomes, outcomes: Outcomes) -> None:
    outcomes.update(fresh)
    for outcome in fresh.values():
        if isinstance(outcome, Error):
            # A copy, because a frame that holds the exception that it raises is a cycle, which
            # would keep the caller's arrays, and so the pool's memory, until a collection.
            raise _copy(outcome)
    fresh.clear()


def _copy(error: Error) -> Error:
    twin = type(error)(*error.args)
    vars(twin).update(vars(error))
    return twin


def _withdraw(ring: _core.Ring, outcomes: Outcomes) -> None:
    try:
        if ring.reap(outcomes, False):
            ring.cancel(None)
            while ring.reap(outcomes, True):
                pass
    except (Closed, Disconnected):
        pass
