"""Reads of the next few keys in one request, for blocking calls and asyncio alike."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from . import _core
from ._args import ReadParams, new_tuple
from ._connection import nanoseconds
from ._errors import InvalidArgument, TooLarge
from ._schema import Schema


def with_terms(
    params: ReadParams, count: int, min_count: int, linger: float, ragged: int = 0
) -> ReadParams:
    """Add the members of a `struct stage_batch_terms` to the parameters of a read."""
    count, min_count = operator.index(count), operator.index(min_count)
    if count < 1:
        raise InvalidArgument(f"cannot take {count} keys")
    if not 1 <= min_count <= count:
        raise InvalidArgument(f"min_count is from 1 to the count, {count}, not {min_count}")
    if min_count > _core.MAX_BATCH:
        raise TooLarge(f"one read takes at most {_core.MAX_BATCH} keys, not {min_count}")
    wait = nanoseconds("linger", linger) if linger else 0
    return new_tuple(ReadParams, (*params, min(count, _core.MAX_BATCH), min_count, wait, ragged))


def is_one_request(
    handle: _core.Handle, keys: list[int] | int, min_count: int, linger: float
) -> bool:
    """Say whether a `pop_many` is one request, and otherwise it makes one for each key."""
    has_terms = min_count != 1 or bool(linger)
    if isinstance(keys, list):
        if has_terms:
            raise InvalidArgument("min_count and linger are for a count, not for a list of keys")
        return False
    return has_terms or (0 < keys <= _core.MAX_BATCH and handle.has_pipelines())


def ragged_mask(schema: Schema, ragged: Iterable[int | str]) -> int:
    """Give the mask of the fields whose rows may differ in their first dimension."""
    if type(ragged) not in (list, tuple):
        if isinstance(ragged, str) or not isinstance(ragged, Iterable):
            raise InvalidArgument(f"ragged is a list of fields, not {ragged!r}")
        ragged = list(ragged)
    return schema.choose(ragged)[0] if ragged else 0


def items_of(schema: Schema, result: _core.Result, order: Sequence[int] | None) -> Any:
    """Give the pairs of a `pop_many`."""
    return list(zip(result.keys.tolist(), schema.unpack_rows(result, order), strict=True))


def leases_of(schema: Schema, result: _core.Result, many: Any, one: Any, origin: object) -> Any:
    """Give the leases of a `lease_many`, which own their keys once `result` is kept."""
    return many(map(one, result.rows, schema.unpack_rows(result, None), itertools.repeat(origin)))


def columns_of(schema: Schema, result: _core.Result, order: Sequence[int] | None) -> Any:
    """Give the keys and the columns of a `pop_batch`."""
    return result.keys, schema.unpack(result, order)
