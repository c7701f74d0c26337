"""What reads return."""

import functools
from typing import Any, ClassVar

from . import _core


class Tuple(_core.Fields):
    """The fields that were read, by position or by name: `t[0] is t["x"]`, and `x, y = t`."""

    __slots__ = ()

    indices: tuple[int, ...] = ()
    """The field that each value came from."""
    names: tuple[str | None, ...] = ()
    """The name of each value's field."""
    _positions: ClassVar[dict[str, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.indices, self.names, tuple(self))


@functools.lru_cache(1024)
def tuple_type(indices: tuple[int, ...], names: tuple[str | None, ...]) -> type[Tuple]:
    """Give the class for one choice of fields. It holds their names, so instances need not."""
    positions = {name: position for position, name in enumerate(names) if name}
    kind = _core.fields_subclass(Tuple)
    kind.indices, kind.names, kind._positions = indices, names, positions
    return kind


def _restore(indices: tuple[int, ...], names: tuple[str | None, ...], values: Any) -> Tuple:
    return tuple_type(indices, names)(values)
