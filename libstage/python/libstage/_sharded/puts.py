"""Puts of many keys, which go to all their shards at once."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import numpy as np

from .._batches import Items, put_all
from .._columns import _to_keys, put_columns
from .._errors import InvalidArgument, Unanswered
from .._map import KeyArray, checked_key
from .._ragged import Ragged
from .._schema import Indices
from .._tensor import Tensor
from .shards import Shards

# Smaller rows are gathered by NumPy. Larger ones go as views, which saves that copy.
_LARGE_ROW = 4096


async def _put_parts(
    shards: Shards, keys: list[int], put: Callable[[int, list[int]], Awaitable[object]]
) -> None:
    """Call `put` with each shard and its keys' positions. Any exception says what was done."""
    stored: list[int] = []
    unanswered: list[int] = []

    async def put_part(index: int, positions: list[int]) -> None:
        try:
            await put(index, positions)
        except BaseException as error:
            told = vars(error)
            stored.extend(positions[: told.get("stored", 0)])
            stored.extend(positions[at] for at, _ in told.get("partial", ()))
            unanswered.extend(positions[at] for at in told.get("unanswered", ()))
            if "stored" in told and isinstance(error, Unanswered):
                unanswered.extend(positions[told["stored"] :])
            raise
        stored.extend(positions)

    try:
        await shards.together({i: put_part(i, part) for i, part in shards.split(keys).items()})
    except BaseException as error:
        stored.sort()
        vars(error).update(
            partial=[(at, keys[at]) for at in stored],
            unanswered=sorted(unanswered),
            stored=sum(at == rank for rank, at in enumerate(stored)),
        )
        raise


async def put_many(shards: Shards, items: Items, indices: Indices, deadline: int) -> list[int]:
    indices = shards.schema.choose(indices)[1]
    if not isinstance(items, list | tuple):
        return await _put_singly(shards, items, indices, deadline)
    pairs = [(shards.new_key() if key is None else key, values) for key, values in items]

    async def put(index: int, positions: list[int]) -> None:
        _, call = await shards.begin(index, deadline)
        bounded = shards.maps[index]._is_bounded()
        await put_all(call, shards.schema, bounded, [pairs[at] for at in positions], indices)

    keys = [checked_key(key) for key, _ in pairs]
    await _put_parts(shards, keys, put)
    return keys


async def _put_singly(shards: Shards, items: Items, indices: Indices, deadline: int) -> list[int]:
    """Store each item before asking for the next, since an iterator may reuse its arrays."""
    keys: list[int] = []
    try:
        for item in items:
            keys += await put_many(shards, [item], indices, deadline)
    except BaseException as error:
        told = vars(error)
        unanswered = [len(keys)] if told.get("unanswered") else []
        keys += [key for _, key in told.get("partial", ())]
        told.update(partial=list(enumerate(keys)), unanswered=unanswered, stored=len(keys))
        raise
    return keys


def _count_rows(column: Any, label: str) -> int:
    if isinstance(column, list | tuple | Ragged):
        return len(column)
    if not len(getattr(column, "shape", ())):
        raise InvalidArgument(f"{label}: a column is a list, a Ragged or an array of rows")
    return int(column.shape[0])


def _rows_of(column: Any, positions: list[int]) -> Any:
    if isinstance(column, np.ndarray) and column.nbytes < _LARGE_ROW * len(column):
        return column[positions]
    if not isinstance(column, Tensor):
        return [column[at] for at in positions]
    rows = [column._rows(slice(at, at + 1)) for at in positions]
    for row in rows:
        row.shape = row.shape[1:]
    return rows


async def put_batch(
    shards: Shards, keys: Iterable[int] | None, given: Any, indices: Indices, deadline: int
) -> KeyArray:
    schema = shards.schema
    mask, checked = schema.pack(given, indices, lambda c, _, label: (c, _count_rows(c, label)))
    columns, counts = zip(*checked, strict=True)
    fields = schema.fields_in(mask) or None
    numbers = _to_keys([shards.new_key() for _ in range(counts[0])] if keys is None else keys)
    if {*counts} != {len(numbers)}:
        rows = ", ".join(map(str, counts))
        raise InvalidArgument(f"{len(numbers)} keys came with columns of {rows} rows")

    async def put(index: int, positions: list[int]) -> None:
        _, call = await shards.begin(index, deadline)
        whole = len(positions) == len(numbers)
        part = [column if whole else _rows_of(column, positions) for column in columns]
        await put_columns(call, schema, numbers[positions], part, fields)

    await _put_parts(shards, numbers.tolist(), put)
    return numbers
