"""Sessions: hosting a server or connecting to one."""

import functools
import math
import operator
import os
import time
from collections.abc import Sequence
from typing import Any, Self

from . import _core, _dtypes
from ._args import ClientOptions, Description
from ._connection import Connection, Process, deadline_after, in_slices, pause_before, unsigned
from ._convert import from_memory
from ._errors import Closed, Disconnected, DTypeError, InvalidArgument
from ._map import Map
from ._schema import Shapes, describe


def open(
    endpoint: str | os.PathLike[str] | None = None,
    *,
    listen: bool | str = False,
    wait: bool = False,
    timeout: float | None = None,
    spin: bool = True,
    mode: int = 0,
    pool_limit: int = 0,
    job: str | None = None,
    replica: int = 0,
    task: int = 0,
    visible_devices: str | None = None,
    secret_file: str | os.PathLike[str] | None = None,
    cluster_file: str | os.PathLike[str] | None = None,
    peer_timeout: float | None = None,
) -> "Session":
    """Host a server, or connect to one.

    With no `endpoint`, this hosts one under a generated name. Otherwise it connects, or with
    `listen` hosts. If that is an address such as "tls://0.0.0.0:7000", other hosts are served there
    too. `wait` waits for the server to appear, for `timeout` seconds. `spin=False` trades latency
    for CPU time. The rest are as in `struct stage_open_opts`, with `peer_timeout` in seconds.
    """
    if isinstance(endpoint, os.PathLike):
        endpoint = os.path.abspath(endpoint)
    client = ClientOptions(
        0 if spin else _core.OPEN_NO_SPIN,
        None if secret_file is None else os.path.abspath(secret_file),
        None if cluster_file is None else os.path.abspath(cluster_file),
        0 if peer_timeout is None else unsigned("peer_timeout", int(peer_timeout * 1e9) or 1, 64),
    )
    options = (
        client._replace(flags=client.flags | (_core.OPEN_LISTEN if listen else 0)),
        unsigned("mode", mode, 32),
        unsigned("pool_limit", pool_limit, 64),
        job,
        replica,
        task,
        visible_devices,
        listen if listen and isinstance(listen, str) else None,
    )
    deadline = deadline_after(timeout)
    while True:
        try:
            context = _connect(endpoint, deadline, *options)
        except Disconnected as absent:
            if not wait:
                raise
            time.sleep(pause_before(deadline, absent))
        else:
            return Session(context.endpoint(), client, Connection(context))


def _connect(endpoint: str | None, deadline: int, *options: Any) -> _core.Context:
    return in_slices(lambda end: _core.Context(endpoint, end, *options), deadline, False)


def open_flags(watched: bool, wait: bool) -> int:
    """Give the flags that open a map."""
    return (_core.WATCHED if watched else 0) | (_core.WAIT if wait else 0)


