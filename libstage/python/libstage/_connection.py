"""One process's connection to a server, its deadlines, and how it closes."""

import _thread
import atexit
import contextlib
import operator
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _core
from ._errors import Error, InvalidArgument, Timeout, Unanswered
from ._posted import flush_for_good

if TYPE_CHECKING:
    from ._call import Driver
    from ._driver import LoopDriver

_PAUSE = 10_000_000
_FOREVER = 2**32
# In seconds. A close gives a silent server the peer timeout, so this only bounds a slow one.
_LONGEST_CLOSE = 60


def deadline_after(timeout: float | None) -> int:
    """Give the extension's form of a timeout in seconds."""
    if timeout is None or timeout > _FOREVER:
        return 0
    if not timeout >= 0:
        raise InvalidArgument(f"a timeout is None or at least 0, not {timeout!r}")
    return time.monotonic_ns() + int(timeout * 1e9) if timeout else _core.AT_ONCE


def has_passed(deadline: int) -> bool:
    """Say whether a deadline, which may be 0 for none, is over."""
    return 0 < deadline <= time.monotonic_ns()


def unsigned(name: str, value: int, bits: int) -> int:
    """Check a number that C would otherwise cut to size."""
    if not 0 <= operator.index(value) < 1 << bits:
        raise InvalidArgument(f"{name} is out of range: {value}")
    return operator.index(value)


def nanoseconds(name: str, seconds: float | None) -> int:
    """Convert a time that is not a timeout. Only None gives 0."""
    if seconds is None:
        return 0
    try:
        fits = 0 <= seconds < 2**32
    except TypeError:
        raise TypeError(f"{name} is a number of seconds, not {seconds!r}") from None
    if not fits:
        raise InvalidArgument(f"{name} is out of range: {seconds}")
    return round(seconds * 1e9) or 1


def pause_before(deadline: int, obstacle: Error) -> float:
    """Give the seconds to sleep before polling again, or raise `Timeout` past the deadline."""
    left = deadline - time.monotonic_ns() if deadline else _PAUSE
    if left <= 0:
        raise Timeout(f"timed out: {obstacle}") from None
    return min(left, _PAUSE) / 1e9


def in_background(work: Callable[[], object]) -> bool:
    """Run `work` on a thread that nobody waits for, if one can start. It takes no lock."""
    if not sys.is_finalizing():
        with contextlib.suppress(RuntimeError):  # no thread can be started
            _thread.start_new_thread(work, ())
            return True
    return False


