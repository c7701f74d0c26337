"""One process's connection to a server, and the blocking calls that run on its rings."""

import contextlib
import errno
import itertools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from . import _core
from ._errors import Closed, Disconnected, Error, InvalidArgument, Timeout

if TYPE_CHECKING:
    from ._driver import Driver
    from ._map import Map

# A position, a method of Ring, and its arguments after the tag.
Request: TypeAlias = tuple[int, Callable[..., bool], tuple[Any, ...]]
# What the requests that succeeded gave, by their position, in order of completion.
Outcomes: TypeAlias = dict[int, Any]
T = TypeVar("T")

RING_ENTRIES = 128
SLICE = 100_000_000
_PAUSE = 10_000_000
_WINDOW_BYTES = 64 << 20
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

    If `sliced`, each try waits for at most `SLICE`, so that Python sees signals and closes.
    """
    while True:
        end = time.monotonic_ns() + SLICE
        last = not sliced or 0 < deadline <= end
        try:
            return call(deadline if last else end)
        except Error as error:
            if error.errno != errno.EINTR and (last or not isinstance(error, Timeout)):
                raise


def pause_before(deadline: int, obstacle: Error) -> float:
    """Give the seconds to sleep before polling again, or raise `Timeout` past the deadline."""
    left = deadline - time.monotonic_ns() if deadline else _PAUSE
    if left <= 0:
        raise Timeout(f"timed out: {obstacle}") from None
    return min(left, _PAUSE) / 1e9


def windows(puts: Iterator[Request]) -> Iterator[Iterator[Request]]:
    """Split puts into bounded runs, so that a full map blocks before copies fill the pool."""

    def window(first: Request) -> Iterator[Request]:
        size = 0
        for put in itertools.chain([first], itertools.islice(puts, RING_ENTRIES - 1)):
            yield put
            _, _, (_, _, _, _, values) = put
            for value in values:
                memory = value.memory
                size += len(memory) if type(memory) is bytes else getattr(memory, "nbytes", 0)
            if size >= _WINDOW_BYTES:
                return

    return map(window, puts)


class Process:
    """Identifies this process. A fork replaces `current`, which tells handles to reconnect."""

    current: "Process"

    def __init__(self) -> None:
        self.lock = threading.RLock()
        Process.current = self


Process()
os.register_at_fork(after_in_child=Process)


class Connection:
    """A context, with the rings, drivers and handles that this process has opened on it."""

    def __init__(self, context: _core.Context) -> None:
        self.process = Process.current
        self.context = context
        self.spare_rings: list[_core.Ring] = []
        self.drivers: weakref.WeakKeyDictionary[object, Driver] = weakref.WeakKeyDictionary()
        """The `aio` driver of each event loop."""
        self.unconfirmed: dict[int, tuple[_core.Handle, bool]] = {}
        """The acks and nacks that `aio` has sent without waiting for the answer, by token."""
        self.closables: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.maps: weakref.WeakSet[Map] = weakref.WeakSet()

    def confirm(self) -> None:
        """Repeat the unconfirmed acks and nacks, so that no blocking call overtakes them."""
        for token, (handle, ack) in self.unconfirmed.copy().items():
            with contextlib.suppress(Error):
                handle.end_lease(token, ack)
            self.unconfirmed.pop(token, None)

    def close(self) -> None:
        with self.process.lock:
            maps, closables = list(self.maps), list(self.closables)
        for handle in maps:
            handle._put_back()
        for closable in closables:
            closable.begin_close()
        for closable in closables:
            closable.close()
        self.context.close()


class Closable:
    """Something that coroutines wait on. Closing it wakes them all."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.closing = False
        self.wakers: set[Callable[[], None]] = set()
        """A callback for each waiting coroutine."""
        with connection.process.lock:
            connection.closables.add(self)

    def begin_close(self) -> None:
        self.closing = True
        for wake in self.wakers.copy():
            wake()

    def close(self) -> None:
        self.begin_close()

    def close_if_unused(self) -> None:
        """Finish a close, if no call is left. Each call that ends while `closing` calls this."""


class OpenHandle(Closable):
    """An open handle, and the calls that have requests on it.

    The server gives a closed handle's number to the next open, so a request that it had yet to
    read would act on another map. The handle therefore closes only when its last user has left.
    """

    def __init__(self, connection: Connection, handle: _core.Handle) -> None:
        self.handle = handle
        self.threads: dict[_core.Ring, int] = {}
        """The ring and thread of each blocking call. Each checks `closing` once a `SLICE`."""
        super().__init__(connection)

    def run(self, requests: Iterable[Request], outcomes: Outcomes) -> None:
        """Run requests until all are done or one fails, and withdraw the rest.

        However this ends, `outcomes` has all that succeeded.
        """
        spare = self.connection.spare_rings
        try:
            ring = spare.pop()
        except IndexError:
            ring = _core.Ring(self.connection.context, RING_ENTRIES)
        idle = False
        self.threads[ring] = threading.get_ident()
        try:
            for tag, prep, args in requests:
                while not self.closing and not prep(ring, tag, *args):
                    ring.reap(outcomes, True, True)
                if self.closing:
                    raise Closed("the map handle is closed")
            while ring.reap(outcomes, True, True):
                if self.closing:
                    ring.cancel(None)
            idle = True
        except BaseException:
            _withdraw(ring, outcomes)
            idle = True
            raise
        finally:
            del self.threads[ring]
            if self.closing:
                self.close_if_unused()
            if idle:
                spare.append(ring)

    def begin_close(self) -> None:
        self.handle.begin_close()
        super().begin_close()

    def close(self) -> None:
        self.begin_close()
        # Wait for the other threads' calls, which may be about to receive a tuple. This thread's
        # own call cannot end here: a signal's handler has interrupted it.
        while set(self.threads.copy().values()) - {threading.get_ident()}:
            time.sleep(0.001)
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if not self.threads and not self.wakers:
            self.connection.confirm()
            self.handle.close()


def _withdraw(ring: _core.Ring, outcomes: Outcomes) -> None:
    """Cancel all that is in flight, and leave in `outcomes` only what succeeded."""
    try:
        if ring.reap(outcomes, False, False):
            ring.cancel(None)
            while ring.reap(outcomes, True, False):
                pass
    except (Closed, Disconnected):
        pass
    finally:
        for tag in [tag for tag, outcome in outcomes.items() if isinstance(outcome, Error)]:
            del outcomes[tag]
