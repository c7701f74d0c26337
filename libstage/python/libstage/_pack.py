"""Nested values as one array of bytes. docs/pipelines.md gives the format."""

import collections
import importlib
import math
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _dtypes
from ._convert import to_value
from ._dtypes import DType
from ._errors import DTypeError, InvalidArgument, TooLarge
from ._refusals import refuse_storageless
from ._tensor import Tensor

MAX_DEPTH = 64
MAX_NODES = 1 << 20
MAX_INDEX = 1 << 28
_MAX_DIMS = 32
# Keys that share a hash make building a dictionary quadratic.
_MAX_COLLISIONS = 64
_ALIGNMENT = 64
_PARALLEL_BYTES = 1 << 20

_MAGIC = b"STGPACK1"
_HEADER = struct.Struct("<8sQII")
_COUNT = struct.Struct("<I")
_FLOAT = struct.Struct("<d")
_ARRAY = struct.Struct("<cBBQ")

# What an array came from.
_NUMPY, _SCALAR, _TORCH, _TENSORFLOW, _TENSOR = b"n", b"s", b"p", b"t", b"l"
_CONSTANTS = {b"N": None, b"T": True, b"F": False}


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _framework_of(value: Any) -> bytes:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _TORCH
    if isinstance(value, Tensor):
        return _TENSOR
    if isinstance(value, np.generic):
        return _SCALAR
    if hasattr(value, "__tf_tensor__"):
        return _TENSORFLOW
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        return _NUMPY
    raise DTypeError(f"{type(value).__name__} is not a type that can be packed")


def _view(framework: bytes, dtype: DType, shape: tuple[int, ...], memory: NDArray[Any]) -> Any:
    """View aligned bytes as an array of a framework."""
    if framework == _TENSOR:
        return Tensor(dtype, shape, memory, -1, not memory.flags.writeable)
    if framework == _TORCH:
        torch = importlib.import_module("torch")
        if not memory.size:
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu")
        # As bytes, because PyTorch's DLPack lacks some of its dtypes.
        flat = torch.from_dlpack(Tensor(_dtypes.BY_NAME["uint8"], memory.shape, memory, -1, False))
        return flat.view(getattr(torch, dtype.name)).view(shape)
    if framework == _TENSORFLOW:
        dlpack = importlib.import_module("tensorflow").experimental.dlpack
        return dlpack.from_dlpack(Tensor(dtype, shape, memory, -1, False).__dlpack__())
    element = dtype.numpy or getattr(importlib.import_module("ml_dtypes"), dtype.name)
    array = memory.view(element).reshape(shape)
    return array[()] if framework == _SCALAR else array


