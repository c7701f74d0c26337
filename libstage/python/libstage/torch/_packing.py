"""Splitting a batch into a small pickled skeleton and pool buffers, and joining them again.

The buffers are pickle's out-of-band buffers. Each comes back as a flat tensor of bytes.
"""

import copyreg
import io
import math
import pickle
import shutil
import types
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import PackedSequence

import libstage

from .._core import stream_copy
from ._private import (
    DENSE_REBUILDERS,
    collate_tensor_fn,
    default_collate_fn_map,
    rebuild_dense,
    rebuild_subclass,
    reduce_tensor,
)

Bytes: TypeAlias = NDArray[np.uint8]

CPU = torch.device("cpu")
# On the host, copying this much inside the skeleton is cheaper than a buffer.
INLINE_BYTES = 4096
# From this size, PyTorch's handle for a storage that is in every batch is cheaper than a copy.
RECURRING_BYTES = 1 << 20
# A read that faults maps this much of the pool at once. A write maps one page.
FAULT_AROUND_BYTES = 64 << 10
# A batch of this size will have left the caches before it is read, so it is written past them.
STREAM_BYTES = 8 << 20
# For smaller samples, a call for each costs more than that saves.
STREAM_SAMPLE_BYTES = 32 << 10
# PyTorch's allocator aligns every storage so.
ALIGNMENT = 64
_ON_CPU = "_libstage_on_cpu"


class Parcel(NamedTuple):
    """A packed value."""

    skeleton: Bytes
    buffers: Sequence[Any]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.skeleton, *self.buffers))


def keep_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a tensor that a `collate_fn` returns, so that a loader's `device` leaves it alone."""
    setattr(tensor, _ON_CPU, True)
    return tensor


