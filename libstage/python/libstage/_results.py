"""What reads return."""

import functools
from collections.abc import Iterator
from typing import Any

from . import _core
from ._errors import LeaseEnded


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


class Lease(_core.LeaseBlock):
    """A borrowed key, which unpacks as `key, values`.

    A `with` block acknowledges it on a clean exit. If the block raises, or the lease is dropped
    before it has ended, the key is offered again.
    """

    def __init__(self, result: _core.Result, values: Tuple) -> None:
        self.key = result.key
        self.values = values
        self.deliveries = result.deliveries
        """How often the key has been leased, this time included."""
        self._result = result

    def ack(self) -> None:
        """End the lease and remove the key."""
        self._end(True)

    def nack(self) -> None:
        """End the lease and offer the key again, in its old position."""
        self._end(False)

    def _end(self, ack: bool) -> None:
        if not self._result.owns():
            raise LeaseEnded(f"the lease of key {self.key} has ended")
        self._tell_server(ack)

    def _tell_server(self, ack: bool) -> None:
        self._result.end_lease(ack)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.key, self.values))
