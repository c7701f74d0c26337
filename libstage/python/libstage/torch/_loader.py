"""The loader: PyTorch's arguments and samplers, and the two options of our own."""

# mypy: allow-subclassing-any

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import data

from ._channel import Host
from ._iterators import InlineIterator, WorkerIterator

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """A torch.utils.data.DataLoader whose workers collate straight into pool memory.

    It takes the same arguments, and yields the same batches from the same seed.

    Args:
        device: A CUDA device, to which a batch's tensors are copied before it is asked for.
        restart_workers: Replace a worker that dies, and make its missing batches again.
            Only for map-style datasets.
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: str | torch.device | None = None,
        restart_workers: bool = False,
    ) -> None:
        # The arguments are spelled out, so that any that a later PyTorch adds are refused.
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        self.device = torch.device("cpu" if device is None else device)
        self.restart_workers = restart_workers
        self._host = Host()
        self._persistent: WorkerIterator | None = None
        self._check_options()

    def _check_options(self) -> None:
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be the CPU or a CUDA device, not {self.device}")
        if self.device.type == "cuda" and self.pin_memory:
            raise ValueError("pin_memory cannot apply to batches that device puts on a GPU")
        if self.restart_workers and self.num_workers == 0:
            raise ValueError("restart_workers needs num_workers > 0")
        if self.restart_workers and isinstance(self.dataset, data.IterableDataset):
            raise ValueError(
                "restart_workers needs a map-style dataset: an iterable one's position "
                "dies with its worker"
            )
        if self.num_workers == 0:
            return
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            raise ValueError("dataset cannot be a DataPipe when num_workers > 0")
        if not self.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1 when num_workers > 0")

    def __iter__(self) -> Iterator[Any]:
        # Most options are attributes, which may have been set since construction.
        self._check_options()
        if self.num_workers == 0:
            batches: Iterator[Any] = super().__iter__()
            return InlineIterator(self, batches) if self.device.type == "cuda" else batches
        iterator = WorkerIterator(self) if self._persistent is None else self._persistent
        if self.persistent_workers:
            self._persistent = iterator
        return iterator.begin_epoch(self)
