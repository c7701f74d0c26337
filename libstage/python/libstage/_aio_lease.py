"""Leases that end without holding up the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import Any, Self

from . import _core
from ._call import END, PUT, Call, Request, copy_error, keep_a_spare_ring
from ._connection import Connection, in_background
from ._driver import LoopDriver, in_thread
from ._errors import Error, LeaseEnded, Timeout, Unanswered
from ._lease import Added, Lease, Leases


class Answer:
    """The answer to a request that has been sent. It may be awaited, or ignored."""

    def __init__(self, wait: Callable[[], Awaitable[None]] | None = None) -> None:
        self._wait = wait

    def __await__(self) -> Generator[Any, None, None]:
        if self._wait:
            yield from self._wait().__await__()


def _may_block(connection: Connection) -> bool:
    return connection.hosts or not asyncio._get_running_loop()


def _begin(connection: Connection) -> Call:
    driver = LoopDriver.of(connection)
    driver.reap(_core.AT_ONCE)
    return Call(driver, None, _core.AT_ONCE)


def _forget_void(call: Call, results: Sequence[_core.Result]) -> None:
    for position, error in call.errors.items():
        if isinstance(error, LeaseEnded):
            results[position].forget()


async def _wait(call: Call, results: Sequence[_core.Result]) -> None:
    """Await a request for each of `results`. None is withdrawn, however this ends."""
    try:
        call.renew()
        await call.wait()
    except Timeout as late:
        raise Unanswered(*late.args) from None
    finally:
        _forget_void(call, results)


def _end_blocking(leases: Sequence[Lease], ending: int) -> None:
    if ending == _core.END_RENEW:
        Lease.renew(leases[0])
    elif len(leases) == 1:
        leases[0]._result.end_lease(ending == _core.END_ACK)
    else:
        Leases(leases).__exit__(None if ending == _core.END_ACK else Error, None, None)


def _try_to_end(leases: Sequence[Lease], ending: int) -> Error | None:
    if len(leases) > 1:
        keep_a_spare_ring(leases[0]._origin[1].context)
    try:
        _end_blocking(leases, ending)
    except Error as error:
        return error.with_traceback(None)
    return None


def _send(leases: Sequence["AsyncLease"], ending: int, tells: bool = False) -> Answer:
    """Ack, nack or renew open leases. A thread takes those for which the rings have no room.

    With `tells`, a refusal that comes promptly is raised here, for a caller that awaits nothing.
    """
    if not leases:
        return Answer()
    _, connection = leases[0]._origin
    if _may_block(connection):
        _end_blocking(leases, ending)
        return Answer()
    call, results, rest = _begin(connection), [lease._result for lease in leases], None
    for position, result in enumerate(results):
        if not call.driver.queue(END, call.book, position, (None, result, ending)):
            rest = in_thread(functools.partial(_try_to_end, leases[position:], ending), False)
            break
    call.driver.sent_without_waiting()
    if tells:
        LoopDriver.of(connection).wait_a_moment(call)
        if call.errors:
            _forget_void(call, results)
            raise copy_error(next(iter(call.errors.values())))

    async def wait() -> None:
        error = await asyncio.shield(rest) if rest else None
        await _wait(call, results)
        if error:
            raise error

    return Answer(wait)


async def _add(
    call: Call, result: _core.Result, unsent: list[Request], alone: asyncio.Event
) -> None:
    """See an ack with fields through. Once it is `alone`, nobody else would end its lease."""
    try:
        await call.start(unsent)
        await _wait(call, [result])
    except Error as error:
        if alone.is_set() and not isinstance(error, Unanswered):
            in_background(result.give_back)
        raise
    result.forget()


def _exit(leases: Sequence["AsyncLease"], clean: bool, tells: bool = False) -> Answer:
    still_open = [lease for lease in leases if lease._result.owns() and not lease._adding]
    for lease in leases:
        if lease._adding:
            lease._let_go()
    with contextlib.suppress(*[] if clean else [Error]):
        return _send(still_open, _core.END_ACK if clean else _core.END_NACK, tells)
    return Answer()


async def _exit_awaiting(leases: Sequence["AsyncLease"], clean: bool) -> None:
    answer = _exit(leases, clean)
    if not clean:
        return
    errors = []
    for lease in leases:
        if lease._adding:
            try:
                await lease._added()
            except Error as error:
                errors.append(error)
    await answer
    if errors:
        raise errors.pop(0)


class AsyncLease(Lease):
    """A lease whose `ack`, `nack` and `renew` send at once, and give an answer to await."""

    _adding: "asyncio.Task[None] | None" = None
    """An ack with fields, until its outcome has been told. If it fails, the lease is still open."""

    def ack(self, fields: Added = None) -> Answer:  # type: ignore[override]
        self._check_open()
        if fields is None:
            return _send([self], _core.END_ACK, tells=True)
        schema, connection = self._origin
        if _may_block(connection):
            Lease(self._result, self.values, schema).ack(fields)
            return Answer()
        mask, tensors = self._pack(fields, schema)
        call = _begin(connection)
        args = self._handle(), self._result, mask, _core.AT_ONCE, tensors, _core.NO_ASK
        sent = call.driver.try_start(PUT, call.book, 0, args)
        call.driver.sent_without_waiting()
        unsent: list[Request] = [] if sent else [(0, PUT, args)]
        self._alone = asyncio.Event()
        self._adding = asyncio.create_task(_add(call, self._result, unsent, self._alone))
        return Answer(self._added)

    async def _added(self) -> None:
        if self._adding:
            await asyncio.wait([self._adding])
            self._tell_outcome()

    def _tell_outcome(self) -> None:
        task, self._adding = self._adding, None
        if task:
            task.result()

    def nack(self, delay: float = 0) -> Answer:  # type: ignore[override]
        self._hold_back(delay)
        return _send([self], _core.END_NACK, tells=True)

    def renew(self) -> Answer:  # type: ignore[override]
        self._check_open()
        return _send([self], _core.END_RENEW, tells=True)

    def _check_open(self) -> None:
        if self._adding and not self._adding.done():
            raise self._ended()
        self._tell_outcome()
        super()._check_open()

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        _exit([self], kind is None, tells=kind is None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await _exit_awaiting([self], kind is None)

    def _let_go(self) -> None:
        """Have the key offered again, unless an ack with fields that is on its way succeeds."""
        if self._adding and not self._adding.done():
            self._alone.set()
        elif self._result.owns() and not (self._adding and self._adding.cancelled()):
            # A collection can run this in the middle of the driver's own work, so a thread does it.
            in_background(self._result.give_back)

    def __del__(self) -> None:
        if self._result.owns() and not _may_block(self._origin[1]):
            self._let_go()


class AsyncLeases(Leases[AsyncLease]):
    """The leases of an awaited `lease_many`."""

    __slots__ = ()

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        _exit(self, kind is None, tells=kind is None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await _exit_awaiting(self, kind is None)
