from typing import Any, TypeAlias

from ._errors import Error

OPEN_LISTEN: int
OPEN_WAIT: int
OPEN_NO_SPIN: int
WAIT: int
WATCHED: int
TO_HOST: int
NOWAIT: int
MAP_ORDERED: int
MAP_SOFT_PLACEMENT: int
MAP_FINISHED: int
MAP_ABORTED: int
OP_GET: int
OP_POP: int
OP_LEASE: int
ANY_DIM: int
STAT_RING: int
STAT_MAP: int
STAT_POOL: int
STAT_HOLDER: int
STAT_WAIT: int
STAT_DEVICE: int
SQE_ANY_KEY: int

Shape: TypeAlias = tuple[int, ...]
# Fields (name, dtype, shape), flags, capacity, memory limit, writers, device.
Description: TypeAlias = tuple[
    tuple[tuple[str | None, int, Shape | None], ...], int, int, int, int, str | None
]
# Dtype, shape and memory: contiguous bytes, or on a card (address, size, ordinal, complete, owner).
# Unless it is complete, the put waits for the default stream.
Value: TypeAlias = tuple[int, Shape, Any]
# Key, token, deliveries, and tensors (field, shape, memory, ordinal or -1, shared).
Result: TypeAlias = tuple[int, int, int, tuple[tuple[int, Shape, Any, int, bool], ...]]
# Text, job, replica, task, type, id.
Name: TypeAlias = tuple[str, str, int, int, str, int]

class Buffer:
    def address(self) -> int: ...
    def record_stream(self, stream: int, /) -> int: ...

class Handle:
    def close(self) -> None: ...
    def describe(self) -> Description: ...
    def size(self) -> int: ...
    def incomplete_size(self) -> int: ...
    def clear(self) -> int: ...
    def finish(self) -> int: ...
    def reset(self) -> int: ...
    def abort(self, message: bytes, /) -> int: ...
    def settle(self, token: int, ack: bool, /) -> int: ...
    def stats(self) -> dict[str, Any]: ...

class Context:
    def __init__(
        self,
        endpoint: str | None,
        flags: int,
        deadline: int,
        mode: int = ...,
        pool_limit: int = ...,
        job: str | None = ...,
        replica: int = ...,
        task: int = ...,
        visible_devices: str | None = ...,
        /,
    ) -> None: ...
    def close(self) -> None: ...
    def endpoint(self) -> str: ...
    def alloc(self, size: int, flags: int, deadline: int, /) -> Buffer: ...
    def remove(self, name: str, container: bool, /) -> int: ...
    def open_map(
        self, name: str, description: Description | None, flags: int, deadline: int, /
    ) -> Handle: ...
    def stats(self) -> dict[str, Any]: ...
    def records(self, kind: int, /) -> list[dict[str, Any]]: ...

class Ring:
    # put, read and cancel return False if the ring has no room. A mask of 0 is all fields.
    def __init__(self, context: Context, entries: int, /) -> None: ...
    def put(
        self,
        tag: int,
        handle: Handle,
        key: int | None,
        mask: int,
        deadline: int,
        values: list[Value],
        /,
    ) -> bool: ...
    def read(
        self,
        tag: int,
        handle: Handle,
        key: int | None,
        mask: int,
        deadline: int,
        op: int,
        flags: int,
        /,
    ) -> bool: ...
    def cancel(self, tag: int | None, /) -> bool: ...
    # Submits, stores what has completed under its tag, and returns how many are still in flight.
    def reap(self, outcomes: dict[int, Error | Any], wait: bool, /) -> int: ...
    def arm(self) -> int: ...
    def fileno(self) -> int: ...

def dtypes() -> list[tuple[str, int, int]]: ...
def device_parse(text: str, /) -> Name: ...
def device_merge(target: str, other: str, soft: bool, /) -> Name: ...
def device_matches(pattern: str, name: str, /) -> bool: ...
def dlpack_export(
    owner: object,
    address: int,
    device: tuple[int, int],
    code: int,
    bits: int,
    shape: Shape,
    versioned: bool,
    flags: int,
    /,
) -> Any: ...

# Address, device, (code, bits, lanes), shape, strides.
def dlpack_inspect(
    capsule: object, /
) -> tuple[int, tuple[int, int], tuple[int, int, int], Shape, Shape | None]: ...
