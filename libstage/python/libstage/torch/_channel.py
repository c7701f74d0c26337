"""The maps between a trainer and its workers.

tasks-N   A queue of work for worker N.
replies   For each task, under its ticket: a pickled skeleton, the keys of its storages, and on the
          host its first few buffers, which saves most batches an exchange. Ordered and bounded.
storages  The other buffers, on the loader's device.

Each tensor has a buffer of its own, so that keeping a batch's labels does not keep its images.
"""

import contextlib
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

import libstage

from ._packing import Packer, unpack

REPLY_BUFFERS = 3
_UNUSED = [np.empty(0, np.uint8)] * REPLY_BUFFERS


class Task(NamedTuple):
    """A request for one batch. Tickets count up, and are not used again in a later epoch."""

    ticket: int
    epoch: int
    indices: Any


class Exhausted:
    """The reply of a worker whose iterable dataset has ended."""


@dataclass(frozen=True)
class Address:
    """What a worker needs to find a channel."""

    endpoint: str
    container: str
    device: torch.device


def connect(endpoint: str | None) -> libstage.Session:
    """Open a session that does not spin, since a spinning wait would take a CPU from a worker."""
    return libstage.open(endpoint, spin=False)


class Host:
    """A loader's server, started at first use. A copy of the loader gets its own."""

    def __init__(self) -> None:
        self._sessions: dict[int, libstage.Session] = {}
        self._channels = 0

    def __reduce__(self) -> tuple[type["Host"], tuple[()]]:
        return Host, ()

    @property
    def session(self) -> libstage.Session:
        pid = os.getpid()
        if pid not in self._sessions:
            self._sessions = {pid: connect(None)}
        return self._sessions[pid]

    def new_address(self, device: torch.device) -> Address:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._channels += 1
        return Address(self.session.endpoint, f"loader-{self._channels}", device)


class TrainerEnd:
    """Creates a channel's maps, sends tasks and takes replies."""

    def __init__(self, host: Host, device: torch.device, workers: int, capacity: int) -> None:
        self.address = host.new_address(device)
        self.session = host.session
        self._maps: dict[str, libstage.Map] = {}
        self._storages = self._create("storages", ["uint8"], device=str(self.address.device))
        fields = ["uint8", "int64", *["uint8"] * REPLY_BUFFERS]
        self._replies = self._create("replies", fields, ordered=True, capacity=capacity)
        self._tasks = [self._create(f"tasks-{i}", ["uint8"]) for i in range(workers)]

    def _create(self, name: str, dtypes: list[str], **options: Any) -> libstage.Map:
        name = f"{self.address.container}/{name}"
        self._maps[name] = self.session.map(name, dtypes=dtypes, **options)
        return self._maps[name]

    def send(self, worker: int, task: Task) -> None:
        self._tasks[worker].put(None, np.frombuffer(pickle.dumps(tuple(task)), np.uint8))

    def forget_tasks(self, worker: int) -> None:
        self._tasks[worker].clear()

    def has_reply(self, ticket: int) -> bool:
        try:
            self._replies.get(ticket, timeout=0)
        except (libstage.Timeout, libstage.WriterDied):
            return False
        return True

    def take(self, ticket: int | None, timeout: float) -> tuple[int, Any]:
        """Pop a ticket's reply, or with None the earliest that is there."""
        if ticket is None:
            return self._replies.popitem(timeout=timeout)
        return ticket, self._replies.pop(ticket, timeout=timeout)

    def open(self, reply: Any) -> Any:
        """Rebuild what a reply carries."""
        skeleton, keys, *buffers = reply
        buffers = [each for each in buffers if len(each)]
        if len(keys):
            buffers += [each for _, (each,) in self._storages.pop_many(keys.tolist(), timeout=0)]
        return unpack(skeleton, buffers, self.address.device)

    def sweep(self) -> None:
        """Free the storages of unopened replies, and those that dead workers left."""
        self._storages.clear()

    def close(self) -> None:
        """Remove the maps, which frees what they hold and tells the workers to exit."""
        for name, handle in reversed(self._maps.items()):
            self.session.remove(name)
            handle.close()
        self._maps.clear()


class WorkerEnd:
    """Takes tasks and sends replies. It makes no CUDA call, whatever the device."""

    def __init__(self, session: libstage.Session, address: Address, watched: bool) -> None:
        self.packer = Packer(session, address.device)
        self._room = REPLY_BUFFERS if address.device.type == "cpu" else 0
        self._storages = session.map(f"{address.container}/storages")
        self._replies = session.map(f"{address.container}/replies", watched=watched)

    def reply(self, ticket: int, value: Any) -> None:
        skeleton, buffers = self.packer.pack(value)
        first, rest = buffers[: self._room], buffers[self._room :]
        keys = self._storages.put_many((None, each) for each in rest) if rest else []
        fields = [skeleton, np.array(keys, np.int64), *first, *_UNUSED[len(first) :]]
        # A dead worker's last reply may have landed after its task was given to this one.
        with contextlib.suppress(libstage.AlreadyExists):
            self._replies.put(ticket, fields)


def receive_tasks(session: libstage.Session, address: Address, worker: int) -> Iterator[Task]:
    """Yield a worker's tasks, until the channel's removal raises."""
    tasks = session.map(f"{address.container}/tasks-{worker}")
    while True:
        _, (pickled,) = tasks.popitem()
        yield Task(*pickle.loads(pickled))
