"""The library's dtypes, as NumPy and DLPack know them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _core
from ._errors import DTypeError

_DLPACK_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_DLPACK_FLOAT8 = {
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    name: str
    code: int
    size: int
    numpy: np.dtype[Any] | None
    dlpack: int | None

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy dtype that holds the same bits."""
        return np.dtype(f"u{self.size}") if self.numpy is None else self.numpy


def _describe(name: str, code: int, size: int) -> DType:
    foreign = name in ("bfloat16", "complex32", "string") or name in _DLPACK_FLOAT8
    dlpack = _DLPACK_FLOAT8.get(name, _DLPACK_KINDS.get(name.rstrip("0123456789")))
    return DType(name, code, size, None if foreign else np.dtype(name), dlpack)


BY_NAME = {entry[0]: _describe(*entry) for entry in _core.dtypes()}
BY_CODE = {dtype.code: dtype for dtype in BY_NAME.values()}
BY_DLPACK = {(dtype.dlpack, dtype.size * 8, 1): dtype for dtype in BY_NAME.values()}
STRING = BY_NAME["string"]
_BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values() if dtype.numpy is not None}
_BY_SPEC: dict[Any, DType] = {**BY_NAME, **{key.type: dtype for key, dtype in _BY_NUMPY.items()}}


def _tell_the_extension() -> None:
    # np.empty is one of the functions of the module that has NumPy's C API.
    _core.use_numpy(np.empty.__self__._ARRAY_API)  # type: ignore[attr-defined]
    for dtype in BY_NAME.values():
        if dtype.dlpack is not None:
            scalar = None if dtype.numpy is None else dtype.numpy.type
            _core.use_dtype(dtype.code, dtype.storage, scalar, dtype.dlpack)


_tell_the_extension()


def parse(spec: Any) -> DType:
    """Find a dtype from its name, or from NumPy's, PyTorch's or TensorFlow's object for it."""
    if type(spec) in (str, type) and spec in _BY_SPEC:
        return _BY_SPEC[spec]
    if isinstance(spec, np.dtype) and spec in _BY_NUMPY:
        return _BY_NUMPY[spec]
    name = str(getattr(spec, "name", spec)).removeprefix("torch.")
    if name not in BY_NAME and spec is not None:
        try:
            native = np.dtype(spec)
            name = "string" if native.kind in "SUT" else native.name
        except (TypeError, ValueError):
            pass
    if name not in BY_NAME:
        raise DTypeError(f"{spec!r} is not one of the dtypes: {', '.join(BY_NAME)}")
    return BY_NAME[name]
