"""Putting columns, each of which is one field of a batch with a row for each key."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._args import Value, new_tuple
from ._call import PUT_BATCH, Call
from ._convert import to_value
from ._dtypes import STRING, DType
from ._errors import Error, InvalidArgument
from ._ragged import Ragged
from ._refusals import refuse_missing
from ._schema import Indices, Schema


class Column(NamedTuple):
    """A `struct stage_column`. The extension reads its members by position."""

    nr_rows: int
    values: Value | None
    offsets: bytes | None
    rows: list[Any] | None
    """Arrays, or `Value`s."""


def _to_column(given: Any, dtype: DType, label: str) -> Column:
    if isinstance(given, Ragged) and dtype is not STRING:
        offsets = np.asarray(given.offsets, np.int64)
        return Column(len(given), to_value(given.values, dtype, label), offsets.tobytes(), None)
    if isinstance(given, (list, tuple)):
        numbers = _core.as_array(given, dtype.code)
        if numbers is None:
            return _of_rows(given, dtype, label)
        given = numbers
    if dtype is STRING and (isinstance(given, Ragged) or np.ndim(given)):
        return _of_rows(list(given), dtype, label)
    values = to_value(given, dtype, label)
    if not values.shape:
        raise InvalidArgument(f"{label}: a column has a row for each key, and this is a scalar")
    return Column(values.shape[0], values, None, None)


def _of_rows(given: Sequence[Any], dtype: DType, label: str) -> Column:
    # The bits of a dtype that NumPy lacks need a Value to say what they are.
    rows: list[Any] | None = None if dtype.numpy is None else _core.as_arrays(given, dtype.code)
    if rows is None:
        rows = [to_value(row, dtype, label) for row in given]
    return new_tuple(Column, (len(rows), None, None, rows))


def _to_keys(keys: Iterable[int]) -> NDArray[np.int64]:
    refuse_missing(keys)
    given = np.asarray(keys if hasattr(keys, "__array__") else list(keys))
    fits = given.dtype.kind == "i" or not given.size
    if given.ndim != 1 or not (fits or (given.dtype.kind == "u" and given.max() < 2**63)):
        raise InvalidArgument("the keys are a list of integers that fit in 64 bits with a sign")
    return given.astype(np.int64)


async def put_columns(
    call: Call,
    schema: Schema,
    keys: Iterable[int] | None,
    given: Any,
    indices: Indices,
    poster: _core.Handle | None = None,
) -> NDArray[np.int64] | Any:
    """Put a batch, or post it through `poster`, and give its keys. Errors say what was done."""
    call.patience = call.driver.moment
    try:
        mask, columns = schema.pack(given, indices, _to_column)
        numbers = None if keys is None else _to_keys(keys)
        count = columns[0].nr_rows if numbers is None else len(numbers)
        for column in columns:
            if column.nr_rows != count:
                rows = ", ".join(str(column.nr_rows) for column in columns)
                raise InvalidArgument(f"{count} keys came with columns of {rows} rows")
        if count and poster and poster.post_batch(numbers, count, mask, columns, call.deadline):
            return numbers
        if count:
            args = call.handle, numbers, count, mask, call.deadline, columns, call.driver.put_flags
            call.renew()
            await call.run([(0, PUT_BATCH, (*args, [None]))])
        if numbers is None:
            numbers = call.outcomes[0] if count else np.empty(0, np.int64)
        return numbers
    except BaseException as error:
        # A close or an interrupt can come just after the last row has been stored.
        stored = count if call.outcomes else getattr(call.errors.get(0), "stored", 0)
        vars(error)["stored"] = stored
        if isinstance(error, Error):
            call.raise_if_unanswered(error)
        raise
