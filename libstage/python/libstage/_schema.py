"""A map's fields: choosing them, and converting their values."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np

from . import _core, _dtypes
from ._args import Description, Field, ReadParams, new_tuple
from ._connection import deadline_after, unsigned
from ._convert import from_memory, to_value
from ._core import Result
from ._dtypes import DType
from ._errors import InvalidArgument
from ._options import encode_options
from ._ragged import Ragged
from ._results import Tuple, tuple_type

Indices: TypeAlias = Iterable[int | str] | None
Shapes: TypeAlias = Sequence[Sequence[int | None] | None] | None
Groups: TypeAlias = Mapping[str, Indices] | None

# enum stage_key_state
_KEY_STATES = dict(
    enumerate(["incomplete", "copying", "ready", "leased", "delayed", "dead", "taken"], 1)
)

_MOST_CHOICES = 256  # that a schema remembers
_PLAIN_READ = ReadParams(), None


class ReadOptions(TypedDict, total=False):
    """The keywords that every read takes."""

    timeout: float | None
    to_host: bool
    max_bytes: int


def describe(
    dtypes: Sequence[Any] | None,
    names: Sequence[str | None] | None = None,
    shapes: Shapes = None,
    device: Any = None,
    groups: Groups = None,
    **options: Any,
) -> Description | None:
    """Turn the arguments of `Session.map` into a description, or into None if they only find."""
    numbers = encode_options({"writers": 1, **options})
    if dtypes is not None:
        fields = _describe_fields(dtypes, names, shapes)
        plain = Description(fields, numbers, None if device is None else str(device))
        return plain._replace(groups=_describe_groups(groups, plain)) if groups else plain
    if names or shapes or groups or device is not None or numbers != encode_options({"writers": 1}):
        raise InvalidArgument("a map's description needs its dtypes")
    return None


def from_old_pickle(
    fields: Any, flags: int, capacity: int, memory_limit: int, writers: int, device: str
) -> Description:
    """Give the description of a `Map` that 0.1.0 has pickled."""
    bounds = {"capacity": capacity, "memory_limit": memory_limit, "writers": writers}
    options = encode_options({"ordered": flags & 1, **bounds})
    return Description(tuple(map(Field._make, fields)), options, device)


def _describe_fields(
    dtypes: Sequence[Any], names: Sequence[str | None] | None, shapes: Shapes
) -> tuple[Field, ...]:
    if isinstance(dtypes, str) or isinstance(names, str):
        raise InvalidArgument("dtypes and names are lists, with an entry for each field")
    blanks = [None] * len(dtypes)
    names, shapes = blanks if names is None else names, blanks if shapes is None else shapes
    if not len(dtypes) == len(names) == len(shapes):
        raise InvalidArgument(
            f"there are {len(dtypes)} dtypes, {len(names)} names and {len(shapes)} shapes"
        )
    return tuple(
        Field(
            name,
            _dtypes.parse(dtype).code,
            None if shape is None else tuple(_core.ANY_DIM if n is None else n for n in shape),
        )
        for dtype, name, shape in zip(dtypes, names, shapes, strict=True)
    )


def _describe_groups(groups: Groups, plain: Description) -> tuple[tuple[str, int], ...]:
    if not isinstance(groups, Mapping) or not all(isinstance(name, str) for name in groups):
        raise InvalidArgument("groups is a dictionary from each name to a list of fields, or None")
    schema, described = Schema(None, plain), []
    for name, fields in groups.items():
        if isinstance(fields, str | int):
            raise InvalidArgument(f'group "{name}" needs a list of fields, such as [{fields!r}]')
        try:
            described.append((name, schema.choose(fields)[0]))
        except InvalidArgument as error:
            raise InvalidArgument(f'group "{name}": {error}') from None
    return tuple(described)


@functools.lru_cache(1024)
def _layout(
    names: tuple[str | None, ...], mask: int, order: Sequence[int] | None
) -> tuple[type[Tuple], Callable[[Any], Any] | None]:
    """Give the class of a read's values, and what puts them in order if they do not come so."""
    came = tuple(index for index in range(len(names)) if mask >> index & 1)
    indices = tuple(order or came)
    kind = tuple_type(indices, tuple(names[index] for index in indices))
    return kind, None if indices == came else operator.itemgetter(*map(came.index, indices))


