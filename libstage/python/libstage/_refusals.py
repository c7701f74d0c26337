"""Refuses the values of other libraries whose own conversion to an array would change them."""

import contextlib
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import DTypeError, InvalidArgument

_NUMERIC_NAME = re.compile(r"(u?int|b?float|complex)[0-9]+")


def _has_missing(value: Any) -> bool:
    if "numpy.ma" in sys.modules and np.ma.is_masked(value):
        return True
    if hasattr(type(value), "null_count"):
        # Arrow and Polars. A table's count is a table, and its columns are checked instead.
        count = value.null_count() if callable(value.null_count) else value.null_count
        return isinstance(count, int) and count > 0
    # pandas. In a column with a dtype of NumPy's, a NaN is a number like any other.
    if hasattr(type(value), "isna") and hasattr(type(value), "dtype"):
        return not isinstance(value.dtype, np.dtype) and bool(value.isna().any())
    return False


def refuse_missing(value: Any) -> None:
    """Refuse masked and null elements, which would arrive as NaN or as what lies under them."""
    if _has_missing(value):
        raise InvalidArgument("the value has masked or missing elements")


def refuse_cast(value: Any, converted: str) -> None:
    """Refuse a value that says it has one numeric dtype, and converted itself to another."""
    dtype = getattr(value, "dtype", None)
    name = str(getattr(dtype, "name", dtype)).lower().rpartition(".")[2]
    if name != converted and _NUMERIC_NAME.fullmatch(name):
        raise DTypeError(f"the value is {name}, and converts itself to {converted}")


def columns_of(value: Any) -> Iterable[Any]:
    """Give the columns of a table of Arrow's, Polars' or pandas', and nothing for other values."""
    for name in ("itercolumns", "iter_columns"):
        if hasattr(type(value), name):
            return list(getattr(value, name)())
    if hasattr(type(value), "itertuples"):
        return [column for _, column in value.items()]
    return ()


def refuse_inexact(column: NDArray[Any], common: np.dtype[Any]) -> None:
    """Refuse a column of integers that the dtype of its whole table rounds."""
    if column.dtype.kind in "iu" and common.kind in "fc":
        exact = column.astype(common).real.astype(object) == column.astype(object)
        if not exact.all():
            raise DTypeError(f"{column[~exact][0]} would be rounded in a table of {common.name}")


def _storage_holds(tensor: Any) -> bool:
    try:
        storage = tensor.untyped_storage()
        size = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        # The wrappers of torch.func have none to ask for.
        return False
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not tensor.numel() or (tensor.storage_offset() + last + 1) * tensor.itemsize <= size


def _dispatches(torch: Any, tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def plain_tensor(torch: Any, tensor: Any) -> Any:
    """Have a subclass with __torch_dispatch__ give its elements, which may not be its storage's.

    One that has no storage and does not detach to a plain tensor comes back as it is.
    """
    if _dispatches(torch, tensor):
        with contextlib.suppress(Exception):  # whatever the subclass raises for what it lacks
            detached = tensor.detach()
            if not _dispatches(torch, detached):
                return detached
            if _storage_holds(detached):
                plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                plain.copy_(detached)
                return plain
    return tensor


def refuse_storageless(torch: Any, tensor: Any) -> None:
    """Refuse a tensor of PyTorch's unless its storage holds its elements as they are."""
    if _dispatches(torch, tensor):
        kind = f"a {type(tensor).__name__}, whose elements are not in a storage of its own"
    elif tensor.is_nested:
        kind = "a nested tensor"
    elif tensor.layout != torch.strided:
        kind = f"of the layout {tensor.layout}"
    elif tensor.is_quantized:
        kind = "quantized"
    elif tensor.is_meta or not _storage_holds(tensor):
        kind = "a tensor with no storage for its elements"
    else:
        return
    raise InvalidArgument(f"the value is {kind}: put a plain, dense tensor")
