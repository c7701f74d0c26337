"""One process's connection to a server, and the blocking calls that run on its rings."""

import errno
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from . import _core
from ._errors import Closed, Disconnected, Error, InvalidArgument, Timeout

if TYPE_CHECKING:
    from ._driver import Driver
    from ._map import Map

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


def in_slices(call: Callable[[int], T], deadline: int, sliced: bool) -> T:
    """Make a call that takes a deadline, and repeat it after a signal whose handler returns.

    One that may wait for ever is `sliced`, so that it returns to Python for signals and closes.
    """
    while True:
        end = time.monotonic_ns() + _SLICE
        last = not sliced or 0 < deadline <= end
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
        self.spare_rings: list[_core.Ring] = []
        self.drivers: weakref.WeakKeyDictionary[object, Driver] = weakref.WeakKeyDictionary()
        """Those of `aio`, by their loop."""
        self.links: weakref.WeakSet[Link] = weakref.WeakSet()
        self.maps: weakref.WeakSet[Map] = weakref.WeakSet()

    def close(self) -> None:
        with self.process.lock:
            maps, links = list(self.maps), list(self.links)
        for handle in maps:
            handle._put_back()
        for link in links:
            link.begin_close()
        for link in links:
            link.close()
        self.context.close()


class Link:
    """An open handle, and the calls that have requests on it.

    The server gives a closed handle's number to the next open, so a request that it had yet to
    read would act on another map. The handle therefore closes only when its last user has left.
    """

    def __init__(self, connection: Connection, handle: _core.Handle) -> None:
        self.connection = connection
        self.handle = handle
        self.closing = False
        self.threads: dict[_core.Ring, int] = {}
        """The blocking calls, which see `closing` within a slice of their wait."""
        self.wakers: set[Callable[[], None]] = set()
        """One for each await."""
        with connection.process.lock:
            connection.links.add(self)

    def check(self) -> None:
        """Call this once counted as a user, and before each request."""
        if self.closing:
            raise Closed("the map handle is closed")

    def run(self, requests: Iterable[Request], outcomes: Outcomes) -> None:
        """Run requests until all are done or one fails, and withdraw the rest.

        However this ends, `outcomes` has the outcome of each request that ran, by its position.
        """
        spare = self.connection.spare_rings
        try:
            ring = spare.pop()
        except IndexError:
            ring = _core.Ring(self.connection.context, RING_ENTRIES)
        fresh: Outcomes = {}
        idle = False
        self.threads[ring] = threading.get_ident()
        try:
            for tag, (prep, args) in enumerate(requests):
                self.check()
                while not prep(ring, tag, *args):
                    ring.reap(fresh, True)
                    _collect(fresh, outcomes)
                    self.check()
            while ring.reap(fresh, True):
                _collect(fresh, outcomes)
                if self.closing:
                    ring.cancel(None)
            _collect(fresh, outcomes)
            idle = True
        except BaseException:
            try:
                _withdraw(ring, fresh)
                idle = True
            finally:
                outcomes.update(fresh)
            raise
        finally:
            del self.threads[ring]
            if self.closing:
                self.close_if_unused()
            if idle:
                spare.append(ring)

    def begin_close(self) -> None:
        self.closing = True
        for wake in self.wakers.copy():
            wake()

    def close(self) -> None:
        self.begin_close()
        # A tuple may be on its way to another thread. This one may be in a signal's handler.
        while set(self.threads.copy().values()) - {threading.get_ident()}:
            time.sleep(0.001)
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if not self.threads and not self.wakers:
            self.handle.close()


def _collect(fresh: Outcomes, outcomes: Outcomes) -> None:
    outcomes.update(fresh)
    for outcome in fresh.values():
        if isinstance(outcome, Error):
            raise copy_error(outcome)
    fresh.clear()


def copy_error(error: Error) -> Error:
    """Give the exception to raise for an outcome.

    A frame that holds the exception that it raises is a cycle, which would keep the caller's
    arrays, and so the pool's memory, until a collection.
    """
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
