"""Rows that differ in their first dimension."""

import importlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core, _dtypes
from ._convert import to_value
from ._errors import DTypeError, InvalidArgument
from ._tensor import Tensor


class Ragged:
    """Rows that lie end to end in one array: row `i` is `values[offsets[i] : offsets[i + 1]]`.

    `values` is an array or a tensor. `offsets` has one more integer than there are rows.
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Any) -> None:
        if not len(getattr(values, "shape", ())):
            raise InvalidArgument("a Ragged's values are an array of at least one dimension")
        given = np.asarray(offsets)
        if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
            raise InvalidArgument("a Ragged's offsets are integers, one more than it has rows")
        if given[0] < 0 or given[-1] > values.shape[0] or (given[1:] < given[:-1]).any():
            raise InvalidArgument(
                f"a Ragged's offsets lie between 0 and {values.shape[0]}, and never decrease"
            )
        self.values = values
        self.offsets: NDArray[np.int64] = given.astype(np.int64, copy=False)

    @classmethod
    def _of(cls, values: Any, offsets: NDArray[np.int64]) -> "Ragged":
        """Make one of parts that are known to fit."""
        made = object.__new__(cls)
        made.values, made.offsets = values, offsets
        return made

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The first dimension of each row."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        """View a row, or for a slice give a `Ragged` of those rows."""
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows.step != 1:
                raise InvalidArgument("a slice of a Ragged has no step")
            return self._of(self.values, self.offsets[rows.start : rows.start + len(rows) + 1])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index} among {len(self)}")
        row = operator.index(index) % len(self)
        return self._slicer()(slice(*self.offsets[row : row + 2].tolist()))

    def __iter__(self) -> Iterator[Any]:
        rows = _core.ragged_rows(self.values, self.offsets)
        if rows is not None:
            return rows
        offsets = self.offsets.tolist()
        return map(self._slicer(), map(slice, offsets, offsets[1:]))

    def _slicer(self) -> Any:
        return self.values._rows if type(self.values) is Tensor else self.values.__getitem__

    def padded(self, fill: Any = 0) -> Any:
        """Copy the rows into one array, each followed by `fill` up to the length of the longest.

        That is a NumPy array if `values` is one, and otherwise a tensor of PyTorch's.
        """
        lengths, values = self.lengths, self.values
        used = np.arange(lengths.max(initial=0)) < lengths[:, None]
        shape = (*used.shape, *values.shape[1:])
        if isinstance(values, np.ndarray):
            out = np.full(shape, _exactly(fill, values.dtype), values.dtype)
        else:
            torch = importlib.import_module("torch")
            values = values if isinstance(values, torch.Tensor) else torch.from_dlpack(values)
            out, used = values.new_full(shape, fill), torch.from_numpy(used).to(values.device)
        out[used] = values[int(self.offsets[0]) : int(self.offsets[-1])]
        return out

    def __repr__(self) -> str:
        return f"<libstage.Ragged of {len(self)} rows of {self.values.dtype}>"


_core.use_ragged(Ragged)


def _exactly(fill: Any, dtype: np.dtype[Any]) -> Any:
    """Refuse a number that the dtype would change, as a put does."""
    if dtype.kind not in "biufc":
        return fill
    number = fill.item() if isinstance(fill, np.generic) else fill
    if not isinstance(number, int | float | complex):
        raise DTypeError(f"rows of {dtype.name} are padded with a number, not {fill!r}")
    return to_value(number, _dtypes.parse(dtype), "the padding").memory