class Packing:
    """A tree that has been checked and measured, and is ready to be written."""

    def __init__(self, tree: Any) -> None:
        self._index = bytearray()
        self._nodes = 0
        self._path: list[Any] = []
        self._arrays: dict[tuple[Any, ...], tuple[int, Any]] = {}
        """The offset and the source of each, by where it lies. Tied weights are written once."""
        self._array_bytes = 0
        try:
            self._add(tree)
        except InvalidArgument as error:
            where = "".join(f"[{step!r:.40}]" for step in self._path[:8])
            raise type(error)(f"cannot pack tree{where}: {error}") from None
        self._start = _aligned(_HEADER.size + len(self._index))
        self.size = self._start + self._array_bytes

    def _add(self, value: Any) -> None:
        self._nodes += 1
        if value is None or type(value) is bool:
            self._index += b"N" if value is None else b"T" if value else b"F"
        elif isinstance(value, str):
            self._add_bytes(b"s", str.encode(value, errors="surrogatepass"))
        elif isinstance(value, bytes | bytearray):
            self._add_bytes(b"b", value)
        elif isinstance(value, np.generic):
            self._add_array(value)
        elif isinstance(value, int):
            self._add_bytes(
                b"i", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            )
        elif isinstance(value, float):
            self._index += b"f" + _FLOAT.pack(value)
        elif isinstance(value, complex):
            self._index += b"c" + _FLOAT.pack(value.real) + _FLOAT.pack(value.imag)
        elif isinstance(value, list | tuple | Mapping):
            self._add_container(value)
        else:
            self._add_array(value)
        self._check_room(0, 0)

    def _check_room(self, nodes: int, nbytes: int) -> None:
        if self._nodes + nodes > MAX_NODES:
            raise TooLarge(f"a tree has at most {MAX_NODES} nodes")
        if len(self._index) + nbytes > MAX_INDEX:
            raise TooLarge(f"a tree has at most {MAX_INDEX} bytes outside its arrays")

    def _add_bytes(self, tag: bytes, data: bytes | bytearray) -> None:
        self._check_room(0, len(data))
        self._index += tag + _COUNT.pack(len(data))
        self._index += data

    def _add_container(self, value: list[Any] | tuple[Any, ...] | Mapping[Any, Any]) -> None:
        if len(self._path) == MAX_DEPTH:
            raise TooLarge(f"a tree is at most {MAX_DEPTH} deep, and cannot contain itself")
        self._check_room(len(value), 0)
        self._path.append(None)
        if isinstance(value, Mapping):
            ordered = isinstance(value, collections.OrderedDict)
            self._index += (b"o" if ordered else b"d") + _COUNT.pack(len(value))
            for self._path[-1], item in value.items():
                _check_key(self._path[-1])
                self._add(self._path[-1])
                self._add(item)
            if ordered:
                # A state_dict has its modules' versions there, which load_state_dict() reads.
                self._add(getattr(value, "_metadata", None))
        else:
            self._index += (b"l" if isinstance(value, list) else b"t") + _COUNT.pack(len(value))
            for self._path[-1], item in enumerate(value):
                self._add(item)
        self._path.pop()

    def _add_array(self, value: Any) -> None:
        framework, dtype = _framework_of(value), _dtypes.parse(value.dtype)
        if dtype is _dtypes.STRING:
            raise DTypeError("an array of strings has no view: pack a list of them")
        if framework == _TORCH and value.is_cuda:
            refuse_storageless(sys.modules["torch"], value)
            shape, source = tuple(value.shape), value.detach()
            lazy = value.is_conj(), value.is_neg()
            place: tuple[Any, ...] = value.data_ptr(), dtype, shape, value.stride(), lazy
        else:
            _, shape, source = to_value(value, dtype, "the array")
            if not isinstance(source, np.ndarray):
                raise InvalidArgument("the value is on a GPU, and is not PyTorch's")
            place = _address(source), source.nbytes
        if len(shape) > _MAX_DIMS:
            raise TooLarge(f"an array has at most {_MAX_DIMS} dimensions")
        if place not in self._arrays:
            self._arrays[place] = self._array_bytes, source
            self._array_bytes += _aligned(source.nbytes)
        self._index += b"a" + _ARRAY.pack(framework, dtype.code, len(shape), self._arrays[place][0])
        self._index += struct.pack(f"<{len(shape)}Q", *shape)

    def write(self, out: NDArray[np.uint8], copy: Callable[[Any, Any], None]) -> NDArray[np.uint8]:
        """Fill all of `out`, which has `size` bytes. `copy` copies large arrays."""
        head = _HEADER.pack(_MAGIC, self.size, len(self._index), self._nodes) + self._index
        out[: self._start] = np.frombuffer(head.ljust(self._start, b"\0"), np.uint8)
        for offset, source in self._arrays.values():
            start = self._start + offset
            end = start + source.nbytes
            if not isinstance(source, np.ndarray):
                dtype = _dtypes.parse(source.dtype)
                _view(_TORCH, dtype, tuple(source.shape), out[start:end]).copy_(source)
            elif source.nbytes >= _PARALLEL_BYTES:
                copy(out[start:end], source)
            else:
                out[start:end] = source.reshape(-1).view(np.uint8)
            # The pool is not cleared, and what it held must not travel in the padding.
            out[end : _aligned(end)] = 0
        return out


def _check_key(key: Any, depth: int = 0) -> None:
    if isinstance(key, tuple) and depth < MAX_DEPTH:
        for part in key:
            _check_key(part, depth + 1)
    elif key is not None and not isinstance(key, str | bytes | int | float | complex | np.generic):
        raise DTypeError(f"{type(key).__name__} is not a type that a key can have")


def _damaged(why: str) -> InvalidArgument:
    return InvalidArgument(f"the packed value is damaged: {why}")


