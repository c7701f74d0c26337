"""PyTorch's DataLoader, with batches that travel through a libstage pool."""

from . import _private  # noqa: F401  # First, so that it can say what is wrong with an old PyTorch.
from ._cache import cache
from ._install import install, uninstall
from ._loader import DataLoader
from ._packing import keep_on_cpu
from ._worker import empty

__all__ = ["DataLoader", "cache", "empty", "install", "keep_on_cpu", "uninstall"]
