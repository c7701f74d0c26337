"""Makes one call's values of what several shards gave."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._batch_reads import columns_of, items_of, leases_of
from .._errors import InvalidArgument
from .._map import Item, KeyArray
from .._ragged import Ragged
from .._results import Tuple
from .._session import Session
from .._tensor import Tensor
from .reads import Part, Read


def item(read: Read) -> Item:
    result = read.parts[0].result
    return result.key, read.shards.schema.unpack(result, read.order)


def items(read: Read) -> list[Item]:
    schema = read.shards.schema
    return [each for part in read.parts for each in items_of(schema, part.result, read.order)]


def named_items(read: Read, keys: list[int]) -> list[Item]:
    found = {result.key: result for result in read.results().values()}
    return [(key, read.shards.schema.unpack(found[key], read.order)) for key in keys]


def leases(read: Read, many: Any, one: Any, origin: Callable[[Part], object]) -> Any:
    schema = read.shards.schema
    made = [leases_of(schema, part.result, list, one, origin(part)) for part in read.parts]
    return many(itertools.chain.from_iterable(made))


def columns(read: Read) -> tuple[KeyArray, Tuple]:
    """Join the parts of a `pop_batch`. One alone is not copied."""
    batches = [columns_of(read.shards.schema, part.result, read.order) for part in read.parts]
    keys, values = zip(*batches, strict=True)
    if len(batches) == 1:
        return keys[0], values[0]
    session, fields = read.shards.maps[read.parts[0].shard].session, zip(*values, strict=True)
    labels = (read.shards.schema._labels[index] for index in values[0].indices)
    joined = [_join(parts, label, session) for parts, label in zip(fields, labels, strict=True)]
    return np.concatenate(keys), type(values[0])(joined)


def _join(parts: Sequence[Any], label: str, session: Session) -> Any:
    if isinstance(parts[0], Ragged):
        offsets = np.cumsum(np.concatenate([[0], *(part.lengths for part in parts)]))
        return Ragged._of(_join([part.values for part in parts], label, session), offsets)
    shapes = {tuple(part.shape[1:]) for part in parts}
    if len(shapes) > 1:
        raise InvalidArgument(f"{label}: the rows of a batch differ in shape: {sorted(shapes)}")
    if not any(isinstance(part, Tensor) for part in parts):
        return np.concatenate(parts)
    if any(str(getattr(part, "device", "cpu")) != "cpu" for part in parts):
        raise InvalidArgument(f"{label}: columns of several GPUs are joined only with to_host=True")
    out = session.empty((sum(part.shape[0] for part in parts), *shapes.pop()), parts[0].dtype)
    np.concatenate([part.bits() for part in parts], out=out.bits())
    return out
