"""Replies as they reach the trainer: opened, and pinned if that is wanted."""

import contextlib
import queue
import threading
from dataclasses import dataclass
from typing import Any

import torch

import libstage

from ._channel import Header, Pipe
from ._packing import Parcel, unpack
from ._private import ExceptionWrapper, pin_memory, set_thread_name


@dataclass
class Reply:
    header: Header
    nbytes: int
    buffers: Any
    batch: Any
    unreadable: bool = False  # `batch` is the reason why not


class Receiver:
    """Opens each reply when it comes, since a handle in it lasts only as long as its worker."""

    def __init__(self, pipe: Pipe, opens: bool = True) -> None:
        """Unless it `opens` them, each batch is left as a parcel."""
        self._pipe = pipe
        self._opens = opens

    def get(self, timeout: float | None) -> Reply:
        header, parcel = self._pipe.get(timeout)
        reply = Reply(Header(*header), parcel.nbytes, parcel.buffers, parcel)
        if self._opens:
            self._open(reply, parcel)
        return reply

    def _open(self, reply: Reply, parcel: Parcel) -> None:
        try:
            reply.batch = unpack(*parcel)
        except Exception:
            reply.batch = ExceptionWrapper(where="while unpacking a DataLoader's batch")
            reply.unreadable = True

    def join(self) -> None:
        """Finish, once the pipe has been removed."""


class PinningReceiver(Receiver):
    """Pins each batch on a thread, before the trainer asks for it."""

    def __init__(self, pipe: Pipe, device_type: str | None) -> None:
        super().__init__(pipe)
        self._pinned: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
        args = device_type, torch.accelerator.current_device_index()
        self.thread = threading.Thread(target=self._run, args=args, daemon=True)
        self.thread.start()

    def _run(self, device_type: str | None, device: int) -> None:
        try:
            torch.set_num_threads(1)
            set_thread_name("pt_data_pin")
            torch.accelerator.set_device_index(device)
            while True:
                try:
                    self._pinned.put(self._pin(super().get(None), device_type, device))
                except libstage.WriterDied as death:
                    self._pinned.put(death)
        except Exception as error:
            failure = RuntimeError("Pin memory thread exited unexpectedly")
            failure.__cause__ = error.with_traceback(None)
            self._pinned.put(failure)

    def _pin(self, reply: Reply, device_type: str | None, device: int) -> Reply:
        if not isinstance(reply.batch, ExceptionWrapper):
            try:
                reply.batch, reply.buffers = pin_memory(reply.batch, device_type), ()
            except Exception:
                reply.batch = ExceptionWrapper(where=f"in pin memory thread for device {device}")
        return reply

    def get(self, timeout: float | None) -> Reply:
        try:
            found = self._pinned.get(timeout=timeout)
        except queue.Empty:
            raise libstage.Timeout("no batch has been pinned") from None
        if isinstance(found, Reply):
            return found
        if not isinstance(found, libstage.WriterDied):
            # The thread has ended, which every later call must hear too.
            self._pinned.put(found)
        raise found

    def join(self) -> None:
        # The collector can drop an iterator on any thread.
        if self.thread is not threading.current_thread():
            self.thread.join()
        with contextlib.suppress(queue.Empty):
            while True:
                self._pinned.get_nowait()
