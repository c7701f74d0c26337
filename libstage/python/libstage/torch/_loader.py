"""The loader: PyTorch's arguments and samplers, with our own options and methods."""

# mypy: allow-subclassing-any

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import data

from ._iterators import InlineIterator, WorkerIterator
from ._options import Carrier, Options
from ._packing import CPU
from ._position import Position, generators_of
from ._share import SharedIterator
from ._state import ATTRIBUTE, State, options_of, state_of

T_co = TypeVar("T_co", covariant=True)

_LIGHTNING_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"


class Option:
    """Reads one of our options. A subclass may use the name for an attribute of its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if (options := options_of(loader)) is None:
            raise AttributeError(
                f"{type(loader).__name__!r} object has no attribute {self._name!r}"
            )
        return getattr(options, self._name)


def _device(given: Any) -> torch.device:
    device = torch.device("cpu" if given is None else given)
    return CPU if device.type == "cpu" else device


def make_iterator(loader: Any) -> Any:
    """Do for any of PyTorch's loaders what its _get_iterator() does."""
    options = state_of(loader).options
    options.check(loader)
    if loader.num_workers == 0:
        return InlineIterator(loader)
    loader.check_worker_number_rationality()
    return WorkerIterator(loader) if options.share is None else SharedIterator(loader)


def _lightning_has_ended_the_epoch() -> bool:
    """Say whether Lightning is making a checkpoint after an epoch's last batch.

    It counts the batches, and never lets an iterator find its end. Resumed from there, it would
    take what is left of the old epoch for the whole of the next.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in _LIGHTNING_LOOPS:
            loop = getattr(frame.f_locals.get("self"), "epoch_loop", None)
            return bool(getattr(loop, "_num_ready_batches_reached", bool)())
    return False


def _sizes_of(loader: Any) -> dict[str, int]:
    """Give what decides which samples a count of batches stands for."""
    sizes = {}
    with contextlib.suppress(AttributeError, TypeError):
        sizes["batch_size"] = int(loader.batch_sampler.batch_size)
    if not isinstance(loader.dataset, data.IterableDataset):
        with contextlib.suppress(TypeError, NotImplementedError):
            sizes["samples"] = len(loader.dataset)
    return sizes


class DataLoader(data.DataLoader[T_co]):
    """A torch.utils.data.DataLoader whose workers collate straight into pool memory.

    It takes the same arguments, and yields the same batches from the same seed.

    Args:
        device: A CUDA device, to which a batch's tensors are copied before it is asked for.
        restart_workers: Replace a worker that dies, and make its missing batches again.
            Only for map-style datasets.
        schedule: With "dynamic", any idle worker takes the next batch, and the random streams are
            seeded for each batch. Only for map-style datasets.
        share: A name under which several loaders get the same batches from one set of workers.
        trainers: How many loaders do.
        workers: A `libstage.ray.Workers`, which runs the workers as actors of a Ray cluster.
    """

    device = Option()
    restart_workers = Option()
    schedule = Option()
    share = Option()
    trainers = Option()
    workers = Option()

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
        schedule: str = "static",
        share: str | None = None,
        trainers: int | None = None,
        workers: Any = None,
    ) -> None:
        num_workers = num_workers or getattr(workers, "count", 0)
        # The arguments are spelled out, so that any that a later PyTorch adds are refused.
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        options = Options(_device(device), restart_workers, schedule, share, trainers, workers)
        if options == Options():
            options = options_of(self) or options
        options.check(self)
        setattr(self, ATTRIBUTE, State(options, resumable=True))
        _attach_options(self)

    def __setattr__(self, name: str, value: Any) -> None:
        # In a subclass, such a name is the subclass's own.
        if type(self) is DataLoader and name in Options.__dataclass_fields__:
            state = state_of(self)
            change = {name: _device(value) if name == "device" else value}
            state.options = dataclasses.replace(state.options, **change)
        else:
            super().__setattr__(name, value)
        if ATTRIBUTE in vars(self) and (name == "timeout" or name in Options.__dataclass_fields__):
            _attach_options(self)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = super().__iter__()
        return batches

    def _get_iterator(self) -> Any:
        return make_iterator(self)

    def state_dict(self) -> dict[str, Any]:
        """Say how far the latest epoch has come, for `load_state_dict`."""
        state = state_of(self)
        position = state.loaded or state.position or Position(self.num_workers)
        saved = position.to_dict(generators_of(self))
        saved["finished"] |= position.running and _lightning_has_ended_the_epoch()
        return saved | {"sizes": _sizes_of(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iterator go on from a `state_dict`, or after a finished epoch begin one."""
        state = state_of(self)
        if state.options.share is not None:
            warnings.warn("a loader with share cannot resume: its epoch starts over", stacklevel=2)
            return
        position = Position.from_dict(state_dict) if state_dict else None
        divided = position and position.running and any(position.workers)
        if position and divided and position.num_workers != self.num_workers:
            raise ValueError(
                f"the state has the dataset's place in each of {position.num_workers} workers, "
                f"so it cannot be loaded with num_workers={self.num_workers}"
            )
        sizes = _sizes_of(self)
        if position and position.running and state_dict.get("sizes", sizes) != sizes:
            warnings.warn(
                f"the state is of a loader with {state_dict['sizes']}, not {sizes}: "
                "the rest of this epoch may miss or repeat samples",
                stacklevel=2,
            )
        if self._iterator is not None:
            self._iterator._shutdown_workers()
        self._iterator: Any = None
        state.loaded = position

    def stats(self) -> dict[str, Any]:
        """Say where the latest epoch's time has gone, and which side is the bottleneck."""
        return state_of(self).stats.to_dict()

    def close(self) -> None:
        """End the workers, and free all that the loader holds. It can be iterated again."""
        state_of(self).close()
        self._iterator = None


def _attach_options(loader: Any) -> None:
    options = state_of(loader).options
    if options != Options() or isinstance(loader.timeout, Carrier):
        vars(loader)["timeout"] = Carrier(loader.timeout, options)
