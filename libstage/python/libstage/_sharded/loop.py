"""Lets a blocking call run a coroutine, on an event loop that its thread keeps for that."""

import asyncio
import contextlib
import selectors
import signal
import threading
from collections.abc import Coroutine
from types import FrameType
from typing import Any

from .._connection import Process

# How long an interrupted call has to withdraw its requests.
_WITHDRAWAL_SECONDS = 1


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # Unlike epoll, poll shares no state with a forked child.
        super().__init__(selectors.PollSelector())
        self.process = Process.current

    def __del__(self) -> None:
        # Its constructor may have been interrupted.
        if hasattr(self, "process") and not self.is_running():
            with contextlib.suppress(ValueError):  # The collector has closed its sockets first.
                self.close()


_spare = threading.local()


def _run_to_its_end(work: Coroutine[Any, Any, None]) -> None:
    loop = vars(_spare).pop("loop", None)
    if loop is None or loop.process is not Process.current:
        loop = _Loop()
    outer = asyncio._get_running_loop()
    task = loop.create_task(work)
    try:
        asyncio._set_running_loop(None)
        loop.run_until_complete(task)
    except BaseException as error:
        if task.cancel():
            _finish_cancelling(loop, task)
        elif isinstance(error, Exception):
            _spare.loop = loop
        del task  # It holds the exception, which holds this frame.
        raise
    finally:
        asyncio._set_running_loop(outer)
    _spare.loop = loop


def run(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end, even if the caller is itself a coroutine or a signal's handler.

    Ctrl-C cancels `work`, and its exception is raised once that has ended. Raised in the midst of
    asyncio's own code, it could be swallowed, or leave a request or a tuple in a task that never
    runs again. A second Ctrl-C is raised at once.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return _run_to_its_end(work)
    raised: list[BaseException] = []
    task: asyncio.Task[Any] | None = None

    async def unless_interrupted() -> None:
        nonlocal task
        task = asyncio.current_task()
        if not raised:
            await work

    def postpone(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            if raised:
                raise
            raised.append(interrupt)
            if task and not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)

    try:
        signal.signal(signal.SIGINT, postpone)
        _run_to_its_end(unless_interrupted())
    finally:
        task = None  # It holds any exception, which holds this frame.
        if signal.getsignal(signal.SIGINT) is postpone:  # The handler may have set another.
            signal.signal(signal.SIGINT, handler)
        if raised:
            work.close()
            raise raised.pop() from None


def _finish_cancelling(loop: _Loop, task: "asyncio.Task[None]") -> None:
    """Let the task withdraw its requests. The loop is not used again."""
    timer = loop.call_later(_WITHDRAWAL_SECONDS, loop.stop)
    try:
        with contextlib.suppress(asyncio.CancelledError, Exception):
            loop.run_until_complete(task)
    finally:
        timer.cancel()
        loop.close()


def is_nested() -> bool:
    """Say whether the caller is itself on an event loop."""
    return asyncio._get_running_loop() is not None