class Schema:
    def __init__(self, map_name: str | None, description: Description) -> None:
        fields = description.fields
        self._map = "the map" if map_name is None else f'map "{map_name}"'
        self.names = tuple(sys.intern(field.name) if field.name else None for field in fields)
        self.dtypes = tuple(_dtypes.BY_CODE[field.dtype] for field in fields)
        self.shapes = tuple(
            None if shape is None else tuple(None if n == _core.ANY_DIM else n for n in shape)
            for _, _, shape in fields
        )
        self._groups = tuple(name for name, _ in description.groups)
        self._choices: dict[tuple[int | str, ...], tuple[int, tuple[int, ...]]] = {}
        self._labels = tuple(
            f'field "{name}" of {self._map}' if name else f"field {index} of {self._map}"
            for index, name in enumerate(self.names)
        )

    def teach(self, handle: _core.Handle, mask: int) -> None:
        """Let the extension make a handle's usual calls, whose reads give these fields or all."""
        kind = _layout(self.names, mask or -1, None)[0]
        plain = all(self.dtypes[index].numpy is not None for index in kind.indices)
        handle.learn(self.names, kind if plain else None, sum(1 << index for index in kind.indices))

    def choose(self, indices: Indices) -> tuple[int, Sequence[int] | None]:
        """Give the mask of some fields, and their indices in the caller's order."""
        if indices is None:
            return 0, None
        if isinstance(indices, str):
            raise InvalidArgument(f"indices is a list, such as [{indices!r}]")
        given = tuple(indices)
        try:
            return self._choices[given]
        except (KeyError, TypeError):
            order = tuple(map(self._index, given))
        if not order or len(set(order)) != len(order):
            raise InvalidArgument(f"{self._map}: choose at least one field, and each only once")
        choice = sum(1 << index for index in order), order
        if len(self._choices) < _MOST_CHOICES and {*map(type, given)} <= {int, str}:
            self._choices[given] = choice
        return choice

    def params(
        self,
        indices: Indices,
        timeout: float | None = None,
        to_host: bool = False,
        max_bytes: int = 0,
    ) -> tuple[ReadParams, Sequence[int] | None]:
        """Give what a read asks of the server, and the caller's order of the fields."""
        if indices is None and timeout is None and not (to_host or max_bytes):
            return _PLAIN_READ
        mask, order = (0, None) if indices is None else self.choose(indices)
        flags = _core.TO_HOST if to_host else 0
        max_bytes = max_bytes and unsigned("max_bytes", max_bytes, 64)
        return new_tuple(ReadParams, (mask, deadline_after(timeout), flags, max_bytes)), order

    def fields_in(self, mask: int) -> tuple[int | str, ...]:
        """Give the fields of a mask by name, or by position those that have none."""
        return tuple(name or i for i, name in enumerate(self.names) if mask >> i & 1)

    def entry(self, record: dict[str, Any]) -> dict[str, Any]:
        """Put names in the place of the numbers of a `struct stage_key_info`."""
        waiting = record["groups"]
        record["state"] = _KEY_STATES.get(record["state"], "unknown")
        record["fields"] = self.fields_in(record["fields"])
        record["groups"] = tuple(name for i, name in enumerate(self._groups) if waiting >> i & 1)
        return record

    def _index(self, field: int | str) -> int:
        if isinstance(field, str):
            if field in self.names:
                return self.names.index(field)
        elif 0 <= operator.index(field) < len(self.names):
            return operator.index(field)
        raise InvalidArgument(f"{self._map} has no field {field!r}")

    def pack(
        self, values: Any, indices: Indices, convert: Callable[[Any, DType, str], Any] = to_value
    ) -> tuple[int, list[Any]]:
        """Give the mask of a put, and what `convert` makes of each of its values."""
        if type(values) is np.ndarray:  # the common case, which need not ask Mapping
            values = [values]
        elif not isinstance(values, (list, tuple)):
            if isinstance(values, Mapping):
                if indices is not None:
                    raise InvalidArgument("a dictionary names its fields, so it takes no indices")
                indices, values = list(values), list(values.values())
            else:
                values = [values]
        mask, order = (0, None) if indices is None else self.choose(indices)
        wanted = len(order or self.dtypes)
        if len(values) != wanted:
            raise InvalidArgument(f"{self._map}: {len(values)} values came for {wanted} fields")
        if order is None:
            return 0, list(map(convert, values, self.dtypes, self._labels))
        dtypes, labels = self.dtypes, self._labels
        return mask, [convert(values[order.index(i)], dtypes[i], labels[i]) for i in sorted(order)]

    def unpack(self, result: Result, order: Sequence[int] | None = None) -> Tuple:
        """Give a read's tensors their Python form."""
        if order is None and result.named:
            return result.tensors
        kind, reorder = _layout(self.names, result.mask, order)
        values: Iterable[Any] = reorder(result.tensors) if reorder else result.tensors
        if result.any_raw:
            values = map(self._finish, kind.indices, values)
        return kind(values)

    def unpack_rows(self, batch: Result, order: Sequence[int] | None) -> Iterable[Tuple]:
        """As `unpack` for each key of a batch. Rows of plain arrays run no Python code."""
        if batch.any_raw or not batch.mask:
            return [self.unpack(row, order) for row in batch.rows]
        rows: Iterable[Any] = map(operator.attrgetter("tensors"), batch.rows)
        if order is None and batch.named:
            return rows
        kind, reorder = _layout(self.names, batch.mask, order)
        return map(kind, map(reorder, rows) if reorder else rows)

    def _finish(self, index: int, tensor: Any) -> Any:
        if type(tensor) is Ragged:
            return Ragged._of(self._finish(index, tensor.values), tensor.offsets)
        return from_memory(self.dtypes[index], *tensor) if type(tensor) is tuple else tensor
