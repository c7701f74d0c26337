"""A map's fields: choosing them, and converting their values."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _core, _dtypes
from ._convert import from_memory, to_value
from ._errors import InvalidArgument
from ._results import Tuple

if TYPE_CHECKING:
    from ._core import Description, Result, Value

Indices: TypeAlias = Iterable[int | str] | None
Shapes: TypeAlias = Sequence[Sequence[int | None] | None] | None


def describe_fields(
    dtypes: Sequence[Any], names: Sequence[str | None] | None, shapes: Shapes
) -> tuple[tuple[str | None, int, tuple[int, ...] | None], ...]:
    """Turn the arguments of `Session.map` into the fields of a description."""
    if isinstance(dtypes, str) or isinstance(names, str):
        raise InvalidArgument("dtypes and names are lists, with an entry for each field")
    blanks = [None] * len(dtypes)
    names, shapes = blanks if names is None else names, blanks if shapes is None else shapes
    if not len(dtypes) == len(names) == len(shapes):
        raise InvalidArgument(
            f"there are {len(dtypes)} dtypes, {len(names)} names and {len(shapes)} shapes"
        )
    return tuple(
        (
            name,
            _dtypes.parse(dtype).code,
            None if shape is None else tuple(_core.ANY_DIM if n is None else n for n in shape),
        )
        for dtype, name, shape in zip(dtypes, names, shapes, strict=True)
    )


class Schema:
    def __init__(self, map_name: str, description: "Description") -> None:
        fields = description[0]
        self._map = f'map "{map_name}"'
        self.names = tuple(name or None for name, _, _ in fields)
        self.dtypes = tuple(_dtypes.BY_CODE[code] for _, code, _ in fields)
        self.shapes = tuple(
            None if shape is None else tuple(None if n == _core.ANY_DIM else n for n in shape)
            for _, _, shape in fields
        )
        self._labels = tuple(
            f'field "{name}" of {self._map}' if name else f"field {index} of {self._map}"
            for index, name in enumerate(self.names)
        )

    def choose(self, indices: Indices) -> tuple[int, Sequence[int] | None]:
        """Give the mask of some fields, and their indices in the caller's order."""
        if indices is None:
            return 0, None
        if isinstance(indices, str):
            raise InvalidArgument(f"indices is a list, such as [{indices!r}]")
        order = [self._index(field) for field in indices]
        if not order or len(set(order)) != len(order):
            raise InvalidArgument(f"{self._map}: choose at least one field, and each only once")
        return sum(1 << index for index in order), order

    def _index(self, field: int | str) -> int:
        if isinstance(field, str):
            if field in self.names:
                return self.names.index(field)
        elif 0 <= operator.index(field) < len(self.names):
            return operator.index(field)
        raise InvalidArgument(f"{self._map} has no field {field!r}")

    def pack(self, values: Any, indices: Indices) -> tuple[int, list["Value"]]:
        """Give the mask and the tensors of a put."""
        if not isinstance(values, list | tuple):
            if isinstance(values, Mapping):
                if indices is not None:
                    raise InvalidArgument("a dictionary names its fields, so it takes no indices")
                indices, values = list(values), list(values.values())
            else:
                values = [values]
        mask, order = self.choose(indices)
        wanted = len(order or self.dtypes)
        if len(values) != wanted:
            raise InvalidArgument(f"{self._map}: {len(values)} values came for {wanted} fields")
        if order is None:
            return 0, list(map(to_value, values, self.dtypes, self._labels))
        given = dict(zip(order, values, strict=True))
        return mask, [to_value(given[i], self.dtypes[i], self._labels[i]) for i in sorted(order)]

    def unpack(self, result: "Result", order: Sequence[int] | None = None) -> Tuple:
        """Give a read's tensors their Python form."""
        values = {
            field: from_memory(self.dtypes[field], shape, memory, gpu, shared)
            for field, shape, memory, gpu, shared in result[3]
        }
        made = Tuple(values.values() if order is None else [values[i] for i in order])
        made.indices = tuple(values if order is None else order)
        made._names = self.names
        return made
