"""Sessions: hosting a server or connecting to one."""

import functools
import math
import operator
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from . import _core, _dtypes
from ._args import ClientOptions, Description
from ._connection import (
    Connection,
    Process,
    deadline_after,
    is_failure,
    nanoseconds,
    pause_before,
    unsigned,
)
from ._convert import from_memory
from ._errors import Closed, Disconnected, DTypeError, InvalidArgument
from ._map import Map
from ._pack import Packing
from ._posted import window_of
from ._schema import Groups, Shapes, describe

Progress = Callable[[int, int], object] | None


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
    grace: float | None = None,
    reconnect: bool = False,
) -> "Session":
    """Host a server, or connect to one.

    With no `endpoint`, this hosts one under a generated name. Otherwise it connects, or with
    `listen` hosts. If that is an address such as "tls://0.0.0.0:7000", other hosts are served there
    too. `wait` waits for the server to appear, for `timeout` seconds. `spin=False` trades latency
    for CPU time. `grace` is how long past its timeout a call waits for a server that does not
    answer, by default 0.25 seconds. With `reconnect`, the session and its maps outlast a restart
    of the server or a cut link, and waits carry on. The rest are as
    in `struct stage_open_opts`, in seconds.
    """
    if isinstance(endpoint, os.PathLike):
        endpoint = os.path.abspath(endpoint)
    client = ClientOptions(
        (0 if spin else _core.OPEN_NO_SPIN) | (_core.OPEN_RECONNECT if reconnect else 0),
        None if secret_file is None else os.path.abspath(secret_file),
        None if cluster_file is None else os.path.abspath(cluster_file),
        nanoseconds("peer_timeout", peer_timeout),
        nanoseconds("grace", grace),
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
            context = _core.Context(endpoint, deadline, *options)
        except Disconnected as absent:
            if not wait:
                raise
            time.sleep(pause_before(deadline, absent))
        else:
            return Session(context.endpoint(), client, Connection(context))


def layout(shape: int | Sequence[int], dtype: Any) -> tuple[_dtypes.DType, tuple[int, ...], int]:
    """Give the dtype, the shape and the bytes to allocate for an array of `Session.empty`."""
    kind = _dtypes.parse(dtype)
    if kind is _dtypes.STRING:
        raise DTypeError("strings have no fixed size, so they cannot be allocated ahead")
    dims = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    size = math.prod(dims) * kind.size
    if min(dims, default=0) < 0 or size >= 1 << 63:
        raise InvalidArgument(f"the shape {dims} is out of range")
    return kind, dims, size or 1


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
        self._endpoint = endpoint
        self.listening = connection.context.listening() if connection else None
        """Where other hosts reach it, if this session hosts it and listens."""
        self._client = ClientOptions(*client)  # 0.1.0 pickled a shorter, plain tuple
        self._connections = {connection.process: connection} if connection else {}
        self._closed = False

    @functools.cached_property
    def endpoint(self) -> str:
        """Where other processes reach the server."""
        for connection in self._connections.copy().values():
            connection.context.mark_known()
        return self._endpoint

    def _connection(self, deadline: int = 0) -> Connection:
        connection = self._connections.get(Process.current)
        if connection is None and not self._closed:
            made = Connection(_core.Context(self._endpoint, deadline, self._client))
            # Of two threads that connect at once, the first wins.
            connection = self._connections.setdefault(Process.current, made)
            for process in self._connections.copy():
                if process is not Process.current or self._closed:
                    self._connections.pop(process, None)
        if connection is None or self._closed:
            raise Closed("the session is closed")
        if connection.undrained:
            connection.drain()
        return connection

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
        groups: Groups = None,
        posted: int = False,
        **options: Any,
    ) -> Map:
        """Create a map, or open the one that has this name and description.

        Without `dtypes` it only finds the map, or with `wait` waits `timeout` seconds for it. A
        shape, or one of its dimensions, may be None for any. `device` is a device string, or
        prints as one. Readers get `WriterDied` if this process ends without closing a `watched`
        handle, or if an exception ends its `with` block or its session's. The puts of a `posted`
        handle return once they are queued: see `Map.flush`. A number there says how many may be in
        flight, and True is 256.

        `groups` gives each group of readers the fields that it needs, or None for all. `options`
        are the others of `struct stage_map_desc`, with times in seconds: `ttl`, `join_timeout`,
        `lease_timeout`, `max_deliveries`, and `overflow="drop_oldest"`.
        """
        options.update(ordered=ordered, capacity=capacity, memory_limit=memory_limit)
        options.update(writers=writers, soft_placement=soft_placement)
        description = describe(dtypes, names, shapes, device, groups, **options)
        flags, window = open_flags(watched, wait), window_of(posted)
        deadline = deadline_after(timeout)
        connection = self._connection(deadline)
        handle = connection.context.open_map(name, description, flags, deadline)
        if window:
            handle.post_puts(window, deadline)
        return self._adopt(connection, name, handle, watched, posted)

    def _adopt(
        self, connection: Connection, name: str, handle: _core.Handle, watched: bool, posted: int
    ) -> Map:
        made = Map(self, name, Description.of(handle), posted=posted)
        return made._attach(connection, handle, watched)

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
        if not wait and timeout is None:
            code = _dtypes.parse(dtype).code
            array = self._connection().context.empty_usual(shape, code)
            if array is not None:
                return array
        kind, dims, size = layout(shape, dtype)
        deadline = deadline_after(timeout)
        context, flags = self._connection(deadline).context, _core.WAIT if wait else 0
        return from_memory(kind, dims, context.alloc(size, flags, deadline), -1, False)

    def pack(self, tree: Any, *, wait: bool = False, timeout: float | None = None) -> Any:
        """Copy a tree into one `uint8` array in the pool, for a put and then `libstage.unpack`.

        A tree is made of dictionaries, lists and tuples, whose leaves are arrays, tensors, numbers,
        strings, bytes and None. `wait` and `timeout` are as for `empty`.
        """
        packing = Packing(tree)
        out = self.empty(packing.size, "uint8", wait=wait, timeout=timeout)
        return packing.write(out, self._connection().context.copy)

    def remove(self, name: str) -> None:
        """Remove a map with its keys. Its handles and their waits get `Removed`."""
        self._connection().context.remove(name, False)

    def remove_container(self, name: str) -> int:
        """Remove every map that is called "`name`/...", and return how many went."""
        return self._connection().context.remove(name, True)

    def save(
        self,
        path: str | os.PathLike[str],
        maps: str | Iterable[str] | None = None,
        *,
        timeout: float | None = None,
        progress: Progress = None,
    ) -> dict[str, int]:
        """Write the named maps, or all, to a snapshot, and count its `maps`, `keys` and `bytes`.

        The server carries on, and `path` is replaced only once the whole file is on the disk.
        `progress` is called now and then with the bytes that are done and those of the file.
        """
        names = () if maps is None else (maps,) if isinstance(maps, str) else tuple(maps)
        if maps is not None and not names:
            raise InvalidArgument("name at least one map, or give None for all")
        deadline = deadline_after(timeout)
        context = self._connection(deadline).context
        return context.snapshot(True, os.fsencode(path), names, deadline, progress)

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float | None = None,
        progress: Progress = None,
    ) -> dict[str, int]:
        """Bring back all the maps of a snapshot, or none, and count as `save` does.

        A map that exists must have the same description, and be as `Map.reset` leaves it. A file
        that is damaged or cut off raises `InvalidArgument`.
        """
        deadline = deadline_after(timeout)
        context = self._connection(deadline).context
        return context.snapshot(False, os.fsencode(path), (), deadline, progress)

    def stats(self) -> dict[str, Any]:
        """Describe the server. Records have the members of <stage/uapi.h>; times are in ns."""
        return self._connection().context.stats()

    def maps(self) -> list[dict[str, Any]]:
        """List the statistics of every map."""
        return self._connection().context.records(_core.STAT_MAP)

    def groups(self) -> list[dict[str, Any]]:
        """List how far each group of each map has come."""
        return self._connection().context.records(_core.STAT_GROUP)

    def rings(self) -> list[dict[str, Any]]:
        """List the statistics of every client's rings."""
        return self._connection().context.records(_core.STAT_RING)

    def pools(self) -> list[dict[str, Any]]:
        """List the host's pool, then that of each GPU in use."""
        return self._connection().context.records(_core.STAT_POOL)

    def quotas(self) -> list[dict[str, Any]]:
        """List the containers whose share of the pool is bounded."""
        return self._connection().context.records(_core.STAT_QUOTA)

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
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._closed = True
        connection = self._connections.pop(Process.current, None)
        self._connections.clear()
        if connection is not None:
            connection.close(is_failure(error))

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.endpoint, self._client)

    def __repr__(self) -> str:
        return f"<libstage.Session {self.endpoint!r}>"
