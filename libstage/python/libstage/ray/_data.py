"""Writing a dataset of Ray Data into a map."""

# mypy: allow-subclassing-any

from collections.abc import Iterable
from typing import Any, TypeAlias

import libstage

Target: TypeAlias = "libstage.Map | libstage.Sharded"

# What one put carries. While it waits for room in the map, it holds that much of the pool.
_PUT_BYTES = 1 << 20
_PUT_ROWS = 1024


def _put_block(block: Any, target: Target, key: str | None) -> None:
    """Put the rows of a `BlockAccessor`."""
    rows = int(block.num_rows())
    if not rows:
        return
    columns = dict(block.to_batch_format("numpy"))
    if key is not None and key not in columns:
        raise libstage.InvalidArgument(f"the dataset has no column {key!r}, only {list(columns)}")
    keys = None if key is None else columns[key] if key in target.names else columns.pop(key)
    step = min(max(_PUT_BYTES * rows // max(block.size_bytes(), 1), 1), _PUT_ROWS)
    for first in range(0, rows, step):
        some = slice(first, first + step)
        # Strings, and rows that differ in shape, come as arrays of objects.
        part = {n: list(c[some]) if c.dtype == object else c[some] for n, c in columns.items()}
        target.put_batch(None if keys is None else keys[some], part)


def write(dataset: Any, target: Target, *, key: str | None = None, **options: Any) -> int:
    """Put each row of a `ray.data.Dataset` into a map, and return how many there were.

    Each column goes to the field of its name. `key` names the column that has the keys, and without
    it the map picks them. A full map holds the dataset back. `options` are those of
    `Dataset.write_datasink`. A task that dies is not retried, since it would put rows twice.
    """
    from ray.data import Dataset, Datasink  # It is slow to import, and needs more than Ray does.
    from ray.data.block import BlockAccessor

    if not isinstance(dataset, Dataset) or not isinstance(target, libstage.Map | libstage.Sharded):
        given = f"{type(dataset).__name__} and {type(target).__name__}"
        raise TypeError(f"write takes a ray.data.Dataset and a Map or a Sharded, not {given}")

    class MapSink(Datasink):
        def write(self, blocks: Iterable[Any], ctx: Any) -> None:
            for block in blocks:
                _put_block(BlockAccessor.for_block(block), target, key)

        def on_write_complete(self, result: Any) -> None:
            counted.append(result.num_rows)

    counted: list[int] = []
    remote = {**(options.pop("ray_remote_args", None) or {}), "max_retries": 0}
    dataset.write_datasink(MapSink(), ray_remote_args=remote, **options)
    return int(sum(counted))
