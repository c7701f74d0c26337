"""What reads return."""

from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

from ._errors import Error, LeaseEnded


class Tuple(tuple[Any, ...]):
    """The fields that were read, by position or by name: `t[0] is t["x"]`, and `x, y = t`."""

    indices: tuple[int, ...]
    """The field that each value came from."""
    _names: tuple[str | None, ...]

    @property
    def names(self) -> tuple[str | None, ...]:
        """The name of each value's field."""
        return tuple(self._names[index] for index in self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            names = self.names
            if index not in names:
                raise KeyError(index)
            index = names.index(index)
        return tuple.__getitem__(self, index)


class Lease:
    """A borrowed key, which unpacks as `key, values`.

    A `with` block acknowledges it on a clean exit, and otherwise offers it again.
    """

    def __init__(
        self, key: int, values: Tuple, deliveries: int, settle: Callable[[bool], None]
    ) -> None:
        self.key = key
        self.values = values
        self.deliveries = deliveries
        """How often the key has been leased, this time included."""
        self._tell_server = settle
        self._settled = False

    def ack(self) -> None:
        """End the lease and remove the key."""
        self._settle(True)

    def nack(self) -> None:
        """End the lease and offer the key again, in its old position."""
        self._settle(False)

    def _settle(self, ack: bool) -> None:
        if self._settled:
            raise LeaseEnded(f"the lease of key {self.key} has ended")
        self._settled = True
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
            if not self._settled:
                self._settle(kind is None)
        except Error:
            # The block's own exception says more than a nack that came too late.
            if kind is None:
                raise
