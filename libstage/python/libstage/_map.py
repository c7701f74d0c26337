"""Map handles, and the blocking calls on them."""

import contextlib
import errno
import itertools
import operator
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

from . import _core
from ._args import Description, ReadParams, Value
from ._connection import (
    SLICE,
    Connection,
    OpenHandle,
    Outcomes,
    Process,
    Request,
    deadline_after,
    windows,
)
from ._core import Result
from ._errors import (
    Closed,
    Error,
    Finished,
    Imported,
    InvalidArgument,
    OutOfMemory,
    Removed,
    Timeout,
)
from ._options import decode_options
from ._results import Lease, Tuple
from ._schema import Indices, ReadOptions, Schema

if TYPE_CHECKING:
    from ._session import Session

Item: TypeAlias = tuple[int, Tuple]
Items: TypeAlias = Iterable[tuple[int | None, Any]]
Keys: TypeAlias = int | Iterable[int]

PUT, READ = _core.Ring.put, _core.Ring.read
_POP, _LEASE = _core.OP_POP, _core.OP_LEASE
_PLAIN_READ = ReadParams()


def keys_to_pop(keys: Keys) -> list[int | None]:
    """Give the key of each read of a `pop_many`. None stands for the next."""
    if isinstance(keys, Iterable):
        wanted: list[int | None] = [operator.index(key) for key in keys]
        if len(set(wanted)) < len(wanted):
            raise InvalidArgument("pop_many was given a key twice")
        return wanted
    if keys < 0:
        raise InvalidArgument(f"cannot pop {keys} keys")
    return [None] * keys


def stream_keys(start: int | None) -> Iterator[int | None]:
    """Give the key of each read of `items`."""
    return itertools.repeat(None) if start is None else itertools.count(start)


def without_waiting(params: ReadParams) -> ReadParams:
    """Give the parameters of the same read with no wait."""
    return ReadParams(params.mask, 0, params.flags | _core.NOWAIT, params.max_bytes)


def unanswered(requests: Sequence[Request], outcomes: Outcomes) -> list[Request]:
    """Give the requests that have no outcome yet."""
    return [(position, prep, args) for position, prep, args in requests if position not in outcomes]


@contextlib.contextmanager
def reporting_partial(outcomes: Outcomes) -> Iterator[None]:
    """Set `partial` on any exception that ends a `put_many`, to the puts that were stored."""
    try:
        yield
    except BaseException as error:
        vars(error)["partial"] = sorted(outcomes.items())
        raise


