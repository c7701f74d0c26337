"""Tensors that NumPy cannot express."""

import math
import operator
import sys
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._args import DeviceMemory
from ._dtypes import DType

DL_CPU, DL_CUDA, DL_CUDA_HOST = 1, 2, 3
NO_STREAM, LEGACY_STREAM = -1, 1
_READ_ONLY, _IS_COPIED = 1, 2


def _handle_of(stream: Any) -> int:
    handle = operator.index(getattr(stream, "cuda_stream", stream))
    if not 0 <= handle < 2**64:
        raise BufferError(f"{handle} is no CUDA stream")
    return handle


def _is_pytorchs_own(handle: int, ordinal: int) -> bool:
    """Say whether a stream is from PyTorch's pool, whose streams are never destroyed."""
    torch = sys.modules.get("torch")
    if not torch or not torch.cuda.is_initialized():
        return False
    current = torch.cuda.current_stream(ordinal)
    # The id of an ExternalStream is its handle.
    return bool(current.cuda_stream == handle != getattr(current, "stream_id", None))


class Tensor:
    """A dense array in a GPU's memory, or of a dtype that NumPy lacks, such as bfloat16.

    It speaks DLPack: `torch.from_dlpack(tensor)` is a view. Reads and `Session.empty` make these.
    """

    __slots__ = ("_dtype", "_memory", "_offset", "_ordinal", "readonly", "shape")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], memory: Any, ordinal: int, readonly: bool
    ) -> None:
        self._dtype = dtype
        self._memory = memory
        self._offset = 0
        """Of the first element in `_memory`, in bytes."""
        self._ordinal = ordinal
        self.shape = shape
        self.readonly = readonly

    @property
    def dtype(self) -> str:
        """The dtype's name."""
        return self._dtype.name

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N", by this process's numbering of the cards."""
        return "cpu" if self._ordinal < 0 else f"cuda:{self._ordinal}"

    @property
    def nbytes(self) -> int:
        """The size of the elements."""
        return math.prod(self.shape) * self._dtype.size

    def data_ptr(self) -> int:
        """Give the address of the first element, on the tensor's device."""
        if self._ordinal < 0:
            return self.bits().ctypes.data
        return int(self._memory.address()) + self._offset if self.nbytes else 0

    def bits(self) -> NDArray[Any]:
        """View a tensor on the host as unsigned integers of its dtype's size."""
        if self._ordinal >= 0:
            raise TypeError(f"the tensor is on {self.device}: read it with to_host=True")
        return np.ndarray(self.shape, self._dtype.storage, self._memory, self._offset)

    def record_stream(self, stream: Any) -> None:
        """Keep the memory from reuse until a CUDA stream has done what it holds at the release.

        `stream` is a `torch.cuda.Stream` or a handle, and must outlive the tensor and its views.
        """
        handle = _handle_of(stream)
        if self._ordinal >= 0 and self.nbytes:
            self._memory.record_stream(handle)

    def _record_consumer(self, stream: int) -> None:
        """Record a DLPack consumer's stream, which it may destroy at any time."""
        handle = _handle_of(stream)
        if not self.nbytes:
            return
        # A prefetcher imports on a side stream for a step on the default one, and PyTorch's own
        # record_stream() ignores memory that PyTorch did not allocate.
        self._memory.record_stream(LEGACY_STREAM)
        if _is_pytorchs_own(handle, self._ordinal):
            self._memory.record_stream(handle)
        else:
            _core.dlpack_record_stream(self._memory, handle)

    def _for_put(self) -> Any:
        if self._ordinal < 0:
            return self.bits()
        return DeviceMemory(self.data_ptr(), self.nbytes, self._ordinal, NO_STREAM, self._memory)

    def _rows(self, rows: slice) -> "Tensor":
        """View a range of the first dimension, which is within bounds."""
        shape = (rows.stop - rows.start, *self.shape[1:])
        view = Tensor(self._dtype, shape, self._memory, self._ordinal, self.readonly)
        view._offset = self._offset + rows.start * math.prod(shape[1:]) * self._dtype.size
        return view

    def _copy(self) -> "Tensor":
        if self._ordinal < 0:
            return Tensor(self._dtype, self.shape, self.bits().copy(), -1, False)
        memory = _core.dlpack_copy(self._memory) if self.nbytes else self._memory
        copy = Tensor(self._dtype, self.shape, memory, self._ordinal, False)
        copy._offset = self._offset
        return copy

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DL_CPU, 0) if self._ordinal < 0 else (DL_CUDA, self._ordinal)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        device = self.__dlpack_device__()
        on_gpu = self._ordinal >= 0
        versioned = max_version is not None and max_version[0] >= 1
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError(f"a tensor on {self.device} cannot be copied there by an export")
        if self.readonly and not versioned and not copy:
            raise BufferError("the tensor is read-only, which DLPack before 1.0 cannot say")
        if stream == 0 or (not on_gpu and stream not in (None, NO_STREAM)):
            raise BufferError(f"DLPack has no stream {stream} on {self.device}")

        source, flags = self, _READ_ONLY if self.readonly else 0
        if copy:
            source, flags = self._copy(), _IS_COPIED
        if on_gpu and stream != NO_STREAM:
            source._record_consumer(stream or LEGACY_STREAM)
        code, bits = self._dtype.dlpack, self._dtype.size * 8
        assert code is not None
        return _core.dlpack_export(
            source, source.data_ptr(), device, code, bits, self.shape, versioned, flags
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        # Refuse, because NumPy would otherwise wrap the tensor in an array of objects.
        raise TypeError(f"NumPy cannot express {self!r}: use DLPack, bits() or to_host=True")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled or copied: put it in a map")

    def __repr__(self) -> str:
        return f"libstage.Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device})"
