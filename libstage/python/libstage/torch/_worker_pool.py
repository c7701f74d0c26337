"""The trainer's side of its workers: their processes, and the tasks that they still owe."""

import math
import signal
import time
from multiprocessing.process import BaseProcess
from typing import Any

import libstage

from . import _worker
from ._channel import Task, TrainerEnd

# How often to check for a worker that died before it connected. Later deaths end a wait at once.
POLL_SECONDS = 0.1
# How long workers have to finish their current batch at a shutdown.
GRACE_SECONDS = 5.0
# How often a worker is replaced without delivering anything in between.
MAX_RESTARTS = 3


def describe_end(exitcode: int) -> str:
    if exitcode >= 0:
        return f"exit status {exitcode}"
    return f"signal {-exitcode} ({signal.strsignal(-exitcode)})"


class WorkerPool:
    """Worker processes, each of which answers every task that it is given, in order."""

    def __init__(self, job: _worker.Job, channel: TrainerEnd, context: Any, restart: bool) -> None:
        self.channel = channel
        self.pending: dict[int, tuple[int, Task]] = {}  # by ticket, oldest first
        self.failure: str | None = None
        self._job = job
        self._context = context
        self._restart = restart
        self._next_ticket = 0
        self._processes: dict[int, BaseProcess] = {}
        self._restarts = [0] * job.num_workers
        try:
            for worker in range(job.num_workers):
                self._start(worker)
        except BaseException:
            self.shut_down()
            raise

    def _start(self, worker: int) -> None:
        args = (self._job, self.channel.address, worker)
        process = self._context.Process(target=_worker.main, args=args, daemon=True)
        process.start()
        self._processes[worker] = process

    def tasks_of(self, worker: int) -> list[Task]:
        return [task for owner, task in self.pending.values() if owner == worker]

    def assign(self, worker: int, epoch: int, index: Any) -> None:
        task = Task(self._next_ticket, epoch, index)
        self._next_ticket += 1
        self.channel.send(worker, task)
        self.pending[task.ticket] = worker, task

    def collect(self, in_order: bool, timeout: float) -> tuple[int, Any]:
        """Wait for the oldest task's reply, or for any. Return its worker too."""
        deadline = time.monotonic() + (timeout or math.inf)
        wanted = next(iter(self.pending)) if in_order else None
        while (left := deadline - time.monotonic()) > 0:
            try:
                ticket, reply = self.channel.take(wanted, min(left, POLL_SECONDS))
            except libstage.WriterDied as death:
                self._await_exit(death.pid)
            except libstage.Timeout:
                pass
            else:
                # Around a restart, a task can be answered twice.
                if ticket not in self.pending:
                    continue
                worker, _ = self.pending.pop(ticket)
                self._restarts[worker] = 0
                return worker, reply
            self._check_processes()
        raise RuntimeError(f"DataLoader timed out after {timeout} seconds")

    def _await_exit(self, pid: int) -> None:
        """Wait briefly for a dead worker's exit status, which comes after its connection closes."""
        for process in self._processes.values():
            if process.pid == pid:
                process.join(POLL_SECONDS)

    def _check_processes(self) -> None:
        for worker, process in self._processes.items():
            if process.exitcode is None:
                continue
            if self._restart and self._restarts[worker] < MAX_RESTARTS:
                self._replace(worker)
                continue
            self.failure = (
                f"DataLoader worker {worker} (pid {process.pid}) exited unexpectedly "
                f"with {describe_end(process.exitcode)}"
            )
            if self._restart:
                self.failure += f", after {MAX_RESTARTS} restarts that delivered nothing"
            self.shut_down(at_once=True)
            raise RuntimeError(self.failure)

    def _replace(self, worker: int) -> None:
        self._restarts[worker] += 1
        self.channel.forget_tasks(worker)
        for task in self.tasks_of(worker):
            if not self.channel.has_reply(task.ticket):
                self.channel.send(worker, task)
        self._start(worker)

    def shut_down(self, at_once: bool = False) -> None:
        """End the workers and free the batches that were not delivered."""
        self.pending.clear()
        processes, self._processes = self._processes.values(), {}
        deadline = time.monotonic() + (0 if at_once else GRACE_SECONDS)
        try:
            self.channel.close()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                process.kill()
                process.join()
