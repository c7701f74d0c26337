"""Sessions that outlast their server's restart, and cuts of their link."""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import aio
from waiting import PATIENCE, free_port, serving, until, until_parked

HOST = (
    "import libstage, sys; s = libstage.open(sys.argv[1], listen=True); print(flush=True); input()"
)
LARGE = np.arange(50_000)

pytestmark = pytest.mark.usefixtures("network_module")


@pytest.fixture
def endpoint(tmp_path):
    return str(tmp_path / "socket")


@contextlib.contextmanager
def hosted(endpoint):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST, endpoint], **pipes) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def test_a_wait_outlasts_a_restart(endpoint):
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        with hosted(endpoint):
            session = stack.enter_context(libstage.open(endpoint, reconnect=True))
            m = session.map("m", ["int64"], capacity=5)
            m.put(1, LARGE)
            (in_hand,) = m.pop(1)
            waiting = pool.submit(m.pop, 2, timeout=PATIENCE)
            until_parked(m)
        with pytest.raises(libstage.Timeout):
            m.pop(3, timeout=0.02)
        with pytest.raises(libstage.Timeout) as late:
            m.put(3, LARGE, timeout=0.02)
        assert not isinstance(late.value, libstage.Unanswered)
        with hosted(endpoint):
            m.put(2, in_hand)
            assert (waiting.result()[0] == LARGE).all()
            assert (m.size(), m.stats()["capacity"]) == (0, 5)


def test_awaits_outlast_a_restart(endpoint):
    async def main():
        with hosted(endpoint):
            session = aio.Session(libstage.open(endpoint, reconnect=True))
            m = await session.map("m", ["int64"])
            waiting = asyncio.ensure_future(m.pop(1))
            cancelled = asyncio.ensure_future(m.pop(2))
            await m.put(0, 0)
        cancelled.cancel()
        putting = asyncio.gather(m.put(1, LARGE), m.put(2, 2))
        with pytest.raises(libstage.Timeout):
            await m.pop(3, timeout=0.02)
        with hosted(endpoint):
            await putting
            assert ((await waiting)[0] == LARGE).all()
            assert await m.popitem() == (2, (2,))
            await session.close()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_an_unpickled_handle_reconnects_too(endpoint):
    with hosted(endpoint), libstage.open(endpoint, reconnect=True) as session:
        m = pickle.loads(pickle.dumps(session.map("m", ["int64"])))
        m.put(1, 1)
    with hosted(endpoint), m.session:
        m.put(2, 2)
        assert m.size() == 1


def cancel_a_read_that_has_its_tuple(endpoint, pipe):
    async def main():
        session = libstage.open(endpoint, reconnect=True, grace=0.02, peer_timeout=PATIENCE)
        m = await aio.Session(session).map("m")
        reading = asyncio.ensure_future(m.pop(1))
        await m.size()
        # The loop is held up from here on, so the tuple arrives and is not taken.
        m.sync.put(1, LARGE)
        until(lambda: m.sync.size() == 0)
        pipe.send("arrived")
        pipe.recv()
        reading.cancel()
        await asyncio.wait([reading])
        session.close()

    asyncio.run(main())
    multiprocessing.util.Finalize(None, pipe.send, ("ending",), exitpriority=0)


def test_a_child_of_multiprocessing_sends_its_tuple_back_before_it_ends(endpoint):
    ours, theirs = multiprocessing.Pipe()
    with hosted(endpoint) as server, libstage.open(endpoint) as session:
        m = session.map("m", ["int64"])
        child = multiprocessing.get_context("fork").Process(
            target=cancel_a_read_that_has_its_tuple, args=(endpoint, theirs)
        )
        child.start()
        theirs.close()
        assert ours.recv() == "arrived"
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        ours.send("stopped")
        assert ours.recv() == "ending"
        server.send_signal(signal.SIGCONT)
        child.join()
        assert (m.pop(1, timeout=0)[0] == LARGE).all()


class Forward:
    """A port forward on loopback, whose connections can be cut."""

    def __init__(self, url):
        self.target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tls://127.0.0.1:{self.listener.getsockname()[1]}"
        self.answers = True
        """While this is false, the server's bytes are dropped and no connection is made."""
        self.delay = threading.Lock()
        """While it is held, the server's bytes wait."""
        self.sockets = []
        self.threads = []
        self.accepting = threading.Thread(target=self._accept)
        self.accepting.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                if not self.answers:
                    client.close()
                    continue
                ends = client, socket.create_connection(self.target)
                self.sockets += ends
                for source, sink in ends, ends[::-1]:
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    args = source, sink, source is client
                    self.threads.append(threading.Thread(target=self._pass_on, args=args))
                    self.threads[-1].start()

    def _pass_on(self, source, sink, is_client):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with contextlib.nullcontext() if is_client else self.delay:
                    if is_client or self.answers:
                        sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        for sock in self.sockets.copy():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.accepting.join()
        self.cut()
        for thread in self.threads:
            thread.join()
        for sock in self.listener, *self.sockets:
            sock.close()


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("the secret of this test")
    return tmp_path / "secret"


