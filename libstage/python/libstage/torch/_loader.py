"""The loader: PyTorch's arguments and samplers, and the two options of our own."""

# mypy: allow-subclassing-any

from typing import Any, TypeVar

import torch
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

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
        *args: Any,
        device: str | torch.device | None = None,
        restart_workers: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.device = torch.device("cpu" if device is None else device)
        self.restart_workers = restart_workers
        self._host = Host()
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

    def _get_iterator(self) -> _BaseDataLoaderIter:
        # Most options are attributes, which may have been set since construction.
        self._check_options()
        if self.num_workers > 0:
            return WorkerIterator(self)
        if self.device.type == "cuda":
            return InlineIterator(self)
        return super()._get_iterator()
