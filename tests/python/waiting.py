"""Waiting for a state, with a deadline that only a broken test meets."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

from trees import STAGECTL

PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def until_parked(handle, count=1):
    def parked():
        stats = handle.stats()
        return stats["parked_reads"] + stats["parked_puts"]

    until(lambda: parked() == count)


@contextlib.contextmanager
def ctrl_c_once_waiting(main_thread=True):
    """Send SIGINT soon after the block has begun to wait, and never before.

    The sender needs the GIL, which it cannot ask for, so it gets that from a call that waits.
    """

    def send():
        begun.wait()
        time.sleep(0.02)
        target = threading.main_thread() if main_thread else threading.current_thread()
        signal.pthread_kill(target.ident, signal.SIGINT)

    begun, interval = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(10 * PATIENCE)
    try:
        threading.Thread(target=send).start()
        begun.set()
        yield
    finally:
        sys.setswitchinterval(interval)


class Server:
    """A server in a process of its own, which can be stopped."""

    def __init__(self, **options):
        script = f"import libstage; s = libstage.open(**{options})"
        script += "; print(s.endpoint, flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", script], **pipes)
        self.endpoint = self.process.stdout.readline().strip()

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.process.kill()
        self.process.communicate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(*options):
    with subprocess.Popen(
        [STAGECTL, "serve", "--no-spin", *options], stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline().startswith(b"ready:")
            yield server
        finally:
            server.terminate()
    assert server.returncode == 0
