"""Batches on a card: which streams their memory waits for, and how much of it may be waiting."""

import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch

import libstage

from ._host import clean_up_after, host, unique_name

# How many dropped batches may still be in use by queued kernels when the next is asked for.
RELEASING_BATCHES = 2
_POLL_SECONDS = 0.0002
_NO_STREAM = -1

# The storage of each device buffer that this process has popped and not dropped.
_in_hand: weakref.WeakSet[Any] = weakref.WeakSet()


class DeviceBuffers(list[torch.Tensor]):
    """A batch's buffers on a card, as PyTorch's tensors."""

    def __init__(self, buffers: Sequence[libstage.Tensor]) -> None:
        super().__init__(torch.from_dlpack(each.__dlpack__(stream=_NO_STREAM)) for each in buffers)
        _in_hand.update(each.untyped_storage() for each in self)
        self._buffers = buffers

    def record_streams(self, device: torch.device) -> None:
        # A prefetcher asks for a batch on a side stream, and the step uses it on the default one.
        for stream in torch.cuda.current_stream(device), torch.cuda.default_stream(device):
            for buffer in self._buffers:
                buffer.record_stream(stream)


class Card:
    """A loader's use of a card, from its first epoch to its end."""

    def __init__(self, device: torch.device) -> None:
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device = device
        self._session = session = host()
        self._batch_buffers = 0
        # The server frees its segments and pins when no GPU map is left, as between epochs.
        name = unique_name("card")
        session.map(name, ["uint8"], device=str(device)).close()
        self.close = clean_up_after(self, lambda: session.remove(name))

    def hand_over(self, buffers: Any) -> None:
        """Prepare a batch's buffers for the trainer, and hold back one that is too far ahead.

        Launching a kernel does not wait for it, so a trainer can drop batches much faster than the
        card finishes with them. Each would keep its memory until then.
        """
        buffers.record_streams(self.device)
        self._batch_buffers = max(self._batch_buffers, len(buffers))
        while self._releasing() > RELEASING_BATCHES * max(self._batch_buffers, 1):
            # Releases wait for the end of a capture, so this thread must not wait inside its own.
            if torch.cuda.is_current_stream_capturing():
                break
            time.sleep(_POLL_SECONDS)

    def _releasing(self) -> int:
        """Count the buffers that wait for a stream, and those that a copy is filling."""
        taken: int = sum(pool["buffers"] for pool in self._session.pools()[1:])
        maps = (each for each in self._session.maps() if "GPU" in each["device"])
        stored: int = sum(each["keys"] for each in maps)
        return taken - stored - len(_in_hand)
