"""Puts of many keys, which go to all their shards at once."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import numpy as np

from .._batches import Items, put_all
from .._call import Call
from .._columns import _to_keys, put_columns
from .._connection import deadline_after
from .._errors import InvalidArgument, Unanswered
from .._map import checked_key
from .._ragged import Ragged
from .._schema import Indices
from .._tensor import Tensor
from .shards import Shards

# Smaller rows are gathered by NumPy. Larger ones go as views, which saves that copy.
_LARGE_ROW = 4096


class Put:
    """One call's puts. It knows what they have done, however the call ends."""

    def __init__(self, shards: Shards, indices: Indices, timeout: float | None) -> None:
        self._shards = shards
        self._indices = indices
        self._deadline = deadline_after(timeout)
        self.keys: list[int] = []
        self._stored: list[int] = []
        self._unanswered: list[int] = []

    def tell(self, error: BaseException) -> None:
        """Make the exception that ends the call say what was done."""
        stored = sorted(self._stored)
        vars(error).update(
            partial=[(at, self.keys[at]) for at in stored],
            unanswered=sorted(self._unanswered),
            stored=sum(at == rank for rank, at in enumerate(stored)),
        )

    async def _in_parts(
        self, keys: list[int], put: Callable[[int, Call, list[int]], Awaitable[object]]
    ) -> None:
        """Call `put` with each shard, a call on it, and the positions of its keys."""
        first = len(self.keys)
        self.keys += keys

        async def put_part(index: int, positions: list[int]) -> None:
            overall = [first + at for at in positions]
            _, call = await self._shards.begin(index, self._deadline)
            try:
                await put(index, call, positions)
            except BaseException as error:
                told = vars(error)
                self._stored += overall[: told.get("stored", 0)]
                self._stored += [overall[at] for at, _ in told.get("partial", ())]
                self._unanswered += [overall[at] for at in told.get("unanswered", ())]
                if "stored" in told and isinstance(error, Unanswered):
                    self._unanswered += overall[told["stored"] :]
                raise
            self._stored += overall

        parts = self._shards.split(keys).items()
        await self._shards.together({index: put_part(index, part) for index, part in parts})

    async def many(self, items: Items) -> None:
        shards, schema = self._shards, self._shards.schema
        order = schema.choose(self._indices)[1]
        pairs = [(shards.new_key() if key is None else key, values) for key, values in items]

        def put(index: int, call: Call, positions: list[int]) -> Awaitable[object]:
            bounded = shards.maps[index]._is_bounded()
            return put_all(call, schema, bounded, [pairs[at] for at in positions], order)

        await self._in_parts([checked_key(key) for key, _ in pairs], put)

    async def batch(self, keys: Iterable[int] | None, given: Any) -> None:
        schema = self._shards.schema
        mask, checked = schema.pack(
            given, self._indices, lambda c, _, label: (c, _count_rows(c, label))
        )
        columns, counts = zip(*checked, strict=True)
        fields = schema.fields_in(mask) or None
        if keys is None:
            keys = [self._shards.new_key() for _ in range(counts[0])]
        numbers = _to_keys(keys)
        if {*counts} != {len(numbers)}:
            rows = ", ".join(map(str, counts))
            raise InvalidArgument(f"{len(numbers)} keys came with columns of {rows} rows")

        def put(index: int, call: Call, positions: list[int]) -> Awaitable[object]:
            whole = len(positions) == len(numbers)
            part = [column if whole else _rows_of(column, positions) for column in columns]
            return put_columns(call, schema, numbers[positions], part, fields)

        await self._in_parts(numbers.tolist(), put)


def in_turns(items: Items) -> Iterable[Items]:
    """Give what may be in flight together. An iterator may reuse its arrays, so one item of it."""
    return [items] if isinstance(items, list | tuple) else ([item] for item in items)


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
