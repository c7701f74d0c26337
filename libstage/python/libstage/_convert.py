"""Converts users' values to dense tensors and back, refusing what would change a value."""

import contextlib
import functools
import itertools
import math
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._args import DeviceMemory, Value, new_tuple
from ._dtypes import BY_DLPACK, STRING, DType
from ._errors import DTypeError, InvalidArgument
from ._refusals import (
    columns_of,
    plain_tensor,
    refuse_cast,
    refuse_inexact,
    refuse_missing,
    refuse_storageless,
)
from ._tensor import DL_CPU, DL_CUDA, DL_CUDA_HOST, LEGACY_STREAM, NO_STREAM, Tensor

_NUMBERS = (bool, int, float, complex)
# What gives the number that a subclass holds, whatever methods it overrides.
_PLAIN: dict[type, Callable[[Any], Any]] = {
    int: int.__index__,
    float: float.__float__,
    complex: complex.__complex__,
}
_ARRAY_PROTOCOLS = ("__dlpack__", "__array__", "__array_interface__", "__array_struct__")


def to_value(value: Any, dtype: DType, label: str) -> Value:
    """Make `value` ready for a put in the field that messages call `label`."""
    array = _core.as_array(value, dtype.code)
    if array is not None:
        return new_tuple(Value, (dtype.code, array.shape, array))
    if value is None:
        raise DTypeError(
            f"{label} is {dtype.name}, but the value is None: leave a missing field out"
        )
    try:
        return _pack_strings(value) if dtype is STRING else _to_numbers(value, dtype)
    except InvalidArgument as error:
        raise type(error)(f"{label} is {dtype.name}, but {error}") from None


def from_memory(dtype: DType, shape: tuple[int, ...], memory: Any, gpu: int, shared: bool) -> Any:
    """Give a tensor of the library's its Python form."""
    if dtype.numpy is not None and gpu < 0:
        return np.ndarray(shape, dtype.numpy, memory)
    if dtype is STRING:
        return _unpack_strings(shape, memory)
    return Tensor(dtype, shape, memory, gpu, shared)


def _require(found: str, dtype: DType) -> None:
    if found != dtype.name:
        raise DTypeError(f"the value is {found}")


def _to_numbers(value: Any, dtype: DType) -> Value:
    if isinstance(value, Tensor):
        _require(value.dtype, dtype)
        return Value(dtype.code, value.shape, value._for_put())
    if isinstance(value, np.ndarray | np.generic):
        return _from_array(_as_array(value), dtype)
    if isinstance(value, _NUMBERS) or _is_sequence(value):
        return _from_array(_from_python(value, dtype), dtype)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(torch, value, dtype)
    if hasattr(value, "__tf_tensor__"):
        # Check the dtype first: TensorFlow aborts the process if asked to export strings.
        _require(value.dtype.name, dtype)
    if hasattr(value, "__dlpack__"):
        refuse_missing(value)
        try:
            # The producer makes the default stream wait for its own, and the put waits for that.
            on_gpu = value.__dlpack_device__()[0] == DL_CUDA
            capsule = _export(value, LEGACY_STREAM if on_gpu else None)
        except (BufferError, RuntimeError, TypeError):
            # Fall back on __array__ for what DLPack cannot express.
            if not hasattr(value, "__array__"):
                raise
        else:
            converted = _from_capsule(capsule, dtype, LEGACY_STREAM)
            refuse_cast(value, dtype.name)
            return converted
    return _from_array(_as_array(memoryview(value) if isinstance(value, bytes) else value), dtype)


def _is_sequence(value: Any) -> bool:
    """Say whether NumPy would convert the value item by item, casting the items to one dtype."""
    if isinstance(value, list | tuple | range):
        return True
    if isinstance(value, str | Mapping) or any(hasattr(value, name) for name in _ARRAY_PROTOCOLS):
        return False
    with contextlib.suppress(TypeError):
        memoryview(value)
        return False
    with contextlib.suppress(TypeError):
        return len(value) >= 0 and hasattr(value, "__getitem__")
    return False