class _Unpacking:
    """Reads an index, which is a private copy: others may be able to write to the packed bytes."""

    def __init__(self, index: bytes, nodes: int, arrays: NDArray[np.uint8]) -> None:
        self._index = index
        self._at = 0
        self._nodes_left = nodes
        self._arrays = arrays

    def tree(self) -> Any:
        (tree,) = self._nodes(1, 0)
        if self._nodes_left or self._at < len(self._index):
            raise _damaged("its index goes on after the tree")
        return tree

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._index):
            raise _damaged("its index ends in the middle of a node")
        return self._index[start : self._at]

    def _count(self) -> int:
        return int.from_bytes(self._take(_COUNT.size), "little")

    def _nodes(self, count: int, depth: int) -> list[Any]:
        self._nodes_left -= count
        if self._nodes_left < 0:
            raise _damaged("it has more nodes than its header says")
        if depth > MAX_DEPTH:
            raise TooLarge(f"a packed tree is at most {MAX_DEPTH} deep")
        return [self._node(depth) for _ in range(count)]

    def _node(self, depth: int) -> Any:
        match tag := self._take(1):
            case b"a":
                return self._array()
            case b"s":
                try:
                    return self._take(self._count()).decode(errors="surrogatepass")
                except UnicodeDecodeError:
                    raise _damaged("a string is not UTF-8") from None
            case b"b":
                return self._take(self._count())
            case b"i":
                return int.from_bytes(self._take(self._count()), "little", signed=True)
            case b"f":
                return _FLOAT.unpack(self._take(8))[0]
            case b"c":
                return complex(*struct.unpack("<2d", self._take(16)))
            case b"l":
                return self._nodes(self._count(), depth + 1)
            case b"t":
                return tuple(self._nodes(self._count(), depth + 1))
            case b"d" | b"o":
                return self._dictionary(tag == b"o", depth + 1)
            case b"N" | b"T" | b"F":
                return _CONSTANTS[tag]
        raise _damaged(f"no node has the tag {tag!r}")

    def _dictionary(self, ordered: bool, depth: int) -> dict[Any, Any]:
        nodes = self._nodes(2 * self._count() + ordered, depth)
        metadata = nodes.pop() if ordered else None
        keys = nodes[::2]
        for key in keys:
            _check_key(key)
        if len(keys) > _MAX_COLLISIONS < max(collections.Counter(map(hash, keys)).values()):
            raise TooLarge(f"at most {_MAX_COLLISIONS} keys of a dictionary may share a hash")
        made = (collections.OrderedDict if ordered else dict)(zip(keys, nodes[1::2], strict=True))
        if len(made) < len(keys):
            raise _damaged("a dictionary has a key twice")
        if metadata is not None:
            vars(made)["_metadata"] = metadata
        return made

    def _array(self) -> Any:
        framework, code, ndim, offset = _ARRAY.unpack(self._take(_ARRAY.size))
        dtype = _dtypes.BY_CODE.get(code, _dtypes.STRING)
        shape = struct.unpack(f"<{ndim}Q", self._take(8 * ndim))
        if framework not in b"nsptl" or dtype is _dtypes.STRING:
            raise _damaged("an array has an unknown framework or dtype")
        most_dims = 0 if framework == _SCALAR else _MAX_DIMS
        if ndim > most_dims or math.prod(n or 1 for n in shape) * dtype.size >= 1 << 63:
            raise _damaged("an array has an impossible shape")
        end = offset + math.prod(shape) * dtype.size
        if offset % _ALIGNMENT or end > self._arrays.size:
            raise _damaged("an array is misaligned, or lies past the end")
        try:
            return _view(framework, dtype, shape, self._arrays[offset:end])
        except MemoryError:
            raise
        except Exception as error:  # Each framework has its own for a dtype that it lacks.
            raise DTypeError(f"a packed {dtype.name} array cannot be made here: {error}") from error


def _bytes_of(packed: Any) -> NDArray[np.uint8]:
    memory = to_value(
        np.frombuffer(packed, np.uint8) if isinstance(packed, bytes | bytearray) else packed,
        _dtypes.BY_NAME["uint8"],
        "a packed value",
    ).memory
    if not isinstance(memory, np.ndarray):
        raise InvalidArgument("the packed value is on a GPU: read it with to_host=True")
    return memory.reshape(-1)


def unpack(packed: Any) -> Any:
    """Give the tree that `Session.pack` wrote, with views in the place of its arrays.

    `packed` is a `uint8` array or `bytes`, and may come from a stranger: damage raises
    `InvalidArgument`. It is copied only if it is not aligned to 64 bytes, as the pool's arrays are.
    """
    memory = _bytes_of(packed)
    header = memory[: _HEADER.size].tobytes()
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise InvalidArgument(f"this is not what pack() writes, which begins with {_MAGIC!r}")
    _, size, index_size, nodes = _HEADER.unpack(header)
    if nodes > MAX_NODES or index_size > MAX_INDEX:
        raise TooLarge(f"a packed tree has at most {MAX_NODES} nodes, in {MAX_INDEX} bytes")
    start = _aligned(_HEADER.size + index_size)
    if size != memory.size or start > size:
        raise _damaged(f"it has {memory.size} bytes, and its header says {max(size, start)}")
    arrays = memory[start:]
    if _address(arrays) % _ALIGNMENT:
        room = np.empty(arrays.size + _ALIGNMENT, np.uint8)
        arrays = room[-_address(room) % _ALIGNMENT :][: arrays.size]
        arrays[:] = memory[start:]
        arrays.flags.writeable = memory.flags.writeable
    index = memory[_HEADER.size : _HEADER.size + index_size].tobytes()
    return _Unpacking(index, nodes, arrays).tree()
