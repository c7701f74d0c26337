"""What reads return."""

import functools
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

from . import _core
from ._errors import Error, LeaseEnded


class Tuple(_core.Fields):
    """The fields that were read, by position or by name: `t[0] is t["x"]`, and `x, y = t`."""

    __slots__ = ()

    indices: tuple[int, ...] = ()
    """The field that each value came from."""
    names: tuple[str | None, ...] = ()
    """The name of each value's field."""

    def _by_name(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(name)
        return self[self.names.index(name)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.indices, self.names, tuple(self))


@functools.lru_cache(1024)
def tuple_type(indices: tuple[int, ...], names: tuple[str | None, ...]) -> type[Tuple]:
    """Give the class for one choice of fields. It holds their names, so instances need not."""
    return type("Tuple", (Tuple,), {"__slots__": (), "indices": indices, "names": names})


def _restore(indices: tuple[int, ...], names: tuple[str | None, ...], values: Any) -> Tuple:
    return tuple_type(indices, names)(values)


class Lease:
    """A borrowed key, which unpacks as `key, values`.

    A `with` block acknowledges it on a clean exit, and otherwise offers it again.
    """

    def __init__(
        self, key: int, values: Tuple, deliveries: int, end_lease: Callable[[bool], None]
    ) -> None:
        self.key = key
        self.values = values
        self.deliveries = deliveries
        """How often the key has been leased, this time included."""
        self._tell_server = end_lease
        self._ended = False

    def ack(self) -> None:
        """End the lease and remove the key."""
        self._end(True)

    def nack(self) -> None:
        """End the lease and offer the key again, in its old position."""
        self._end(False)

    def _end(self, ack: bool) -> None:
        if self._ended:
            raise LeaseEnded(f"the lease of key {self.key} has ended")
        self._ended = True
        self._tell_server(ack)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.key, self.values))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if not self._ended:
                self._end(kind is None)
        except Error:
            # If the block raised, report its exception and not the failure of the nack.
            if kind is None:
                raise