def is_failure(error: object) -> bool:
    """Say whether a writer has failed, given the exception that ends its `with` block or None."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    if error is not None and not isinstance(error, GeneratorExit):
        return True
    # An atexit function or a finalizer may be closing for a script that an exception has ended.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    return crashed and (sys.is_finalizing() or not threading.main_thread().is_alive())


class Process:
    """Identifies this process. A fork replaces `current`, which tells handles to reconnect."""

    current: "Process"

    def __init__(self) -> None:
        Process.current = self
        self.watches_exit = False
        self.closing: set[_core.Context] = set()
        """The contexts whose close a thread is finishing. They may have tuples to send back."""

    def finish_closing(self, context: _core.Context) -> None:
        def close() -> None:
            try:
                context.close(True)
            finally:
                self.closing.discard(context)

        self.closing.add(context)
        if not in_background(close):
            self.closing.discard(context)

    def await_closes(self) -> None:
        until = deadline_after(_LONGEST_CLOSE)
        while self.closing and self is Process.current and not has_passed(until):
            time.sleep(_PAUSE / 1e9)

    def watch_exit(self) -> None:
        """Do for a child of multiprocessing, which leaves by os._exit(), what exit() would."""
        util = sys.modules.get("multiprocessing.util")
        if util and not self.watches_exit:
            self.watches_exit = True
            util.Finalize(None, self._end_child, exitpriority=-1)

    def _end_child(self) -> None:
        if sys.modules["multiprocessing"].parent_process():
            self.await_closes()
            _core.prepare_exit()


Process()
os.register_at_fork(after_in_child=Process)
atexit.register(lambda: Process.current.await_closes())


class _ClosedOffTheLoop:
    """Dropping a handle or a context waits for the server, so an event loop has a thread do it."""

    hosts = True

    def __del__(self) -> None:
        if self.hosts or sys.is_finalizing():
            return
        running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
        if running_loop and running_loop():
            members = vars(self).copy()
            vars(self).clear()
            in_background(members.clear)


class Connection(_ClosedOffTheLoop):
    """A context, with the drivers and handles that this process has opened on it.

    There is no lock here: a thread that held one at the interpreter's exit would never release it.
    """

    def __init__(self, context: _core.Context) -> None:
        self.process = Process.current
        self.process.watch_exit()
        self.context = context
        self.hosts = context.hosts()
        self.watched: set[_core.Handle] = set()
        self.posting: weakref.WeakSet[OpenHandle] = weakref.WeakSet()
        self.spare_drivers: list[Driver] = []
        self.loop_drivers: weakref.WeakKeyDictionary[object, LoopDriver]
        self.loop_drivers = weakref.WeakKeyDictionary()
        self.awaited: set[LoopDriver] = set()
        """The drivers on which a coroutine waits."""
        self.undrained: dict[int, LoopDriver] = {}
        """By thread, one that has sent something, such as an ack, and not awaited the answer."""

    def is_current(self) -> bool:
        """Say whether it is this process's own, and not inherited."""
        return self.process is Process.current

    def drain(self) -> None:
        """Keep a blocking call from overtaking what this thread's event loop has sent."""
        driver = self.undrained.pop(threading.get_ident(), None)
        if driver:
            with contextlib.suppress(Error):
                driver.drain()

    def _drain_awaited(self) -> None:
        for driver in self.awaited.copy():
            if driver.thread == threading.get_ident():
                self.undrained[driver.thread] = driver
        self.drain()

    def close_handle(self, opened: "OpenHandle", failed: bool) -> None:
        posting = [opened] if opened in self.posting else []
        self._flush_and(lambda: self._close_handle(opened.handle, failed), posting, failed)

    def close(self, failed: bool) -> None:
        self._flush_and(lambda: self._close(failed), list(self.posting), failed)

    def _flush_and(
        self, close: Callable[[], None], posting: list["OpenHandle"], failed: bool
    ) -> None:
        """Flush and close. A late error is raised unless another exception is on its way."""
        self.posting.difference_update(posting)
        answers = False
        try:
            flush_for_good(posting)
            answers = True
        except Error as error:
            answers = not isinstance(error, Unanswered)
            if not failed:
                raise
        finally:
            # The library's own close would wait for a silent server all over again.
            if answers:
                close()
            else:
                in_background(close)

    def _close_handle(self, handle: _core.Handle, failed: bool) -> None:
        self.watched.discard(handle)
        self._drain_awaited()
        if not handle.close(failed, False):
            in_background(lambda: handle.close(failed, True))
        self._wake_coroutines()

    def _close(self, failed: bool) -> None:
        self._drain_awaited()
        if failed:
            self._close_watched(True)
        ended = self.context.close(False)
        self._wake_coroutines()
        self._close_watched(False)
        if not ended:
            self.process.finish_closing(self.context)

    def _close_watched(self, failed: bool) -> None:
        for handle in self.watched.copy():
            self._close_handle(handle, failed)

    def _wake_coroutines(self) -> None:
        for driver in self.awaited.copy():
            driver.wake_all()


class OpenHandle(_ClosedOffTheLoop):
    """A handle that this process has opened."""

    def __init__(self, connection: Connection, handle: _core.Handle) -> None:
        self.connection = connection
        self.handle = handle
        self.hosts = connection.hosts
        self.nr_unposted = 0
        """Awaited puts that have yet to be posted. Later ones queue behind them."""
