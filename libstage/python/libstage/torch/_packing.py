"""Splitting a batch into a small pickled skeleton and pool buffers, and joining them again."""

import io
import math
import pickle
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

import libstage

from ._private import collate_tensor_fn, default_collate_fn_map

Bytes: TypeAlias = NDArray[np.uint8]
# The index of a buffer, or the bytes themselves.
Source: TypeAlias = int | bytearray

# On the host, copying this much inside the skeleton is cheaper than a buffer.
INLINE_BYTES = 4096


def stored(*placeholder: Any) -> NoReturn:
    """Stands in a skeleton for a storage, or with a layout for a tensor."""
    raise pickle.UnpicklingError("a skeleton can only be read together with its buffers")


def is_dense_on_host(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not tensor.is_quantized
    )


class _Memory:
    """Shows NumPy the memory of `owner` as writable bytes."""

    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": "|u1",
            "shape": (nbytes,),
        }


class Packer:
    """Makes tensors in the pool, and packs batches without copying those again."""

    def __init__(self, session: libstage.Session, device: torch.device) -> None:
        self._session = session
        self._inline_bytes = INLINE_BYTES if device.type == "cpu" else 0
        self._unsent: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self._buffers: list[Bytes] = []
        # By address and size, each with its owner, so that the address is not used again.
        self._sources: dict[tuple[int, int], tuple[Source, object]] = {}

    def take_over_collation(self) -> None:
        """Make default_collate() stack into the pool, even when a collate_fn calls it."""
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = self._stack

    def _stack(self, batch: Sequence[torch.Tensor], **options: Any) -> Any:
        first = batch[0]
        if not is_dense_on_host(first):
            return collate_tensor_fn(batch, **options)
        return torch.stack(tuple(batch), out=self._empty(first, (len(batch), *first.shape)))

    def _empty(self, like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        nbytes = math.prod(shape) * like.element_size()
        if nbytes <= self._inline_bytes:
            return like.new_empty(shape)
        buffer = self._session.empty(nbytes, "uint8")
        storage = torch.from_numpy(buffer).untyped_storage()
        self._unsent[storage.data_ptr()] = buffer
        return like.new_empty(0).set_(storage, 0, shape)

    def pack(self, value: Any) -> tuple[Bytes, list[Bytes]]:
        """Return a value's skeleton, and the pool buffers that it refers to."""
        file = io.BytesIO()
        try:
            _Pickler(file, self._reduce).dump(value)
            return np.frombuffer(file.getvalue(), np.uint8), self._buffers
        finally:
            self._buffers, self._sources = [], {}
            # What the worker still holds is now the trainer's too, and is copied if sent again.
            if self._unsent:
                self._unsent.clear()

    def _reduce(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not value.requires_grad and is_dense_on_host(value):
            return stored, self._place(value.resolve_conj().resolve_neg())
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            return stored, (self._source(value, value.data_ptr(), value.nbytes()),)
        return NotImplemented

    def _place(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        storage, nbytes, offset = tensor.untyped_storage(), tensor.nbytes, 0
        # A slice must leave the rest of its storage behind, which may be a whole dataset.
        if nbytes >= storage.nbytes():
            source = self._source(storage, storage.data_ptr(), storage.nbytes())
            offset = tensor.storage_offset()
        else:
            if not tensor.is_contiguous():
                tensor = self._compact(tensor)
            source = self._source(tensor, tensor.data_ptr(), nbytes)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return source, dtype, tuple(tensor.shape), tensor.stride(), offset

    def _compact(self, tensor: torch.Tensor) -> torch.Tensor:
        # Keep the order of the dimensions in memory, such as channels last.
        strides = torch.empty_like(tensor, device="meta").stride()
        return self._empty(tensor, tensor.shape).as_strided(tensor.shape, strides).copy_(tensor)

    def _source(self, owner: object, address: int, nbytes: int) -> Source:
        if not nbytes:
            return bytearray()
        if (address, nbytes) not in self._sources:
            memory = np.asarray(_Memory(owner, address, nbytes))
            inline = nbytes <= self._inline_bytes
            source = bytearray(memory.data) if inline else self._add_buffer(address, memory)
            self._sources[address, nbytes] = source, owner
        return self._sources[address, nbytes][0]

    def _add_buffer(self, address: int, memory: Bytes) -> int:
        buffer = self._unsent.get(address)
        if buffer is None or buffer.nbytes != memory.nbytes:
            buffer = self._session.empty(memory.nbytes, "uint8")
            buffer[:] = memory
        self._buffers.append(buffer)
        return len(self._buffers) - 1


class _Pickler(ForkingPickler):
    """Pickles as PyTorch's queues do, but is asked first, before storages go to /dev/shm."""

    def __init__(self, file: io.BytesIO, reduce: Callable[[Any], Any]) -> None:
        self.reducer_override = reduce  # type: ignore[method-assign]
        super().__init__(file)


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: Bytes, rebuild: Callable[..., Any]) -> None:
        super().__init__(io.BytesIO(skeleton.data))
        self._rebuild = rebuild

    def find_class(self, module: str, name: str) -> Any:
        if name == stored.__name__ and module == __name__:
            return self._rebuild
        return super().find_class(module, name)


def _byte_tensor(memory: Any, device: torch.device) -> torch.Tensor:
    if isinstance(memory, libstage.Tensor):
        return torch.from_dlpack(memory)
    if not len(memory):
        return torch.empty(0, dtype=torch.uint8, device=device)
    if isinstance(memory, np.ndarray) and not memory.flags.writeable:
        # The worker that filled it has yet to let go, but has no further use for it.
        memory = np.asarray(_Memory(memory, memory.__array_interface__["data"][0], len(memory)))
    return torch.frombuffer(memory, dtype=torch.uint8)


def unpack(skeleton: Bytes, buffers: Sequence[Any], device: torch.device) -> Any:
    """Rebuild a packed value, with tensors that are views of the buffers."""

    def rebuild(source: Source, dtype: str | None = None, *layout: Any) -> Any:
        flat = _byte_tensor(buffers[source] if isinstance(source, int) else source, device)
        if dtype is None:
            return flat.untyped_storage()
        element = getattr(torch, dtype)
        if spare := flat.numel() % element.itemsize:
            flat = flat[:-spare]
        # Detached, so that autograd does not take it for a view.
        return flat.view(element).as_strided(*layout).detach()

    return _Unpickler(skeleton, rebuild).load()
