"""PyTorch's DataLoader, with batches that travel through a libstage pool."""

from ._loader import DataLoader

__all__ = ["DataLoader"]
