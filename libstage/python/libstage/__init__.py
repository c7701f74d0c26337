"""Keyed tensor staging between threads and processes, through shared memory.

Start with `open`. `libstage.aio`, `libstage.torch` and `libstage.tf` are imported separately.
"""

from ._devices import DeviceName
from ._errors import (
    Aborted,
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
    Timeout,
    TooLarge,
    WriterDied,
)
from ._map import Map
from ._results import Lease, Tuple
from ._session import Session, open
from ._tensor import Tensor

__all__ = [
    "Aborted",
    "AlreadyExists",
    "AlreadyPopped",
    "Closed",
    "DTypeError",
    "DeviceError",
    "DeviceName",
    "Disconnected",
    "Error",
    "Finished",
    "InvalidArgument",
    "Lease",
    "LeaseEnded",
    "Map",
    "NotFound",
    "OutOfMemory",
    "Removed",
    "Session",
    "Tensor",
    "Timeout",
    "TooLarge",
    "Tuple",
    "WriterDied",
    "open",
]
