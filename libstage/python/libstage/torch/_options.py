"""The options that PyTorch's loader lacks, and how they survive a framework's rebuilding of it."""

import numbers
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils import data

from ._packing import CPU


@dataclass(frozen=True)
class Options:
    device: torch.device = CPU
    restart_workers: bool = False
    schedule: str = "static"
    share: str | None = None
    trainers: int | None = None
    workers: Any = None  # a libstage.ray.Workers

    @property
    def dynamic(self) -> bool:
        return self.schedule == "dynamic"

    def check(self, loader: Any) -> None:
        """Refuse what cannot go together. Most of a loader's arguments can be set at any time."""
        iterable = isinstance(loader.dataset, data.IterableDataset)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be the CPU or a CUDA device, not {self.device}")
        if self.device.type == "cuda" and loader.pin_memory:
            raise ValueError("pin_memory cannot apply to batches that device puts on a GPU")
        if self.restart_workers and loader.num_workers == 0:
            raise ValueError("restart_workers needs num_workers > 0")
        if self.restart_workers and iterable:
            raise ValueError(
                "restart_workers needs a map-style dataset: an iterable one's position "
                "dies with its worker"
            )
        if self.schedule not in ("static", "dynamic"):
            raise ValueError(f'schedule must be "static" or "dynamic", not {self.schedule!r}')
        if self.dynamic and iterable:
            raise ValueError('schedule "dynamic" needs a map-style dataset')
        if self.share is None and self.trainers is not None:
            raise ValueError("trainers needs share, the name under which they meet")
        counted = isinstance(self.trainers, numbers.Integral) and self.trainers >= 1
        if self.share is not None and not counted:
            raise ValueError(
                "share needs trainers, the number of loaders that open the name, "
                f"not {self.trainers!r}"
            )
        if self.share is not None and loader.num_workers == 0:
            raise ValueError("share needs num_workers > 0")
        if self.workers is not None:
            if getattr(self.workers, "count", None) != loader.num_workers:
                raise ValueError(
                    "workers is a libstage.ray.Workers, which sets num_workers: "
                    f"{self.workers!r} does not go with num_workers={loader.num_workers}"
                )
            if not self.dynamic or self.share is not None:
                raise ValueError('workers needs schedule="dynamic", and cannot go with share')
        if loader.num_workers and not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1 when num_workers > 0")


class Carrier(float):
    """A loader's `timeout`, with its options attached.

    accelerate and others build a new loader from the attributes of PyTorch's that the old one has.
    Of those, the timeout is the one that programs neither compare by identity nor pass on by hand.
    """

    options: Options

    def __new__(cls, seconds: float, options: Options) -> Self:
        self = super().__new__(cls, seconds)
        self.options = options
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Carrier, (float(self), self.options)
