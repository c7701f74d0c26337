"""A server that several trainers share, in a process of its own so that it outlives any of them.

The first to ask for an endpoint forks that process. Each member holds a lease on its seat, which
the server takes back however the member ends. The process exits when no seat is held.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
import urllib.parse
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import libstage

from ._channel import POLL_SECONDS, encode
from ._host import clean_up_after, connect, host
from ._packing import unpack
from ._worker_pool import start_process

# How long a new process has to start its server, and its founder to take a seat.
START_SECONDS = 30.0


class Members:
    """The service's view of those who have joined it."""

    def __init__(self, session: libstage.Session) -> None:
        self.session = session
        self.joined = 0
        self.messages: dict[int, list[Any]] = {}  # unread ones, by the seat of each present member
        self._began = time.monotonic()
        self._seats = session.map("seats", ["uint8"])
        self._inbox = session.map("inbox", ["uint8"])

    def update(self, timeout: float = POLL_SECONDS) -> bool:
        """Wait for a message, forget those who have left, and say whether to go on."""
        with contextlib.suppress(libstage.Timeout):
            for _, (pickled,) in self._inbox.pop_many(64, timeout=timeout):
                seat, message = unpack(pickled)
                if message is None:
                    self.messages[seat] = []
                    self.joined += 1
                elif seat in self.messages:
                    self.messages[seat].append(message)
        for seat in list(self.messages):
            # A key cannot be read while it is leased.
            with contextlib.suppress(libstage.Timeout):
                self._seats.pop(seat, timeout=0)
                del self.messages[seat]
        if not self.joined:
            return time.monotonic() < self._began + START_SECONDS
        return bool(self.messages) or self._seats.stats()["leased_keys"] > 0


Serve = Callable[[Members], None]


def _let_go_of_descriptors(kept: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {kept}:
        os.dup2(null, fd)


def _detach(endpoint: str, terms: Any, serve: Serve, bare: bool, founder: Connection) -> None:
    """Become the service, and tell the founder why that failed, or None."""
    # The second fork keeps the founder's exit from waiting for this process, or ending it.
    if os.fork():
        os._exit(0)
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        try:
            if bare:
                _let_go_of_descriptors(founder.fileno())
            members = Members(host(endpoint))
            members.session.map("terms", ["uint8"]).put(0, encode(terms))
        except Exception as error:
            # Of several candidates, one wins the endpoint.
            founder.send(None if isinstance(error, libstage.AlreadyExists) else str(error))
            return
        # The founder may have died, and the others still want the service.
        with founder, contextlib.suppress(BrokenPipeError):
            founder.send(None)
        serve(members)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _found(endpoint: str, terms: Any, serve: Serve, bare: bool) -> None:
    """Fork a service, and wait until it or a rival has the endpoint."""
    fork = multiprocessing.get_context("fork")
    reader, writer = fork.Pipe(duplex=False)
    with reader:
        with writer:
            process = fork.Process(target=_detach, args=(endpoint, terms, serve, bare, writer))
            start_process(process)
        process.join()
        try:
            failure = reader.recv() if reader.poll(START_SECONDS) else "it does not answer"
        except EOFError:
            failure = "its process has died"
    if failure is not None:
        raise RuntimeError(f"cannot start the service {endpoint}: {failure}")


class Seat:
    """Membership of a service, until it is closed or collected or the process ends."""

    def __init__(self, kind: str, name: str, terms: Any, serve: Serve, bare: bool = False) -> None:
        """Join the service, or first start one that calls `serve`.

        All members must give equal `terms`. A `bare` service runs none of the trainer's code, and
        so does not keep its pipes and sockets open.
        """
        # A slash would make the endpoint a path or an address.
        endpoint = f"loader-{kind}-{urllib.parse.quote(name, safe='')}"
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                self._join(connect(endpoint), terms)
                return
            except (libstage.Disconnected, libstage.Timeout):
                # There is none, or its last member has just left.
                if time.monotonic() > deadline:
                    raise
            _found(endpoint, terms, serve, bare)

    def _join(self, session: libstage.Session, terms: Any) -> None:
        with contextlib.ExitStack() as undo:
            undo.enter_context(session)
            agreed = unpack(session.map("terms", wait=True).get(0)[0])
            if agreed != terms:
                raise ValueError(f"{session.endpoint} is in use with {agreed}, not {terms}")
            self.session, self._inbox = session, session.map("inbox")
            seats = session.map("seats")
            self.number = seats.put(None, encode(None))
            held = [session, seats, seats.lease(self.number)]
            self.tell(None)
            self.close = clean_up_after(self, lambda: held[0].close())  # type: ignore[attr-defined]
            undo.pop_all()

    def tell(self, message: Any) -> None:
        self._inbox.put(None, encode((self.number, message)))