def is_dense_on_host(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not tensor.is_quantized
        # A subclass that dispatches for itself may have no storage.
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _are_rows(samples: Sequence[torch.Tensor]) -> bool:
    """Say whether stacking these tensors is no more than joining their bytes."""
    shape, dtype = samples[0].shape, samples[0].dtype
    return all(
        type(each) is torch.Tensor
        and is_dense_on_host(each)
        and each.shape == shape
        and each.dtype == dtype
        and each.is_contiguous()
        and not (each.requires_grad or each.is_conj() or each.is_neg())
        and each.data_ptr()  # A tensor whose storage was freed keeps its shape.
        for each in samples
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


def _bytes_at(owner: object, address: int, nbytes: int) -> Bytes:
    return np.asarray(_Memory(owner, address, nbytes))


class _Call:
    """Is pickled as a call, and so unpickled as its result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _same(value: Any) -> Any:
    return value


def _no_bytes(device: str) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device)


def _elements(memory: Any, dtype: torch.dtype) -> torch.Tensor:
    """Make a tensor of one dimension out of a buffer on the host."""
    if type(memory) is np.ndarray and not memory.flags.writeable:
        # The worker that filled it has yet to let go, but has no further use for it.
        memory = _bytes_at(memory, memory.__array_interface__["data"][0], len(memory))
    tensor = torch.frombuffer(memory, dtype=dtype)
    return (
        tensor.clone() if len(memory) <= INLINE_BYTES and tensor.data_ptr() % ALIGNMENT else tensor
    )


def _flat(memory: Any) -> torch.Tensor:
    """View a buffer or a storage as a tensor of bytes."""
    if isinstance(memory, torch.Tensor):
        return memory
    if isinstance(memory, torch.UntypedStorage):
        return _no_bytes("cpu").set_(memory)
    return _elements(memory, torch.uint8)


def _first_on(memory: Any, dtype: str, *layout: Any) -> torch.Tensor:
    """Do what _tensor_on() does in fewer steps, for the first tensor to use a buffer."""
    return _elements(memory, getattr(torch, dtype)).as_strided_(*layout)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return _flat(tensor.untyped_storage())


def _storage_of(memory: Any) -> torch.UntypedStorage:
    return _flat(memory).untyped_storage()


def _tensor_on(memory: Any, dtype: str, requires_grad: bool, *layout: Any) -> torch.Tensor:
    flat, element = _flat(memory), getattr(torch, dtype)
    if spare := flat.numel() % element.itemsize:
        flat = flat[:-spare]
    # Detached, so that autograd does not take it for a view.
    return flat.view(element).as_strided(*layout).detach().requires_grad_(requires_grad)


def _unwrap(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wherever PyTorch's pickle names a rebuilder and a whole storage, put the tensor itself."""
    found = list(parts)
    for place, part in enumerate(parts):
        if any(part is rebuilder for rebuilder in DENSE_REBUILDERS):
            args = next(i for i in range(place, len(parts)) if type(parts[i]) is tuple)
            found[place], found[args] = _same, (rebuild_dense(part, parts[args]),)
    return tuple(found)


class Packer:
    """Makes tensors in the pool, and packs values without copying those again.

    With no `session`, all goes into the skeleton. With `handles`, a storage in PyTorch's shared
    memory travels as PyTorch's handle, which can be unpacked once, while this process lives.
    """

    def __init__(
        self, session: libstage.Session | None, device: torch.device = CPU, handles: bool = False
    ) -> None:
        self._session = session
        self._device = device
        self._on_host = device == CPU
        self._handles = handles and self._on_host
        self._inline_bytes = math.inf if session is None else INLINE_BYTES if self._on_host else 0
        # What `empty` has made, by address. Each view lives as long as a tensor uses its buffer.
        self._unsent: dict[int, weakref.ref[memoryview]] = {}
        # Of the value in hand: its buffers, and each block of memory by address, size and whether
        # it stays on the host. A block is kept with its owner, so the address is not used again.
        self._buffers: list[Bytes] = []
        self._blocks: dict[tuple[int, int, bool], tuple[_Call, object]] = {}
        # The large storages that were copied for this value and the last, with a sample of each.
        self._copied: dict[int, tuple[weakref.ref[Any], int, bytes]] = {}
        self._copied_before = self._copied.copy()

    def take_over_collation(self) -> None:
        """Make default_collate() stack into the pool, even when a collate_fn calls it."""
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = self._stack

    def _stack(self, batch: Sequence[torch.Tensor], **options: Any) -> Any:
        first = batch[0]
        if not is_dense_on_host(first):
            return collate_tensor_fn(batch, **options)
        out = self.empty((len(batch), *first.shape), first.dtype)
        size = first.nbytes
        if size >= STREAM_SAMPLE_BYTES and out.nbytes >= STREAM_BYTES and _are_rows(batch):
            start = out.data_ptr()
            for row, sample in enumerate(batch):
                stream_copy(start + row * size, sample.data_ptr(), size)
            return out
        if type(first) is not torch.Tensor:
            # As in PyTorch, the subclass decides the type of the batch.
            out = first.new_empty(0).set_(out.untyped_storage(), 0, out.shape)
        return torch.stack(tuple(batch), out=out)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Make a tensor that `pack` need not copy."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= self._inline_bytes:
            return torch.empty(shape, dtype=dtype, device=CPU)
        view = self._allocate(nbytes).data
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        self._unsent[storage.data_ptr()] = weakref.ref(view)
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape)

    def _allocate(self, nbytes: int) -> Bytes:
        assert self._session is not None
        buffer: Bytes = self._session.empty(nbytes, "uint8")
        buffer[::FAULT_AROUND_BYTES].tobytes()
        return buffer

    def pack(self, value: Any) -> Parcel:
        file = io.BytesIO()
        try:
            _Pickler(file, self._reduce, self._is_in_band).dump(value)
            return Parcel(np.frombuffer(file.getvalue(), np.uint8), self._buffers)
        finally:
            self._buffers, self._blocks = [], {}
            self._copied_before, self._copied = self._copied, {}

    def give_up(self, parcel: Parcel) -> Parcel:
        """Make a parcel safe to send, once the caller has dropped the value.

        A buffer that a tensor still uses is copied, since a `collate_fn` may fill it again.
        """
        if not self._unsent:
            return parcel
        self._unsent = {address: ref for address, ref in self._unsent.items() if ref() is not None}
        if not self._unsent:
            return parcel
        buffers = (self.copy(b) if b.ctypes.data in self._unsent else b for b in parcel.buffers)
        return Parcel(parcel.skeleton, list(buffers))

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        memory = memoryview(buffer).obj
        if not isinstance(memory, _PoolBytes):
            return True
        self._buffers.append(memory.view(np.ndarray))
        return False

    def _reduce(self, value: Any) -> Any:
        if type(value) is types.FunctionType:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, torch.UntypedStorage) and value.device == CPU:
            if self._handles and value.is_shared():
                return NotImplemented
            return _storage_of, (self._block(value, value.data_ptr(), value.nbytes(), False),)
        if type(value) is np.ndarray:
            # Protocol 5 would keep an array read-only, where PyTorch's queues do not.
            return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if isinstance(value, PackedSequence):
            keep_on_cpu(value.batch_sizes)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind is torch.Tensor and tensor.is_leaf and is_dense_on_host(tensor):
            return self._reduce_dense(tensor)
        if kind is torch.nn.Parameter and is_dense_on_host(tensor):
            return kind, (tensor.detach(), tensor.requires_grad)
        if kind is torch.Tensor:
            if not tensor.is_cpu:
                return NotImplemented
            rebuild, args = reduce_tensor(tensor)
            return rebuild, _unwrap(args)
        if kind in copyreg.dispatch_table or kind in _Pickler.registered():
            return NotImplemented
        reduced = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if reduced[0] is not rebuild_subclass:
            return reduced
        parts = _unwrap(reduced[1])
        if hasattr(tensor, _ON_CPU) and parts[0] is _same:
            keep_on_cpu(*parts[2])
        return rebuild_subclass, parts

    def _reduce_dense(self, given: torch.Tensor) -> tuple[Any, ...]:
        tensor = given
        on_cpu, requires_grad = hasattr(tensor, _ON_CPU), tensor.requires_grad
        if requires_grad or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        address, nbytes = storage.data_ptr(), storage.nbytes()
        owner: object = storage
        if self._handles and storage.is_shared():
            by_handle = True
        elif not on_cpu and self._made_at(address) is not None:
            by_handle = False
        elif nbytes <= 2 * _distinct(tensor).nbytes:
            # Views that cover most of a storage keep it, and so still share it.
            by_handle = self._handles and nbytes >= RECURRING_BYTES and self._recurs(tensor)
        else:
            # A small view leaves the rest of its storage behind, which may be a whole dataset.
            if not tensor.is_contiguous() and _span(tensor) > 2 * _distinct(tensor).nbytes:
                tensor = self._compact(tensor)
            by_handle, owner, offset = False, tensor, 0
            address, nbytes = tensor.data_ptr(), _span(tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        layout = tuple(tensor.shape), tensor.stride(), offset
        key = address, nbytes, on_cpu
        plain = self._on_host and nbytes and not (requires_grad or nbytes % tensor.itemsize)
        if plain and not by_handle and key not in self._blocks:
            # Any later view of this block finds it through this tensor.
            self._blocks[key] = _Call(_bytes_of, given), owner
            return _first_on, (self._buffer(owner, *key), dtype, *layout)
        source = storage if by_handle else self._block(owner, *key)
        return _tensor_on, (source, dtype, requires_grad, *layout)

    def _recurs(self, tensor: torch.Tensor) -> bool:
        """If the last value had this storage unchanged, move it to shared memory and say so."""
        storage = tensor.untyped_storage()
        memory = _bytes_at(storage, storage.data_ptr(), storage.nbytes())
        # The version misses a write through NumPy, and the sample catches most of those.
        version = 0 if tensor.is_inference() else tensor._version
        seen = weakref.ref(storage), version, memory[:: len(memory) // 256 | 1].tobytes()
        self._copied[id(storage)] = seen
        if self._copied_before.get(id(storage)) != seen or not _fits_dev_shm(len(memory)):
            return False
        storage.share_memory_()
        return True

    def _compact(self, tensor: torch.Tensor) -> torch.Tensor:
        # Keep the order of the dimensions in memory, such as channels last, and any broadcast.
        distinct = _distinct(tensor)
        strides = torch.empty_like(distinct, device="meta").stride()
        copy = self.empty(distinct.shape, tensor.dtype).as_strided(distinct.shape, strides)
        return copy.copy_(distinct).expand(tensor.shape)

    def _block(self, owner: object, address: int, nbytes: int, on_cpu: bool) -> _Call:
        """Give what is unpickled as a flat tensor of these bytes."""
        if not nbytes:
            return _Call(_no_bytes, str(CPU if on_cpu else self._device))
        if (address, nbytes, on_cpu) not in self._blocks:
            block = _Call(_flat, self._buffer(owner, address, nbytes, on_cpu))
            self._blocks[address, nbytes, on_cpu] = block, owner
        return self._blocks[address, nbytes, on_cpu][0]

    def _made_at(self, address: int) -> Any:
        """Give the buffer of `empty` at this address, or None."""
        view = self._unsent[address]() if address in self._unsent else None
        return None if view is None else view.obj

    def _buffer(self, owner: object, address: int, nbytes: int, on_cpu: bool) -> object:
        """Give these bytes to pickle, in the pool unless they belong in the skeleton."""
        if nbytes <= self._inline_bytes or (on_cpu and not self._on_host):
            return pickle.PickleBuffer(_bytes_at(owner, address, nbytes))  # type: ignore[arg-type]
        buffer = self._made_at(address)
        if buffer is None or buffer.nbytes != nbytes:
            buffer = self.copy(_bytes_at(owner, address, nbytes))
        return pickle.PickleBuffer(buffer.view(_PoolBytes))

    def copy(self, memory: Bytes) -> Bytes:
        """Copy bytes into a new buffer of the pool."""
        buffer = self._allocate(memory.nbytes)
        if memory.nbytes < STREAM_BYTES:
            buffer[:] = memory
        else:
            stream_copy(buffer.ctypes.data, memory.ctypes.data, memory.nbytes)
        return buffer


class _PoolBytes(np.ndarray[Any, Any]):
    """Tells a Packer's buffers from those that a value's own pickling offers."""


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor without its broadcasts."""
    strides = tensor.stride()
    if all(strides):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def _span(tensor: torch.Tensor) -> int:
    """Count the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


def _fits_dev_shm(nbytes: int) -> bool:
    try:
        return 4 * nbytes <= shutil.disk_usage("/dev/shm").free
    except OSError:
        return False


class _Pickler(ForkingPickler):
    """Pickles as PyTorch's queues do, but is asked first, before storages go to /dev/shm."""

    def __init__(
        self, file: io.BytesIO, reduce: Callable[[Any], Any], in_band: Callable[[Any], bool]
    ) -> None:
        self.reducer_override = reduce  # type: ignore[method-assign]
        super().__init__(file, 5, True, in_band)

    @classmethod
    def registered(cls) -> Any:
        """Give the types that have a reducer of their own for multiprocessing."""
        return cls._extra_reducers  # type: ignore[attr-defined]


def unpack(skeleton: Bytes, buffers: Sequence[Any] = ()) -> Any:
    """Rebuild a packed value, with tensors that are views of the buffers."""
    return pickle.loads(skeleton.data, buffers=buffers)
