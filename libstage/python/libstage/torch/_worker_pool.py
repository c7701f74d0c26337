"""The trainer's side of its workers: their processes, and the tasks that they still owe."""

import math
import signal
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

import libstage

from . import _worker
from ._channel import POLL_SECONDS, Pipe, Task, TrainerEnd
from ._replies import Receiver, Reply

# How long workers have to finish their current batch at a shutdown.
GRACE_SECONDS = 5.0
# How often a worker is replaced without delivering anything in between.
MAX_RESTARTS = 3


def start_process(process: BaseProcess) -> None:
    if sys.version_info < (3, 12):
        process.start()
        return
    # The library's threads hold nothing that a child needs, but Python warns of any thread.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        process.start()


def has_ended(process: BaseProcess, timeout: float = 0) -> bool:
    """Ask the sentinel too, since a process that other code has reaped never gets an exit code."""
    if process.exitcode is not None:
        return True
    if not connection.wait([process.sentinel], timeout):
        return False
    process.join(POLL_SECONDS)
    return True


def death_of(worker: int, process: BaseProcess, addition: str) -> RuntimeError:
    """Word a death as PyTorch does: in general, and caused by what its signal handler says."""
    status, who = process.exitcode, f"DataLoader worker (pid {process.pid})"
    if status is None:
        how, cause = "an unknown status", f"{who} exited unexpectedly"
    elif status >= 0:
        how, cause = f"exit status {status}", f"{who} exited unexpectedly with exit code {status}."
    else:
        name = signal.strsignal(-status)
        how, cause = f"signal {-status} ({name})", f"{who} is killed by signal: {name}. "
    error = RuntimeError(
        f"DataLoader worker (pid(s) {process.pid}) exited unexpectedly: "
        f"worker {worker} ended with {how}{addition}"
    )
    # An actor of Ray's has no status to speak of, but Ray says why it has ended.
    error.__cause__ = getattr(process, "failure", None) or RuntimeError(cause)
    return error


class WorkerPool:
    """Worker processes, which answer every task that they are given."""

    def __init__(
        self,
        job: _worker.Job,
        channel: TrainerEnd,
        context: Any,
        make_receiver: Callable[[Pipe], Receiver],
    ) -> None:
        self.channel = channel
        self.processes: list[BaseProcess] = []
        self.pending: dict[int, tuple[int, int]] = {}  # queue and number by ticket, oldest first
        self.arrived: dict[int, Reply] = {}  # for some of those
        self.restarts = 0
        self.ended = False
        self._death: tuple[int, BaseProcess, str] | None = None
        # The dataset may refer to the iterator, whose end is what shuts these workers down.
        self._restart_job = job if job.restart else None
        self._context = context
        self._next_ticket = 0
        self._checked_at = time.monotonic()
        self._fruitless = [0] * job.num_workers
        self.receiver = Receiver(channel.replies)
        try:
            for worker in range(job.num_workers):
                self.processes.append(self._start(job, worker))
            self.receiver = make_receiver(channel.replies)
        except BaseException:
            self.shut_down()
            raise

    def _start(self, job: _worker.Job, worker: int) -> BaseProcess:
        args = (job, self.channel.address, worker)
        process: BaseProcess = self._context.Process(target=_worker.main, args=args, daemon=True)
        start_process(process)
        return process

    @property
    def closed(self) -> bool:
        """Say whether it has been shut down, for another reason than a worker's death."""
        return self.ended and self._death is None

    def load_of(self, queue: int) -> int:
        return sum(owner == queue for owner, _ in self.pending.values())

    def assign(self, queue: int, epoch: int, number: int, seed: int | None, index: Any) -> None:
        task = Task(self._next_ticket, epoch, number, seed, index)
        self._next_ticket += 1
        try:
            self.channel.send(queue, task)
        except libstage.Error:
            if not self.ended:
                raise
        else:
            self.pending[task.ticket] = queue, number

    def take(self, in_order: bool) -> tuple[int, Reply] | None:
        """Take the oldest task's reply, or any, with its number, if that has arrived."""
        ticket = next(iter(self.pending if in_order else self.arrived), None)
        if ticket is None or ticket not in self.arrived:
            return None
        return self.pending.pop(ticket)[1], self.arrived.pop(ticket)

    def receive(self, timeout: float, waiting: Callable[[], None]) -> Reply:
        """Wait until one more reply has arrived, and meanwhile call `waiting` now and then."""
        deadline = time.monotonic() + (timeout or math.inf)
        while (left := deadline - time.monotonic()) > 0:
            try:
                # A death ends the wait at once, unless the worker had yet to connect.
                reply = self.receiver.get(min(left, POLL_SECONDS))
            except libstage.WriterDied as death:
                # The exit status comes a moment after the connection closes.
                for process in self.processes:
                    if process.pid == death.pid:
                        has_ended(process, POLL_SECONDS)
            except libstage.Timeout:
                waiting()
            else:
                ticket, worker = reply.header.ticket, reply.header.worker
                if reply.unreadable and has_ended(self.processes[worker], POLL_SECONDS):
                    self._check_processes()
                # A worker that dies just after replying leaves its task to be answered twice.
                if ticket not in self.pending or ticket in self.arrived:
                    continue
                self.arrived[ticket] = reply
                self._fruitless[worker] = 0
                # The other workers' replies could hide a death for long.
                if time.monotonic() > self._checked_at + POLL_SECONDS:
                    self._check_processes()
                return reply
            self._check_processes()
        raise RuntimeError(f"DataLoader timed out after {timeout:g} seconds")

    def _check_processes(self) -> None:
        self._checked_at = time.monotonic()
        for worker, process in enumerate(self.processes):
            if not has_ended(process) or self.ended:
                continue
            if self._restart_job and self._fruitless[worker] < MAX_RESTARTS:
                # The task that it had leased is back in its queue.
                self._fruitless[worker] += 1
                self.restarts += 1
                self.processes[worker] = self._start(self._restart_job, worker)
                continue
            gave_up = f", after {MAX_RESTARTS} restarts that delivered nothing"
            self._death = worker, process, gave_up if self._restart_job else ""
            self.shut_down(at_once=True)
            self.raise_any_death()

    def raise_any_death(self) -> None:
        if self._death is not None:
            raise death_of(*self._death)

    def shut_down(self, at_once: bool = False) -> None:
        """End the workers and free the batches that were not delivered."""
        if self.ended:
            return
        self.ended = True
        self.pending.clear()
        self.arrived.clear()
        deadline = time.monotonic() + (0 if at_once else GRACE_SECONDS)
        try:
            self.channel.remove()
            self.receiver.join()
            self.channel.close()
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in self.processes:
                if not has_ended(process):
                    process.kill()
                    process.join()