@pytest.mark.parametrize("many", [False, True])
def test_a_put_that_a_saved_server_could_not_answer_is_not_repeated(endpoint, secret, many):
    url = f"tls://127.0.0.1:{free_port()}"
    options = "-e", endpoint, "--state", secret.with_name("state")
    options += "--listen", url, "--secret-file", secret
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        forward = stack.enter_context(contextlib.closing(Forward(url)))
        with serving(*options), libstage.open(endpoint) as near:
            far = stack.enter_context(
                libstage.open(forward.url, secret_file=secret, reconnect=True)
            )
            m = far.map("m", ["int64"])
            forward.answers = False
            putting = pool.submit(m.put_many, [(None, 7)]) if many else pool.submit(m.put, None, 7)
            until(near.map("m").size)
            forward.cut()
        with serving(*options):
            forward.answers = True
            assert isinstance(putting.exception(), libstage.Unanswered)
            assert not many or putting.exception().unanswered == [0]
            assert m.size() == 1


@pytest.mark.parametrize("how", ["popitem", "pop_batch"])
def test_a_stream_waits_for_a_pop_whose_reader_is_away(secret, how):
    def error_of(m):
        with pytest.raises((libstage.Finished, libstage.Timeout)) as raised:
            m.popitem(timeout=0)
        return raised.type

    with (
        ThreadPoolExecutor() as pool,
        libstage.open(listen="tls://127.0.0.1:0", secret_file=secret) as host,
        contextlib.closing(Forward(host.listening)) as forward,
        libstage.open(forward.url, secret_file=secret, reconnect=True) as far,
    ):
        maps = [host.map(name, ["int64"]) for name in ("popped", "idle")]
        reads = [getattr(far.map(m.name), how) for m in maps]
        popping, _ = (pool.submit(read, *[1] * ("_" in how), timeout=PATIENCE) for read in reads)
        for m in maps:
            until_parked(m)
        forward.answers = False
        maps[0].put(1, 7)
        forward.cut()
        until_parked(maps[1], 0)
        for m in maps:
            m.finish()
        assert [error_of(m) for m in maps] == [libstage.Timeout, libstage.Finished]
        forward.answers = True
        assert popping.result()[0] == 1
        with pytest.raises(libstage.Finished):
            maps[0].popitem(timeout=PATIENCE)


@pytest.mark.parametrize("reconnect", [False, True])
@pytest.mark.parametrize("how", ["popitem", "pop_batch"])
def test_a_stream_waits_for_a_pop_whose_answer_came_too_late(secret, how, reconnect):
    async def main(m):
        read = functools.partial(getattr(m, how), *[1] * ("_" in how))
        assert (await read())[0] == 0
        with forward.delay:
            first = asyncio.create_task(read())
            await asyncio.to_thread(until, lambda: near.size() == 0)
            first.cancel()
            await asyncio.wait([first])
            again = asyncio.create_task(read(timeout=PATIENCE))
            await asyncio.to_thread(until_parked, near)
        assert (await again)[0] == 1

    with (
        libstage.open(listen="tls://127.0.0.1:0", secret_file=secret) as host,
        contextlib.closing(Forward(host.listening)) as forward,
        libstage.open(forward.url, secret_file=secret, reconnect=reconnect) as far,
    ):
        near = host.map("m", ["int64"])
        near.put_many([(0, 0), (1, 7)])
        near.finish()
        asyncio.run(main(aio.Map(far.map("m"))))


def test_cuts_neither_lose_nor_repeat(secret):
    options = {"secret_file": secret, "reconnect": True}
    count, seen = 150, []

    def produce():
        with libstage.open(forward.url, **options) as session:
            m = session.map("m")
            for item in range(count):
                m.put(None, np.full(1 + item % 3 * 2000, item))
            m.finish()

    async def consume():
        async with aio.Session(libstage.open(forward.url, **options)) as session:
            async for _, (values,) in await session.map("m"):
                seen.append(values[-1])

    def await_items(goal):
        until(lambda: len(seen) >= goal or any(job.done() and job.result() for job in jobs))

    with (
        libstage.open(listen="tls://127.0.0.1:0", secret_file=secret) as host,
        contextlib.closing(Forward(host.listening)) as forward,
        ThreadPoolExecutor() as pool,
    ):
        m = host.map("m", ["int64"], capacity=4)
        jobs = pool.submit(produce), pool.submit(asyncio.run, consume())
        try:
            for goal in range(1, count, 6):
                await_items(goal)
                forward.cut()
            for job in jobs:
                job.result(PATIENCE)
        finally:
            m.abort("the test is over")
    assert seen == list(range(count))
    assert len(forward.sockets) > 4
