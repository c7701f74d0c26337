"""The maps between a trainer and its workers.

tasks-N   A queue of work for worker N, or under the dynamic schedule one for all.
replies   A queue of packed batches. Each has a pickled header with the keys of its storages, its
          skeleton, and on the host its first few buffers, which saves most batches an exchange.
storages  The other buffers, on the loader's device.

Each tensor has a buffer of its own, so that keeping a batch's labels does not keep its images.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

import libstage

from ._gpu import DeviceBuffers
from ._host import host, unique_name
from ._packing import CPU, Bytes, Packer, Parcel, unpack

# How often a wait looks up, to see whether the other side is still there.
POLL_SECONDS = 0.1
REPLY_BUFFERS = 3
_UNUSED = [np.empty(0, np.uint8)] * REPLY_BUFFERS
_PLAIN_INDICES = {int, type(None)}


def encode(value: Any) -> Bytes:
    """Pack a value that holds no tensor."""
    return np.frombuffer(pickle.dumps(value), np.uint8)


class Task(NamedTuple):
    """A request for one batch. Tickets count up, and are not used again in a later epoch."""

    ticket: int
    epoch: int
    number: int  # within the epoch
    pipe_seed: int | None  # for a DataPipe's shuffles
    indices: Any


class Header(NamedTuple):
    """What a worker says about a reply."""

    ticket: int
    worker: int
    seconds: float  # that the task took
    exhausted: bool  # the worker's iterable dataset has ended, so there is no batch
    state: dict[str, Any]  # what has changed in the worker's position


@dataclass(frozen=True)
class Address:
    """What a worker needs to find a channel."""

    endpoint: str
    container: str
    device: torch.device


class Pipe:
    """A queue of parcels, each with a header."""

    def __init__(
        self, session: libstage.Session, container: str, device: torch.device, watched: bool = False
    ) -> None:
        self._on_host = device == CPU
        self._storages = session.map(f"{container}/storages")
        self._replies = session.map(f"{container}/replies", watched=watched)

    @classmethod
    def create(
        cls, session: libstage.Session, container: str, device: torch.device, capacity: int = 0
    ) -> "Pipe":
        fields = ["uint8"] * (2 + REPLY_BUFFERS)
        session.map(f"{container}/storages", ["uint8"], device=str(device)).close()
        session.map(f"{container}/replies", fields, capacity=capacity).close()
        return cls(session, container, device)

    def put(self, header: Any, parcel: Parcel, stalled: Callable[[], None] | None = None) -> None:
        """Send a parcel. While the queue is full, `stalled` is called now and then.

        Only the server's host may give one: another's put that times out may have been stored.
        """
        room = REPLY_BUFFERS if self._on_host else 0
        first, rest = parcel.buffers[:room], parcel.buffers[room:]
        keys = self._storages.put_many((None, each) for each in rest) if rest else []
        fields = [encode((header, keys)), parcel.skeleton, *first, *_UNUSED[len(first) :]]
        while stalled is not None:
            with contextlib.suppress(libstage.Timeout):
                self._replies.put(None, fields, timeout=POLL_SECONDS)
                return
            stalled()
        self._replies.put(None, fields)

    def get(self, timeout: float | None) -> tuple[Any, Parcel]:
        _, (pickled, skeleton, *first) = self._replies.popitem(timeout=timeout)
        header, keys = unpack(pickled)
        buffers = [each for each in first if len(each)]
        if keys:
            buffers += [each for _, (each,) in self._storages.pop_many(keys)]
        return header, Parcel(skeleton, buffers if self._on_host else DeviceBuffers(buffers))

    def close(self) -> None:
        self._replies.close()
        self._storages.close()


class TrainerEnd:
    """Creates a channel's maps, sends tasks and takes replies."""

    def __init__(
        self,
        device: torch.device,
        queues: int,
        handles: bool = False,
        session: libstage.Session | None = None,
    ) -> None:
        self.session = session = session or host()
        self.address = Address(session.endpoint, unique_name("loader"), device)
        container = self.address.container
        self.replies = Pipe.create(session, container, device)
        self._tasks = [session.map(f"{container}/tasks-{i}", ["uint8"]) for i in range(queues)]
        self._packer = Packer(None, handles=handles)

    def send(self, queue: int, task: Task) -> None:
        indices = task.indices if type(task.indices) is list else [task.indices]
        plain = _PLAIN_INDICES.issuperset(map(type, indices))
        packed = encode(tuple(task)) if plain else self._packer.pack(tuple(task)).skeleton
        self._tasks[queue].put(None, packed)

    def remove(self) -> None:
        """Remove the maps, which frees what they hold and tells the workers to exit."""
        self.session.remove_container(self.address.container)

    def close(self) -> None:
        self.replies.close()
        for each in self._tasks:
            each.close()


def receive_tasks(
    session: libstage.Session, address: Address, queue: int, leased: bool
) -> Iterator[Task]:
    """Yield a queue's tasks, until the channel's removal raises.

    If `leased`, a task goes back to the queue should the worker die before it asks for the next.
    """
    tasks = session.map(f"{address.container}/tasks-{queue}")
    while True:
        with tasks.lease() if leased else contextlib.nullcontext(tasks.popitem()) as (_, fields):
            yield Task(*unpack(fields[0]))
