"""The exceptions, and the library's error number for each."""

import errno
from collections.abc import Sequence
from typing import Any

from . import _core


class Error(Exception):
    """The base of libstage's errors."""

    errno: Any = None
    """The C library's error number, if the error came from there."""
    partial: Sequence[Any] = ()
    """What `put_many` or `pop_many` had done when it failed."""
    unanswered: Sequence[int] = ()
    """The positions of a `put_many`'s puts whose fate is not known."""
    late: bool = False
    """Whether this is the error of an earlier put, which was posted."""
    key: int | None = None
    """That put's key, unless the map was to pick one."""
    stored: int = 0
    """How many rows a `put_batch` is known to have stored. They are its first."""

    def __str__(self) -> str:
        return Exception.__str__(self)


class Timeout(Error, TimeoutError):
    """The call was still waiting when its time was up."""


class Unanswered(Timeout):
    """The server did not answer in time, and may yet do what was asked: all of it or nothing."""


class Finished(Error, EOFError):
    """The map's writers are done, and what was asked for cannot come."""


class Aborted(Error, RuntimeError):
    """The map was aborted. The message is the one that `Map.abort` was given."""


class WriterDied(Error, RuntimeError):
    """A watched writer's process ended without closing its handle."""

    pid: int = 0


class InvalidArgument(Error, ValueError):
    """A bad index, shape, name or value, or a description that differs from the live map's."""


class DTypeError(InvalidArgument, TypeError):
    """A value does not have its field's dtype, or would change on the way to it."""


class TooLarge(InvalidArgument):
    """A tuple could never fit its map or the pool, or something is past a limit."""


class AlreadyExists(Error, ValueError):
    """The key or the field has been put already, or another server has the endpoint."""


class AlreadyPopped(Error, LookupError):
    """The key is there, but the field has been taken."""


class NotFound(Error, LookupError):
    """There is no such map or container."""


class Removed(Error, LookupError):
    """The map was removed."""


class LeaseEnded(Error, RuntimeError):
    """The lease had ended or timed out, or its key was dropped or cleared."""


class Stale(Error, LookupError):
    """The key is below the floor that `Map.drop(below=)` has set."""


class OutOfMemory(Error, MemoryError):
    """The pool, a quota or the card is full. The message says who holds the memory."""


def can_be_waited_out(full: OutOfMemory) -> bool:
    """Say whether a put that has raised this may go on to wait for memory."""
    return not full.late and full.errno != errno.EDQUOT


class DeviceError(Error, RuntimeError):
    """No device matches, or a copy to or from a GPU failed."""


class Disconnected(Error, ConnectionError):
    """No server has the endpoint, or the server has ended."""


class AccessDenied(Error, PermissionError):
    """The server, or its socket file, does not admit this client."""


class Closed(Error, ValueError):
    """The handle or its session is closed."""


class Imported(Error):
    """A read took nothing, because it had to map device memory first. It is to be made again."""


_CLASSES: dict[int, type[Error]] = {
    errno.E2BIG: TooLarge,
    errno.EACCES: AccessDenied,
    errno.EADDRINUSE: AlreadyExists,
    errno.EAGAIN: Timeout,
    errno.EBADF: Closed,
    errno.EBADMSG: InvalidArgument,
    errno.ECANCELED: Closed,
    errno.ECONNABORTED: Aborted,
    errno.ECONNREFUSED: Disconnected,
    errno.ECONNRESET: Disconnected,
    errno.EDQUOT: OutOfMemory,
    errno.EEXIST: AlreadyExists,
    errno.EIDRM: Removed,
    errno.EINPROGRESS: Unanswered,
    errno.EINVAL: InvalidArgument,
    errno.EIO: DeviceError,
    errno.ENODATA: AlreadyPopped,
    errno.ENODEV: DeviceError,
    errno.ENOENT: NotFound,
    errno.ENOMEM: OutOfMemory,
    errno.EOWNERDEAD: WriterDied,
    errno.EPIPE: Finished,
    errno.ERANGE: Stale,
    errno.EREMOTE: Imported,
    errno.ESTALE: LeaseEnded,
    errno.ETIMEDOUT: Timeout,
}


def from_errno(
    number: int, message: str, pid: int, late: bool = False, key: int | None = None
) -> Error:
    """Make the exception for a failed call. The extension calls this."""
    error = _CLASSES.get(number, Error)(message)
    error.errno = number
    if late:
        error.late, error.key = late, key
    if isinstance(error, WriterDied):
        error.pid = pid
    return error


_core.use_errors(from_errno)
