"""All that the loader needs of PyTorch beyond its public interface."""

from typing import Any

import torch

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
if _VERSION < (2, 6):
    raise ImportError(f"libstage.torch needs PyTorch 2.6 or later, not {torch.__version__}")

try:
    from torch._C import _set_worker_signal_handlers as set_worker_signal_handlers
    from torch._tensor import _rebuild_from_type_v2 as rebuild_subclass
    from torch._utils import ExceptionWrapper, _rebuild_tensor_v2, _rebuild_tensor_v3
    from torch.autograd import _profiler_enabled as profiler_enabled
    from torch.multiprocessing import _set_thread_name as set_thread_name
    from torch.multiprocessing.reductions import rebuild_tensor, reduce_tensor
    from torch.utils.data._utils import worker
    from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
    from torch.utils.data._utils.pin_memory import pin_memory
    from torch.utils.data._utils.worker import WorkerInfo, _worker_info  # noqa: F401
    from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseIterator
    from torch.utils.data.dataloader import _DatasetKind as DatasetKind
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as StockWorkerIterator
    from torch.utils.data.dataloader import _sharding_worker_init_fn as shard_and_init
    from torch.utils.data.dataloader import _SingleProcessDataLoaderIter as StockInlineIterator
    from torch.utils.data.graph_settings import apply_random_seed
except ImportError as error:
    raise ImportError(
        f"libstage.torch needs a part of PyTorch that version {torch.__version__} lacks: {error}"
    ) from error

__all__ = [
    "DENSE_REBUILDERS",
    "SKIPS_BUSY_WORKERS",
    "BaseIterator",
    "DatasetKind",
    "ExceptionWrapper",
    "StockInlineIterator",
    "StockWorkerIterator",
    "apply_random_seed",
    "collate_tensor_fn",
    "default_collate_fn_map",
    "pin_memory",
    "profiler_enabled",
    "rebuild_dense",
    "rebuild_subclass",
    "reduce_tensor",
    "set_thread_name",
    "set_worker_info",
    "set_worker_signal_handlers",
    "shard_and_init",
]

# Whether PyTorch's loader, with in_order=False, passes over a worker that has its share of tasks.
SKIPS_BUSY_WORKERS: bool = _VERSION >= (2, 7)
# The functions with which PyTorch's pickles make a plain tensor out of a whole storage.
DENSE_REBUILDERS = rebuild_tensor, _rebuild_tensor_v2, _rebuild_tensor_v3


def rebuild_dense(rebuilder: Any, args: tuple[Any, ...]) -> torch.Tensor:
    """Call one of those with the arguments that were meant for pickle."""
    if isinstance(args[0], torch.UntypedStorage):
        # They expect what torch.load() makes of a storage.
        typed = torch.TypedStorage(wrap_storage=args[0], dtype=torch.uint8, _internal=True)
        args = typed, *args[1:]
    return rebuilder(*args)


def set_worker_info(**info: Any) -> None:
    """Set what torch.utils.data.get_worker_info() returns."""
    worker._worker_info = WorkerInfo(**info)