def _as_array(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    refuse_missing(value)
    # The subclass is kept until it has been checked, since __array__ may give a masked array.
    array = np.asanyarray(value)
    refuse_missing(array)
    refuse_cast(value, array.dtype.name)
    for column in columns_of(value):
        refuse_inexact(_as_array(column), array.dtype)
    return np.asarray(array)


def _from_array(array: NDArray[Any], dtype: DType) -> Value:
    _require(array.dtype.name, dtype)
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return Value(dtype.code, array.shape, array.view(dtype.storage))


def _plain_numbers(value: Any, dtype: DType) -> Any:
    """Give nested lists of Python's own number types, so that no object converts itself."""
    if type(value) in _NUMBERS:
        return value
    if _is_sequence(value):
        return [item if type(item) in _NUMBERS else _plain_numbers(item, dtype) for item in value]
    if not isinstance(value, np.generic):
        for base, plain in _PLAIN.items():
            if isinstance(value, base):
                return plain(value)
    memory = _to_numbers(value, dtype).memory
    if isinstance(memory, DeviceMemory):
        raise InvalidArgument("the value is a list with a GPU's tensor in it")
    return memory.tolist() if memory.size else memory


def _is_rounding(old: Any, new: Any) -> bool:
    if not (isinstance(old, float | complex) and isinstance(new, float | complex)):
        return False
    parts = (old.real, new.real), (old.imag, new.imag)
    return all(math.isfinite(before) == math.isfinite(after) for before, after in parts)


def _from_python(value: Any, dtype: DType) -> NDArray[Any]:
    """Convert Python numbers to the field's dtype. Floats may be rounded; all else is exact."""
    if dtype.numpy is None:
        raise DTypeError("the value is made of Python numbers")
    value = _plain_numbers(value, dtype)
    try:
        given = np.array(value, dtype=object)
        with np.errstate(all="ignore"):
            array = given.astype(dtype.numpy)
    except (OverflowError, TypeError, ValueError) as error:
        raise DTypeError(f"the value cannot be: {error}") from None
    for old, new in zip(given.ravel().tolist(), array.ravel().tolist(), strict=True):
        if old != new and not _is_rounding(old, new):
            raise DTypeError(f"{old!r} would become {new!r}")
    return array


@functools.cache
def _tell_the_extension(torch: Any) -> None:
    """From now on the extension takes PyTorch's usual tensors, if this release has the C API."""
    plain = torch.Tensor
    methods = plain.is_neg, plain.is_conj, plain.storage_offset, plain.untyped_storage
    exchange = getattr(plain, "__dlpack_c_exchange_api__", None)
    _core.use_torch(exchange, plain, torch.nn.Parameter, *methods, torch.UntypedStorage.nbytes)


def _from_torch(torch: Any, value: Any, dtype: DType) -> Value:
    _tell_the_extension(torch)
    value = plain_tensor(torch, value)
    refuse_storageless(torch, value)
    _require(str(value.dtype).removeprefix("torch."), dtype)
    # DLPack has no place for a gradient, or for a conjugation or negation that is pending.
    value = value.detach().resolve_conj().resolve_neg().contiguous()
    # A subclass or a mode may have answered those calls with another kind of tensor.
    refuse_storageless(torch, value)
    # Not __dlpack_device__(), which asks CUDA whether memory is pinned: a forked child cannot.
    if not value.is_cuda:
        return _from_capsule(_export(value, None), dtype, NO_STREAM)
    # PyTorch exports only from the current device. The put waits for its current stream alone.
    with torch.cuda.device(value.device):
        stream = torch.cuda.current_stream().cuda_stream
        return _from_capsule(_export(value, NO_STREAM), dtype, stream)


def _export(value: Any, stream: int | None) -> Any:
    arguments = {} if stream is None else {"stream": stream}
    try:
        return value.__dlpack__(max_version=(1, 1), **arguments)
    except TypeError:
        return value.__dlpack__(**arguments)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def _from_capsule(capsule: object, dtype: DType, stream: int) -> Value:
    address, (kind, ordinal), element, shape, strides = _core.dlpack_inspect(capsule)
    _require(BY_DLPACK[element].name if element in BY_DLPACK else f"DLPack's {element}", dtype)
    nbytes = math.prod(shape) * dtype.size
    if not nbytes:
        return Value(dtype.code, shape, np.empty(shape, dtype.storage))
    if not address:
        raise InvalidArgument("the value has no storage")
    if kind == DL_CUDA:
        if strides and not _is_dense(shape, strides):
            raise InvalidArgument("the value is on a GPU and is not contiguous")
        memory = DeviceMemory(address, nbytes, ordinal, stream, owner=capsule)
        return Value(dtype.code, shape, memory)
    if kind not in (DL_CPU, DL_CUDA_HOST):
        raise InvalidArgument(f"the value is on DLPack's device type {kind}, not the CPU or CUDA")
    array = _core.dlpack_view(capsule, dtype.code)
    if array is None:
        raise InvalidArgument(f"the value has no storage at its address, {address:#x}")
    return Value(dtype.code, shape, np.asarray(array, order="C"))


def _encode(value: Any) -> Any:
    """Give bytes, or nested lists of them. NumPy's own strings would drop their trailing NULs."""
    if isinstance(value, str):
        return str.encode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(memoryview(value))
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if not hasattr(value, "__array__"):
        raise DTypeError(f"the value holds {type(value).__name__}")
    array = _as_array(value)
    if array.dtype.kind not in "OSUT":
        raise DTypeError(f"the value is {array.dtype.name}")
    return _encode(array.tolist()) if array.size else array.astype(object)


def _pack_strings(value: Any) -> Value:
    """Pack strings in the layout of STAGE_STRING in <stage/uapi.h>."""
    encoded = _encode(value)
    if type(encoded) is bytes:
        return Value(STRING.code, (), struct.pack("QQ", 0, len(encoded)) + encoded)
    array = np.array(encoded, dtype=object)
    strings = array.ravel().tolist()
    if not all(type(string) is bytes for string in strings):
        raise InvalidArgument("the value's rows differ in length")
    offsets = np.cumsum([0, *map(len, strings)], dtype=np.uint64)
    return Value(STRING.code, array.shape, b"".join([offsets.tobytes(), *strings]))


def _unpack_strings(shape: tuple[int, ...], memory: Any) -> NDArray[Any]:
    array = np.empty(math.prod(shape), dtype=object)
    offsets = np.frombuffer(memory, np.uint64, array.size + 1)
    text = memoryview(memory)[offsets.nbytes :]
    array[:] = [bytes(text[start:end]) for start, end in itertools.pairwise(offsets.tolist())]
    return array.reshape(shape)
