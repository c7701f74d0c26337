"""A loader's workers as actors. To the loader, each looks like a process."""

import concurrent.futures
import contextlib
import dataclasses
import operator
import os
import signal
import weakref
from typing import Any

import ray
import ray.cloudpickle

import libstage

from ._nodes import NodeSession, Site, new_secret, serve

# By process and node: the server of all this process's loaders that have such workers.
_servers: dict[tuple[int, str], tuple[libstage.Session, Site]] = {}


@dataclasses.dataclass(frozen=True, init=False)
class Workers:
    """For `libstage.torch.DataLoader(..., schedule="dynamic", workers=Workers(count))`.

    `options` are those of a Ray actor. By default each reserves one CPU, and they are spread over
    the nodes. One that dies is replaced, and another makes its batch.
    """

    count: int
    options: dict[str, Any] = dataclasses.field(hash=False)

    def __init__(self, count: int, **options: Any) -> None:
        if operator.index(count) < 1:
            raise libstage.InvalidArgument(f"a loader needs at least one worker, not {count}")
        vars(self).update(count=operator.index(count), options=options)

    def _launcher(self) -> tuple["_Launcher", libstage.Session]:
        """Give what stands for a multiprocessing context, and the server for the batches."""
        if not ray.is_initialized():
            raise libstage.InvalidArgument("call ray.init() before using a loader with Workers")
        key = os.getpid(), ray.get_runtime_context().get_node_id()
        if key not in _servers:
            _servers.setdefault(key, serve(new_secret(), spin=False))
        session, site = _servers[key]
        return _Launcher(site, self.options), session


class LoaderWorker:
    def run(self, job: bytes, address: Any, worker: int, site: Site) -> None:
        from libstage.torch import _worker

        with contextlib.suppress(libstage.NotFound, libstage.Removed):
            session = NodeSession(site, spin=False)
            _worker.serve(ray.cloudpickle.loads(job), address, worker, session)


class _Launcher:
    def __init__(self, site: Site, options: dict[str, Any]) -> None:
        self._site = site
        defaults = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        self._actor = ray.remote(LoaderWorker).options(**defaults | options | {"max_restarts": 0})
        self._job: Any = None

    def Process(self, target: object, args: tuple[Any, ...], daemon: bool) -> "_Process":
        job, address, worker = args
        if self._job is None:
            # As bytes, since Ray would make the dataset's arrays read-only.
            self._job = ray.put(ray.cloudpickle.dumps(job))
        actor = self._actor.remote()
        return _Process(actor, actor.run.remote(self._job, address, worker, self._site).future())


class _Process:
    """As much of `multiprocessing.Process` as the loader uses. Ray has started it already."""

    pid = None

    def __init__(self, actor: Any, outcome: "concurrent.futures.Future[None]") -> None:
        self._actor = actor
        self._outcome = outcome
        self._killed = False
        # The loader never waits on it: it looks at `exitcode` ten times a second.
        self.sentinel = os.eventfd(0)
        weakref.finalize(self, os.close, self.sentinel).atexit = False

    def start(self) -> None:
        pass

    @property
    def failure(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    @property
    def exitcode(self) -> int | None:
        if self._outcome.done():
            return int(self.failure is not None)
        return -signal.SIGKILL if self._killed else None

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        """The loader joins only at its end. An actor may be waiting for a CPU, so it is killed."""
        self.kill()

    def kill(self) -> None:
        if not self._killed and ray.is_initialized():
            ray.kill(self._actor)
        self._killed = True
