"""Keyed tensor staging between threads and processes, through shared memory.

Start with `open`. The modules `aio`, `device`, `torch`, `tf` and `ray` are imported separately.
"""

from typing import TYPE_CHECKING

from ._errors import (
    Aborted,
    AccessDenied,
    AlreadyExists,
    AlreadyPopped,
    Closed,
    DeviceError,
    Disconnected,
    DTypeError,
    Error,
    Finished,
    InvalidArgument,
    LeaseEnded,
    NotFound,
    OutOfMemory,
    Removed,
    Stale,
    Timeout,
    TooLarge,
    Unanswered,
    WriterDied,
)
from ._lease import Lease, Leases
from ._map import Map
from ._pack import unpack
from ._ragged import Ragged
from ._results import Tuple
from ._session import Session, open
from ._tensor import Tensor

if TYPE_CHECKING:
    from ._sharded.blocking import Sharded
else:

    def __getattr__(name: str) -> type:
        """Import `Sharded` at its first use, since it needs asyncio."""
        if name != "Sharded":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._sharded.blocking import Sharded

        return Sharded


__all__ = [
    "Aborted",
    "AccessDenied",
    "AlreadyExists",
    "AlreadyPopped",
    "Closed",
    "DTypeError",
    "DeviceError",
    "Disconnected",
    "Error",
    "Finished",
    "InvalidArgument",
    "Lease",
    "LeaseEnded",
    "Leases",
    "Map",
    "NotFound",
    "OutOfMemory",
    "Ragged",
    "Removed",
    "Session",
    "Sharded",
    "Stale",
    "Tensor",
    "Timeout",
    "TooLarge",
    "Tuple",
    "Unanswered",
    "WriterDied",
    "open",
    "unpack",
]