class Map:
    """A handle on a map of tuples under integer keys, from `Session.map`.

    Any thread may use it. After a fork, or unpickled in another process, it opens the map anew.
    `indices` chooses fields by position or name, in any order. Every read takes these `options`:

    - `timeout` is in seconds: None, the default, waits for ever, and 0 not at all.
    - `to_host=True` copies a GPU map's tensors to the host.
    - `max_bytes` makes a read of a larger payload fail with `TooLarge`, and take nothing.

    Each option of the map's description is an attribute.
    """

    ordered: bool
    capacity: int
    memory_limit: int
    writers: int

    def __init__(self, session: "Session", name: str, description: Description) -> None:
        # Tuples that left the map just as their reader was interrupted.
        self._rescued: list[Result] = []
        self.session = session
        self.name = name
        self._description = description
        self._schema = schema = Schema(name, description)
        options = decode_options(description.options)
        del options["soft_placement"]  # It applies to the open, and the map does not keep it.
        for option, value in options.items():
            setattr(self, option, value)
        self.device = description.device
        self.names = schema.names
        self.shapes = schema.shapes
        self.dtypes = tuple(dtype.name for dtype in schema.dtypes)
        self._opened: OpenHandle | None = None
        self._closed = False

    def _attach(self, connection: Connection, handle: _core.Handle) -> Self:
        with Process.current.lock:
            self._rescued = []
            self._opened = OpenHandle(connection, handle)
            connection.maps.add(self)
        return self

    def _open(self, blocking: bool = True) -> OpenHandle:
        opened = self._opened
        if opened is not None and opened.connection.process is Process.current:
            if opened.connection.unconfirmed and blocking:
                opened.connection.confirm()
            return opened
        with Process.current.lock:
            if self._closed:
                raise Closed("the map handle is closed")
            if self._opened is opened:
                connection = self.session._connection()
                handle = connection.context.open_map(self.name, None, 0, 0)
                if Description.of(handle) != self._description:
                    raise Removed(f'map "{self.name}" was removed, and another has its name')
                self._attach(connection, handle)
        return self._open(blocking)

    def put(
        self,
        key: int | None,
        values: Any,
        indices: Indices = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Give some or all fields of a key, waiting for room, and return the key.

        A key of None takes the next unused one. `values` is a list or tuple with a value for each
        chosen field, a dictionary by name, or the array of a single field. An array that lies in
        the pool is not copied, so write nothing to it afterwards. If the pool is full this raises
        `OutOfMemory`, or with `wait` waits for memory too.
        """
        opened = self._open()
        deadline = 0 if timeout is None else deadline_after(timeout)
        if indices is None and not wait:
            stored = opened.handle.put(key, values, deadline)
            if stored is not None:
                return stored
        return self._put(opened, key, *self._schema.pack(values, indices), deadline, wait)

    def _put(
        self,
        opened: OpenHandle,
        key: int | None,
        mask: int,
        tensors: list[Value],
        deadline: int,
        wait: bool,
    ) -> int:
        outcomes: Outcomes = {}
        while True:
            try:
                opened.run(((0, PUT, (opened.handle, key, mask, deadline, tensors)),), outcomes)
                return int(outcomes[0])
            except OutOfMemory:
                if not wait:
                    raise
            # Wait for memory for one slice only. Once it has some, this call may go on to wait
            # for room in the map, which is better done on a ring.
            end = time.monotonic_ns() + SLICE
            try:
                return opened.handle.put_waiting_for_memory(
                    key, mask, min(deadline or end, end), tensors
                )
            except Error as error:
                if error.errno != errno.EINTR and (
                    0 < deadline <= end or type(error) is not Timeout
                ):
                    raise

    def _puts(
        self, opened: OpenHandle, items: Items, indices: Indices, timeout: float | None
    ) -> Iterator[Iterator[Request]]:
        deadline, order = deadline_after(timeout), self._schema.choose(indices)[1]

        def request(position: int, item: tuple[int | None, Any]) -> Request:
            key, values = item
            mask, tensors = self._schema.pack(values, order)
            return position, PUT, (opened.handle, key, mask, deadline, tensors)

        return windows(itertools.starmap(request, enumerate(items)))

    def put_many(
        self, items: Items, indices: Indices = None, *, timeout: float | None = None
    ) -> list[int]:
        """Put pairs of a key and values with many in flight at once, and return their keys.

        If one fails, those that wait are withdrawn, and the exception's `partial` lists the
        position in `items` and the key of each that was stored, which may include later ones.
        """
        opened = self._open()
        outcomes: Outcomes = {}
        with reporting_partial(outcomes):
            for window in self._puts(opened, items, indices, timeout):
                opened.run(window, outcomes)
        return [key for _, key in sorted(outcomes.items())]

    def _read(self, op: int, key: int | None, indices: Indices, options: ReadOptions) -> Any:
        """Return a `Lease` for a lease, and otherwise the key and the values."""
        # The common cases of `_open` and `unpack` are spelled out, to save their calls.
        opened = self._opened
        if (
            opened is None
            or opened.connection.process is not Process.current
            or opened.connection.unconfirmed
        ):
            opened = self._open()
        if indices is None and not options:
            params, order = _PLAIN_READ, None
        else:
            params, order = self._schema.params(indices, **options)
        outcomes: Outcomes = {}
        try:
            if self._rescued or not opened.handle.read(op, key, params, outcomes):
                self._run_reads(opened, [(0, READ, (opened.handle, op, key, params))], outcomes)
            result = outcomes[0]
            if op == _LEASE:
                return self._lease_of(opened, result)
            if order is None and not result.any_raw:
                return result.key, self._schema.whole(result.tensors)
            return result.key, self._schema.unpack(result, order)
        except BaseException:
            self._rescue(op, opened, outcomes)
            raise

    def _run_reads(self, opened: OpenHandle, reads: Sequence[Request], outcomes: Outcomes) -> None:
        if self._rescued:
            reads = self._claim(reads, outcomes)
        while True:
            try:
                return opened.run(reads, outcomes)
            except Imported:
                reads = unanswered(reads, outcomes)

    def _rescue(self, op: int, opened: OpenHandle, outcomes: Outcomes) -> None:
        """After an interrupted read, keep what it popped for the next, and nack what it leased."""
        if op == _POP:
            self._rescued[:0] = outcomes.values()
        elif op == _LEASE and outcomes:
            with contextlib.suppress(Error):
                self._lease_of(opened, outcomes[0]).nack()

    def _claim(self, reads: Sequence[Request], outcomes: Outcomes) -> list[Request]:
        """Answer pops from rescued tuples of exactly their fields. Return the other reads."""
        with Process.current.lock:
            for tag, _, (_, op, key, params) in reads:
                mask = params.mask or self._schema.all_fields
                for position, result in enumerate(self._rescued):
                    if op == _POP and key in (None, result.key) and mask == result.mask:
                        outcomes[tag] = result
                        del self._rescued[position]
                        break
        return unanswered(reads, outcomes)

    def get(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """Wait for a key to be complete, and return read-only views. The map keeps the tuple."""
        values: Tuple = self._read(_core.OP_GET, operator.index(key), indices, options)[1]
        return values

    def pop(self, key: int, indices: Indices = None, **options: Unpack[ReadOptions]) -> Tuple:
        """Wait for a key to be complete, and take fields of it. The last frees its slot."""
        values: Tuple = self._read(_POP, operator.index(key), indices, options)[1]
        return values

    def popitem(self, indices: Indices = None, **options: Unpack[ReadOptions]) -> Item:
        """Pop the next key: the smallest if the map is ordered, and otherwise the oldest."""
        item: Item = self._read(_POP, None, indices, options)
        return item

    def pop_many(
        self, keys: Keys, indices: Indices = None, **options: Unpack[ReadOptions]
    ) -> list[Item]:
        """Pop with many in flight at once, and return pairs of a key and values.

        Given keys, it waits for all of them. Given a number, it waits for the next key, and takes
        up to that many of those that are ready. If it fails, the `partial` of the `Error` has the
        pairs that were taken.
        """
        opened = self._open()
        params, order = self._schema.params(indices, **options)
        wanted = keys_to_pop(keys)
        outcomes: Outcomes = {}

        def pop(first: int, end: int, params: ReadParams) -> None:
            reads = [(i, READ, (opened.handle, _POP, wanted[i], params)) for i in range(first, end)]
            self._run_reads(opened, reads, outcomes)

        try:
            try:
                if wanted[:1] == [None]:
                    pop(0, 1, params)
                    with contextlib.suppress(Timeout, Finished):
                        pop(1, len(wanted), without_waiting(params))
                else:
                    pop(0, len(wanted), params)
            except Error as error:
                error.partial = self._items(wanted, outcomes, order)
                outcomes.clear()
                raise
            return self._items(wanted, outcomes, order)
        except BaseException:
            self._rescue(_POP, opened, outcomes)
            raise

    def _items(
        self, wanted: list[int | None], outcomes: Outcomes, order: Sequence[int] | None
    ) -> list[Item]:
        """Give the pairs that were read: named keys in the caller's order, others as they came."""
        results = map(outcomes.__getitem__, outcomes if wanted[:1] == [None] else sorted(outcomes))
        return [(result.key, self._schema.unpack(result, order)) for result in results]

    def lease(self, key: int | None = None, **options: Unpack[ReadOptions]) -> Lease:
        """Borrow all that remains of a key, or of the next one, while other readers wait.

        If the session closes or the process dies before `Lease.ack`, the key is offered again.
        """
        lease: Lease = self._read(_LEASE, key, None, options)
        return lease

    def _lease_of(self, opened: OpenHandle, result: Result) -> Lease:
        token = result.token

        def end_lease(ack: bool) -> None:
            try:
                opened.handle.end_lease(token, ack)
            except Closed:
                # The handle is closed, but the lease belongs to the session: use a new handle.
                opened.connection.context.open_map(self.name, None, 0, 0).end_lease(token, ack)

        return Lease(result.key, self._schema.unpack(result), result.deliveries, end_lease)

    def __iter__(self) -> Iterator[Item]:
        """Pop items as they come, until the map is finished."""
        return self.items(None)

    def items(self, start: int | None = 0, **options: Unpack[ReadOptions]) -> Iterator[Item]:
        """Pop consecutive keys, or from None whichever are next, until the map is finished."""
        with contextlib.suppress(Finished):
            for key in stream_keys(start):
                yield self._read(_POP, key, None, options)

    def size(self) -> int:
        """Count the complete keys, with those partly popped or leased."""
        return self._open().handle.size()

    def incomplete_size(self) -> int:
        """Count the keys that still lack a field."""
        return self._open().handle.incomplete_size()

    def stats(self) -> dict[str, Any]:
        """Give the members of `struct stage_map_stats`, with `finished` and `aborted`."""
        stats = self._open().handle.stats()
        stats["finished"] = bool(stats["state"] & _core.STATE_FINISHED)
        stats["aborted"] = bool(stats["state"] & _core.STATE_ABORTED)
        return stats

    def clear(self) -> None:
        """Drop all keys. Waiting puts go ahead, and readers keep waiting."""
        self._open().handle.control(_core.OP_CLEAR)
        self._rescued.clear()

    def finish(self) -> None:
        """Say that one writer is done. The last of the map's `writers` ends the stream."""
        self._open().handle.control(_core.OP_FINISH)

    def abort(self, message: str = "the map was aborted") -> None:
        """Fail every waiting and later put and read with `Aborted` and this message."""
        self._open().handle.abort(message.replace("\0", "\\0").encode(errors="backslashreplace"))

    def reset(self) -> None:
        """Clear the map and undo `finish` and `abort`, for the next epoch."""
        self._open().handle.control(_core.OP_RESET)
        self._rescued.clear()

    def close(self) -> None:
        """Close the handle. The map stays, and other threads' waits end with `Closed`."""
        self._put_back()
        with Process.current.lock:
            opened, self._opened, self._closed = self._opened, None, True
        if opened is not None and opened.connection.process is Process.current:
            opened.close()

    def _put_back(self) -> None:
        """Return the rescued tuples to the map, since this handle will read no more."""
        while self._rescued and self._opened and self._opened.connection.process is Process.current:
            result = self._rescued.pop(0)
            values = self._schema.unpack(result)
            try:
                self.put(result.key, values, values.indices, timeout=0)
            except Error as error:
                message = f"key {result.key}, of an interrupted pop, cannot be put back: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __del__(self) -> None:
        self._put_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Map, (self.session, self.name, self._description)

    def __repr__(self) -> str:
        return f"<libstage.Map {self.name!r} at {self.session.endpoint!r}>"
