"""Map handles, and the blocking calls on them."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from . import _core
from ._connection import Connection, Link, Outcomes, Process, Request, deadline_after
from ._errors import Closed, Error, Finished, InvalidArgument, Removed
from ._results import Lease, Tuple
from ._schema import Indices, Schema

if TYPE_CHECKING:
    from ._core import Description, Result
    from ._session import Session

_PUT, _READ = _core.Ring.put, _core.Ring.read


def check_key(key: int) -> int:
    """Refuse what is not a signed 64-bit integer."""
    key = operator.index(key)
    if not -(2**63) <= key < 2**63:
        raise InvalidArgument(f"a key has 64 bits, and {key} does not fit")
    return key


def _successes(outcomes: Outcomes) -> list[tuple[int, Any]]:
    return [item for item in sorted(outcomes.items()) if not isinstance(item[1], Error)]


class Map:
    """A handle on a map of tuples under integer keys, from `Session.map`.

    Any thread may use it. After a fork, or unpickled in another process, it opens the map anew.
    A `timeout` is in seconds: None waits for ever, and 0 not at all. `indices` chooses fields by
    position or name, in any order. `to_host` copies a GPU map's tensors to the host.
    """

    def __init__(self, session: "Session", name: str, description: "Description") -> None:
        self.session = session
        self.name = name
        self._description = description
        self._schema = schema = Schema(name, description)
        _, flags, self.capacity, self.memory_limit, self.writers, self.device = description
        self.ordered = bool(flags & _core.MAP_ORDERED)
        self.names = schema.names
        self.shapes = schema.shapes
        self.dtypes = tuple(dtype.name for dtype in schema.dtypes)
        self._link: Link | None = None
        self._closed = False
        # Tuples that left the map just as their reader was interrupted.
        self._rescued: list[Result] = []

    def _attach(self, connection: Connection, handle: _core.Handle) -> Self:
        with Process.current.lock:
            self._rescued = []
            self._link = Link(connection, handle)
            connection.maps.add(self)
        return self

    def _open(self) -> Link:
        link = self._link
        if link is not None and link.connection.process is Process.current:
            return link
        with Process.current.lock:
            if self._closed:
                raise Closed("the map handle is closed")
            if self._link is link:
                connection = self.session._connection()
                handle = connection.context.open_map(self.name, None, 0, 0)
                if handle.describe() != self._description:
                    raise Removed(f'map "{self.name}" was removed, and another has its name')
                self._attach(connection, handle)
        return self._open()

    def put(
        self, key: int | None, values: Any, indices: Indices = None, timeout: float | None = None
    ) -> int:
        """Give some or all fields of a key, waiting for room, and return the key.

        A key of None takes the next unused one. `values` is a list or tuple with a value for each
        chosen field, a dictionary by name, or the array of a single field. An array that lies in
        the pool is not copied, so write nothing to it afterwards.
        """
        link = self._open()
        outcomes: Outcomes = {}
        request = self._put_request(link.handle, key, values, indices, deadline_after(timeout))
        link.run((request,), outcomes)
        return int(outcomes[0])

    def _put_request(
        self, handle: _core.Handle, key: int | None, values: Any, indices: Indices, deadline: int
    ) -> Request:
        mask, tensors = self._schema.pack(values, indices)
        return _PUT, (handle, None if key is None else check_key(key), mask, deadline, tensors)

    def put_many(
        self,
        items: Iterable[tuple[int | None, Any]],
        indices: Indices = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Put pairs of a key and values with many in flight at once, and return their keys.

        If one fails, those that wait are withdrawn, and the exception's `partial` lists the
        position in `items` and the key of each that was stored, which may include later ones.
        """
        link = self._open()
        deadline = deadline_after(timeout)
        chosen = self._schema.choose(indices)[1]
        requests = (
            self._put_request(link.handle, k, values, chosen, deadline) for k, values in items
        )
        outcomes: Outcomes = {}
        try:
            link.run(requests, outcomes)
        except BaseException as error:
            vars(error)["partial"] = _successes(outcomes)
            raise
        return [key for _, key in _successes(outcomes)]

    def _read(
        self, op: int, key: int | None, indices: Indices, timeout: float | None, to_host: bool
    ) -> Any:
        """Return a `Lease` for a lease, and otherwise the key and the values."""
        link = self._open()
        mask, order = self._schema.choose(indices)
        args = link.handle, key, mask, deadline_after(timeout), op, _core.TO_HOST if to_host else 0
        outcomes: Outcomes = {}
        try:
            if not (self._rescued and op == _core.OP_POP and self._claim(key, mask, outcomes, 0)):
                link.run(((_READ, args),), outcomes)
            if op == _core.OP_LEASE:
                return self._lease_of(link, outcomes[0])
            return outcomes[0][0], self._schema.unpack(outcomes[0], order)
        except BaseException:
            self._rescue(op, link, outcomes)
            raise

    def _rescue(self, op: int, link: Link, outcomes: Outcomes) -> None:
        for _, result in _successes(outcomes):
            if op == _core.OP_POP:
                self._rescued.append(result)
            elif op == _core.OP_LEASE:
                with contextlib.suppress(Error):
                    self._lease_of(link, result).nack()

    def _claim(self, key: int | None, mask: int, outcomes: Outcomes, tag: int) -> bool:
        """Serve a pop from the rescued tuples, if one has just its fields."""
        mask = mask or (1 << len(self.dtypes)) - 1
        with Process.current.lock:
            for position, result in enumerate(self._rescued):
                if key in (None, result[0]) and sum(1 << t[0] for t in result[3]) == mask:
                    outcomes[tag] = result
                    del self._rescued[position]
                    return True
        return False

    def get(
        self,
        key: int,
        indices: Indices = None,
        timeout: float | None = None,
        *,
        to_host: bool = False,
    ) -> Tuple:
        """Wait for a key to be complete, and return read-only views. The map keeps the tuple."""
        values: Tuple = self._read(_core.OP_GET, check_key(key), indices, timeout, to_host)[1]
        return values

    def pop(
        self,
        key: int,
        indices: Indices = None,
        timeout: float | None = None,
        *,
        to_host: bool = False,
    ) -> Tuple:
        """Wait for a key to be complete, and take fields of it. The last frees its slot."""
        values: Tuple = self._read(_core.OP_POP, check_key(key), indices, timeout, to_host)[1]
        return values

    def popitem(
        self, indices: Indices = None, timeout: float | None = None, *, to_host: bool = False
    ) -> tuple[int, Tuple]:
        """Pop the next key: the smallest if the map is ordered, and otherwise the oldest."""
        item: tuple[int, Tuple] = self._read(_core.OP_POP, None, indices, timeout, to_host)
        return item

    def pop_many(
        self,
        keys: int | Iterable[int],
        indices: Indices = None,
        timeout: float | None = None,
        *,
        to_host: bool = False,
    ) -> list[tuple[int, Tuple]]:
        """Pop the listed keys, or that many of the next ones, with many in flight at once.

        It waits for all. If that fails, as it does at the end of a finished map, the `partial` of
        the `Error` has the pairs of a key and values that were taken.
        """
        link = self._open()
        mask, order = self._schema.choose(indices)
        if isinstance(keys, Iterable):
            wanted: list[int | None] = [check_key(key) for key in keys]
        elif keys < 0:
            raise InvalidArgument(f"cannot pop {keys} keys")
        else:
            wanted = [None] * keys
        tail = mask, deadline_after(timeout), _core.OP_POP, _core.TO_HOST if to_host else 0
        outcomes: Outcomes = {}

        def prep(ring: _core.Ring, tag: int, key: int | None) -> bool:
            if self._rescued and self._claim(key, mask, outcomes, tag):
                return True
            return ring.read(tag, link.handle, key, *tail)

        def taken() -> list[tuple[int, Tuple]]:
            return [(r[0], self._schema.unpack(r, order)) for _, r in _successes(outcomes)]

        try:
            link.run(((prep, (key,)) for key in wanted), outcomes)
            return taken()
        except Error as error:
            error.partial = taken()
            raise
        except BaseException:
            self._rescue(_core.OP_POP, link, outcomes)
            raise

    def lease(
        self, key: int | None = None, timeout: float | None = None, *, to_host: bool = False
    ) -> Lease:
        """Borrow all that remains of a key, or of the next one, while other readers wait.

        If the session closes or the process dies before `Lease.ack`, the key is offered again.
        """
        key = None if key is None else check_key(key)
        lease: Lease = self._read(_core.OP_LEASE, key, None, timeout, to_host)
        return lease

    def _lease_of(self, link: Link, result: "Result") -> Lease:
        key, token, deliveries, _ = result

        def settle(ack: bool) -> None:
            try:
                link.handle.settle(token, ack)
            except Closed:
                # A lease is the session's, and outlives the handle that it came through.
                link.connection.context.open_map(self.name, None, 0, 0).settle(token, ack)

        return Lease(key, self._schema.unpack(result), deliveries, settle)

    def __iter__(self) -> Iterator[tuple[int, Tuple]]:
        """Pop items as they come, until the map is finished."""
        with contextlib.suppress(Finished):
            while True:
                yield self.popitem()

    def items(self, start: int = 0, timeout: float | None = None) -> Iterator[tuple[int, Tuple]]:
        """Pop consecutive keys, until the map is finished and the next one cannot come."""
        with contextlib.suppress(Finished):
            for key in itertools.count(start):
                yield key, self.pop(key, timeout=timeout)

    def size(self) -> int:
        """Count the complete keys, with those partly popped or leased."""
        return self._open().handle.size()

    def incomplete_size(self) -> int:
        """Count the keys that still lack a field."""
        return self._open().handle.incomplete_size()

    def stats(self) -> dict[str, Any]:
        """Give the members of `struct stage_map_stats`, with `finished` and `aborted`."""
        stats = self._open().handle.stats()
        stats["finished"] = bool(stats["state"] & _core.MAP_FINISHED)
        stats["aborted"] = bool(stats["state"] & _core.MAP_ABORTED)
        return stats

    def clear(self) -> None:
        """Drop all keys. Waiting puts go ahead, and readers keep waiting."""
        self._open().handle.clear()
        self._rescued.clear()

    def finish(self) -> None:
        """Say that one writer is done. The last of the map's `writers` ends the stream."""
        self._open().handle.finish()

    def abort(self, message: str = "the map was aborted") -> None:
        """Fail every waiting and later put and read with `Aborted` and this message."""
        self._open().handle.abort(message.replace("\0", "\\0").encode(errors="backslashreplace"))

    def reset(self) -> None:
        """Clear the map and undo `finish` and `abort`, for the next epoch."""
        self._open().handle.reset()
        self._rescued.clear()

    def close(self) -> None:
        """Close the handle. The map stays, and other threads' waits end with `Closed`."""
        if self._link is not None and self._link.connection.process is Process.current:
            self._put_back()
        with Process.current.lock:
            link, self._link, self._closed = self._link, None, True
        if link is not None and link.connection.process is Process.current:
            link.close()

    def _put_back(self) -> None:
        while self._rescued:
            result = self._rescued.pop(0)
            values = self._schema.unpack(result)
            try:
                self.put(result[0], values, values.indices, timeout=0)
            except Error as error:
                message = f"key {result[0]}, of an interrupted pop, cannot be put back: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Map, (self.session, self.name, self._description)

    def __repr__(self) -> str:
        return f"<libstage.Map {self.name!r} at {self.session.endpoint!r}>"
