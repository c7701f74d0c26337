"""Splitting a batch into a small pickled skeleton and pool buffers, and joining them again."""

import io
import math
import pickle
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

import libstage

Bytes = NDArray[np.uint8]

# On the host, copying this much inside the skeleton saves a put and a pop.
INLINE_BYTES = 4096


def storage_at(source: int | bytearray) -> NoReturn:
    """Stands for a storage in a skeleton: the index of a buffer, or the bytes themselves."""
    raise pickle.UnpicklingError("a skeleton can only be read together with its buffers")


def is_dense_on_host(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not tensor.is_quantized
    )


def byte_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


class Packer:
    """Makes tensors in the pool, and packs batches without copying those again."""

    def __init__(self, session: libstage.Session, device: torch.device) -> None:
        self._session = session
        self._inline_bytes = INLINE_BYTES if device.type == "cpu" else 0
        self._unsent: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()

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
        buffer = self._allocate(nbytes)
        storage = torch.from_numpy(buffer).untyped_storage()
        self._unsent[storage.data_ptr()] = buffer
        return like.new_empty(0).set_(storage, 0, shape)

    def _allocate(self, nbytes: int) -> Bytes:
        buffer: Bytes = self._session.empty(nbytes, "uint8")
        return buffer

    def pack(self, value: Any) -> tuple[Bytes, list[Bytes]]:
        """Return a value's skeleton, and the pool buffers that it refers to."""
        buffers: list[Bytes] = []
        file = io.BytesIO()
        try:
            _Pickler(file, lambda each: self._reduce(each, buffers)).dump(value)
        finally:
            # What the worker still holds is now the trainer's too, and is copied if sent again.
            self._unsent.clear()
        return np.frombuffer(file.getbuffer(), np.uint8), buffers

    def _reduce(self, value: Any, buffers: list[Bytes]) -> Any:
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            if value.nbytes() <= self._inline_bytes:
                return storage_at, (bytearray(byte_tensor(value).numpy().data),)
            buffers.append(self._buffer_of(value))
            return storage_at, (len(buffers) - 1,)
        if type(value) is torch.Tensor and self._is_slice(value):
            return reduce_tensor(self._compact(value))
        return NotImplemented

    def _buffer_of(self, storage: torch.UntypedStorage) -> Bytes:
        buffer = self._unsent.get(storage.data_ptr())
        if buffer is None or buffer.nbytes != storage.nbytes():
            buffer = self._allocate(storage.nbytes())
            torch.from_numpy(buffer).copy_(byte_tensor(storage))
        return buffer

    def _is_slice(self, tensor: torch.Tensor) -> bool:
        """Whether it views a larger storage, perhaps a whole dataset, that must stay behind."""
        return (
            is_dense_on_host(tensor)
            and not tensor.requires_grad
            and tensor.nbytes < tensor.untyped_storage().nbytes()
        )

    def _compact(self, tensor: torch.Tensor) -> torch.Tensor:
        # Keep the order of the dimensions in memory, such as channels last.
        strides = torch.empty_like(tensor, device="meta").stride()
        return self._empty(tensor, tensor.shape).as_strided(tensor.shape, strides).copy_(tensor)


class _Pickler(ForkingPickler):
    """Pickles as PyTorch's queues do, but is asked first, before storages go to /dev/shm."""

    def __init__(self, file: io.BytesIO, reduce: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._reduce = reduce

    def reducer_override(self, value: Any) -> Any:
        return self._reduce(value)


class _Writable:
    """Shows a pool buffer as writable. The worker that filled it has no further use for it."""

    def __init__(self, buffer: Bytes) -> None:
        self._buffer = buffer
        interface = buffer.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: Bytes, storage: Callable[[int | bytearray], Any]) -> None:
        super().__init__(io.BytesIO(skeleton.data))
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._storage if found is storage_at else found


def unpack(skeleton: Bytes, buffers: Sequence[Any], device: torch.device) -> Any:
    """Rebuild a packed value, with tensors that are views of the buffers."""

    def storage(source: int | bytearray) -> torch.UntypedStorage:
        if isinstance(source, bytearray):
            tensor = torch.tensor(np.frombuffer(source, np.uint8), device=device)
        elif device.type == "cpu":
            tensor = torch.from_numpy(np.asarray(_Writable(buffers[source])))
        else:
            tensor = torch.from_dlpack(buffers[source])
        return tensor.untyped_storage()

    return _Unpickler(skeleton, storage).load()
