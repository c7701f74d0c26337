"""All that the loader needs of PyTorch beyond its public interface."""

from typing import Any

import torch

try:
    from torch._utils import ExceptionWrapper
    from torch.autograd import _profiler_enabled as profiler_enabled
    from torch.utils.data._utils import worker
    from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
    from torch.utils.data._utils.pin_memory import pin_memory
    from torch.utils.data._utils.worker import WorkerInfo, _worker_info  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"libstage.torch needs a part of PyTorch that version {torch.__version__} lacks: {error}"
    ) from error

__all__ = [
    "ExceptionWrapper",
    "collate_tensor_fn",
    "default_collate_fn_map",
    "pin_memory",
    "profiler_enabled",
    "set_worker_info",
]


def set_worker_info(**info: Any) -> None:
    """Set what torch.utils.data.get_worker_info() returns."""
    worker._worker_info = WorkerInfo(**info)
