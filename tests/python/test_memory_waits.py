"""A wait for pool memory is one request, which whatever ends a wait can end."""

import asyncio
import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import _core, aio
from waiting import PATIENCE, Server, serving, until

LIMIT = 1 << 20
VALUES = [np.full(LIMIT // 4 + 1, 1, "uint8"), np.full(3, 2, "uint8"), np.full(5000, 3, "uint8")]
MANNERS = ["blocking", "posted", "awaited", "awaited, posted"]


@pytest.fixture
def host():
    with libstage.open(pool_limit=LIMIT) as session:
        yield session


@contextlib.contextmanager
def waiting_put(session, manner):
    """Give a put that waits for memory, its map, and a list to clear so as to make room."""

    def put():
        if "awaited" in manner:
            return asyncio.run(aio.Map(m).put(7, VALUES, wait=True))
        return m.put(7, VALUES, wait=True)

    hog = [session.empty(LIMIT * 7 // 8, "uint8")]
    with ThreadPoolExecutor(1) as thread, libstage.open(session.endpoint, grace=0.01) as client:
        m = client.map("m", ["uint8"] * 3, posted="posted" in manner)
        future = thread.submit(put)
        until(session.waits)
        yield future, m, hog


@pytest.mark.parametrize("manner", MANNERS)
def test_the_request_keeps_its_place_while_the_server_is_stopped(manner):
    server = Server(pool_limit=LIMIT)
    with contextlib.closing(server), libstage.open(server.endpoint) as session:
        with waiting_put(session, manner) as (put, _, hog):
            with server.stopped(), pytest.raises(TimeoutError) as caught:
                put.result(2 * _core.SLICE / 1e9)
            assert caught.type is TimeoutError and session.waits()[0]["age"] > _core.SLICE
            hog.clear()
            assert put.result(PATIENCE) == 7
        popped = session.map("m").pop(7, timeout=0)
        assert all(map(np.array_equal, popped, VALUES))
        assert all(array.flags.writeable for array in popped)


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize(
    ("end", "error"), [("abort", libstage.Aborted), ("close", libstage.Closed)]
)
def test_the_end_of_the_map_or_the_handle_ends_the_wait(host, manner, end, error):
    with waiting_put(host, manner) as (put, m, _):
        getattr(m, end)()
        assert type(put.exception(PATIENCE)) is error
        until(lambda: not host.waits())


def test_a_handler_may_close_the_session_whose_call_it_interrupts(host):
    hog = host.empty(LIMIT * 7 // 8, "uint8")
    before = signal.signal(signal.SIGUSR1, lambda *_: host.close())
    sender = threading.Thread(
        target=lambda: (until(host.waits), signal.raise_signal(signal.SIGUSR1))
    )
    sender.start()
    with pytest.raises(libstage.Closed):
        host.empty(hog.size, "uint8", wait=True)
    sender.join()
    signal.signal(signal.SIGUSR1, before)


def test_many_tasks_wait_and_those_that_are_cancelled_store_nothing(host):
    async def main():
        m = aio.Map(host.map("m", ["uint8"] * 3))
        hog = host.empty(LIMIT * 7 // 8, "uint8")
        puts = [asyncio.create_task(m.put(key, VALUES, wait=True)) for key in range(80)]
        await asyncio.to_thread(until, host.waits)
        for put in puts[::8]:
            put.cancel()
        del hog
        keys = [(await m.popitem(timeout=PATIENCE))[0] for _ in range(70)]
        assert sorted(keys) == [key for key in range(80) if key % 8]
        await asyncio.wait(puts)
        assert await m.size() == 0

    asyncio.run(main())


@pytest.mark.parametrize("manner", MANNERS)
def test_a_put_past_a_quota_does_not_wait(tmp_path, manner):
    async def awaited():
        await aio.Map(m).put(7, VALUES, wait=True, timeout=PATIENCE)
        await aio.Map(m).flush()

    endpoint = tmp_path / "socket"
    with serving("-e", endpoint, "--quota", "team=64K"), libstage.open(endpoint) as session:
        m = session.map("team/m", ["uint8"] * 3, posted="posted" in manner)
        with pytest.raises(libstage.OutOfMemory, match="quota"):
            if "awaited" in manner:
                asyncio.run(awaited())
            else:
                m.put(7, VALUES, wait=True)
                m.flush()
        assert session.quotas()[0]["refusals"] == 1
