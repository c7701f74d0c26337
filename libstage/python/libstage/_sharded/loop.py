"""Lets a blocking call run a coroutine, on an event loop that its thread keeps for that."""

import asyncio
import selectors
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from .._connection import Process

T = TypeVar("T")

# How long an interrupted call has to withdraw its requests.
_WITHDRAWAL_SECONDS = 1


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # Unlike epoll, poll shares no state with a forked child.
        super().__init__(selectors.PollSelector())
        self.process = Process.current

    def __del__(self) -> None:
        if not self.is_running():
            self.close()


_spare = threading.local()


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, even if the caller is itself a coroutine or a signal's handler."""
    loop = vars(_spare).pop("loop", None)
    if loop is None or loop.process is not Process.current:
        loop = _Loop()
    outer = asyncio._get_running_loop()
    task: asyncio.Task[T] = loop.create_task(work)
    try:
        asyncio._set_running_loop(None)
        loop.run_until_complete(task)
    except BaseException as error:
        if task.cancel():
            _finish_cancelling(loop, task, error)
        elif isinstance(error, Exception):
            _spare.loop = loop
        del task  # It holds the exception, which holds this frame.
        raise
    finally:
        asyncio._set_running_loop(outer)
    _spare.loop = loop
    return task.result()


def _finish_cancelling(loop: _Loop, task: "asyncio.Task[Any]", interrupt: BaseException) -> None:
    """Pass on to the interrupt what the task says that it had done. The loop is not used again."""
    timer = loop.call_later(_WITHDRAWAL_SECONDS, loop.stop)
    try:
        loop.run_until_complete(task)
    except (asyncio.CancelledError, Exception) as ended:
        vars(interrupt).update(vars(ended))
    finally:
        timer.cancel()
        loop.close()


def is_nested() -> bool:
    """Say whether the caller is itself on an event loop."""
    return asyncio._get_running_loop() is not None