class Session:
    """A connection to a server, from `open`.

    Any thread may use it. After a fork, or unpickled in another process, it connects anew.
    """

    def __init__(
        self, endpoint: str, client: ClientOptions, connection: Connection | None = None
    ) -> None:
        self.endpoint = endpoint
        """Where other processes reach the server."""
        self.listening = connection.context.listening() if connection else None
        """Where other hosts reach it, if this session hosts it and listens."""
        self._client = client
        self._connected = connection
        self._closed = False

    def _connection(self) -> Connection:
        with Process.current.lock:
            if self._closed:
                raise Closed("the session is closed")
            if self._connected is None or self._connected.process is not Process.current:
                self._connected = Connection(_connect(self.endpoint, 0, self._client))
            return self._connected

    def map(
        self,
        name: str,
        dtypes: Sequence[Any] | None = None,
        *,
        names: Sequence[str | None] | None = None,
        shapes: Shapes = None,
        ordered: bool = False,
        capacity: int = 0,
        memory_limit: int = 0,
        writers: int = 1,
        device: Any = None,
        soft_placement: bool = False,
        watched: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> Map:
        """Create a map, or open the one that has this name and description.

        Without `dtypes` it only finds the map, or with `wait` waits `timeout` seconds for it. A
        shape, or one of its dimensions, may be None for any. `device` is a device string, or
        prints as one. If this process ends without closing a `watched` handle, readers get
        `WriterDied`. `options` are any others of `struct stage_map_desc`, with times in seconds.
        """
        options.update(ordered=ordered, capacity=capacity, memory_limit=memory_limit)
        options.update(writers=writers, soft_placement=soft_placement)
        description = describe(dtypes, names, shapes, device, **options)
        flags = open_flags(watched, wait)
        connection = self._connection()
        handle = in_slices(
            lambda end: connection.context.open_map(name, description, flags, end),
            deadline_after(timeout),
            wait and description is None,
        )
        return self._adopt(connection, name, handle, watched)

    def _adopt(self, connection: Connection, name: str, handle: _core.Handle, watched: bool) -> Map:
        if watched:
            handle.keep_alive()
        return Map(self, name, Description.of(handle))._attach(connection, handle)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Allocate an array in the pool, to fill and then put without a copy.

        Write nothing to it after the put. If the pool is full this raises `OutOfMemory`, or with
        `wait` waits `timeout` seconds. A dtype that NumPy lacks gives a `Tensor`.
        """
        kind = _dtypes.parse(dtype)
        if kind is _dtypes.STRING:
            raise DTypeError("strings have no fixed size, so they cannot be allocated ahead")
        dims = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
        size = math.prod(dims) * kind.size
        if min(dims, default=0) < 0 or size >= 1 << 63:
            raise InvalidArgument(f"the shape {dims} is out of range")
        context, flags = self._connection().context, _core.WAIT if wait else 0
        allocate = functools.partial(context.alloc, size or 1, flags)
        memory = in_slices(allocate, deadline_after(timeout), wait)
        return from_memory(kind, dims, memory, -1, False)

    def remove(self, name: str) -> None:
        """Remove a map with its keys. Its handles and their waits get `Removed`."""
        self._connection().context.remove(name, False)

    def remove_container(self, name: str) -> int:
        """Remove every map that is called "`name`/...", and return how many went."""
        return self._connection().context.remove(name, True)

    def stats(self) -> dict[str, Any]:
        """Describe the server. Records have the members of <stage/uapi.h>; times are in ns."""
        return self._connection().context.stats()

    def maps(self) -> list[dict[str, Any]]:
        """List the statistics of every map."""
        return self._connection().context.records(_core.STAT_MAP)

    def rings(self) -> list[dict[str, Any]]:
        """List the statistics of every client's rings."""
        return self._connection().context.records(_core.STAT_RING)

    def pools(self) -> list[dict[str, Any]]:
        """List the host's pool, then that of each GPU in use."""
        return self._connection().context.records(_core.STAT_POOL)

    def holders(self) -> list[dict[str, Any]]:
        """List the maps and processes that hold pool memory."""
        return self._connection().context.records(_core.STAT_HOLDER)

    def waits(self) -> list[dict[str, Any]]:
        """List the requests that are parked, and why."""
        return self._connection().context.records(_core.STAT_WAIT)

    def devices(self) -> list[dict[str, Any]]:
        """List the server's devices, the CPU first. This makes it look for GPUs.

        In a cluster, other tasks' CPUs follow, each with the `endpoint` of its task.
        """
        return self._connection().context.records(_core.STAT_DEVICE)

    def close(self) -> None:
        """Close the handles and the connection, and end a hosted server.

        Other threads' waits end with `Closed`. Arrays that were read stay valid.
        """
        with Process.current.lock:
            connection, self._connected, self._closed = self._connected, None, True
        if connection is not None and connection.process is Process.current:
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.endpoint, self._client)

    def __repr__(self) -> str:
        return f"<libstage.Session {self.endpoint!r}>"
