"""Posted puts keep their order, report late errors, and lose nothing that was flushed."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import libstage
from libstage import aio
from sides import SIDES, opened
from waiting import PATIENCE, Server, until, until_parked

WINDOW = 256
SOON = 0.01
LARGE = np.arange(5000)


@pytest.fixture(params=SIDES)
def anywhere(request, tmp_path, monkeypatch):
    with opened(request.param, tmp_path, monkeypatch) as session:
        yield session


def drain(m):
    return [(key, int(t[0].flat[0])) for key, t in (m.popitem() for _ in range(m.size()))]


def test_puts_keep_their_order_and_no_later_call_passes_them(anywhere):
    m, expected = anywhere.map("m", ["int64"], posted=True), []
    for key in range(3 * WINDOW, 0, -1):
        value = [[key], np.full(key, key)[::-1], np.full(key, key)][key % 3]
        assert m.put(key, [value]) == key
        expected.append((key, key))
        if key % 100 == 0:
            assert m.get(key, timeout=0)[0][0] == key
        if key % 100 == 50:
            m.put_many([(-key, 0)])
            expected.append((-key, 0))
    assert drain(m) == expected


def test_an_ack_does_not_pass_the_put_before_it(anywhere):
    m, other = anywhere.map("m", ["int64"], posted=True), anywhere.map("m")
    m.put(0, 0)
    for key in range(50):
        with m.lease(key):
            m.put(key + 1, 0)
        assert other.get(key + 1, timeout=0) == (0,)


# An awaited batch is not posted.
blocking = pytest.mark.parametrize("anywhere", SIDES[::2], indirect=True)


@blocking
def test_batches_keep_their_order_with_each_other_and_with_puts(anywhere):
    def produce():
        for first in range(0, 400, 40):
            rows = [np.full(key % 5 * 50 + 1, key) for key in range(first, first + 38)]
            assert m.put_batch(range(first, first + 20), [rows[:20]])[0] == first
            m.put_batch(range(first + 20, first + 38), [rows[20:]])
            for key in first + 38, first + 39:
                m.put(key, key) if first % 80 else m.put_many([(key, key)])
        m.finish()

    m = anywhere.map("m", ["int64"], capacity=7, posted=3)
    producer = threading.Thread(target=produce)
    producer.start()
    popped = [(key, t[0].flat[0]) for key, t in anywhere.map("m").items(None, timeout=PATIENCE)]
    producer.join()
    assert popped == [(key, key) for key in range(400)]


@blocking
@pytest.mark.parametrize("end", ["finish", "close"])
def test_an_end_stores_all_rows_of_the_batches_that_wait(anywhere, end):
    m = anywhere.map("m", ["int64"], capacity=2, writers=2, posted=3)
    for first in 0, 3000, 6000:
        assert m.put_batch(None, np.arange(first, first + 3000)) is None
    with pytest.raises(libstage.Timeout):
        m.put_batch(None, np.arange(3), timeout=SOON)
    getattr(m, end)()
    keys, (values,) = anywhere.map("m").pop_batch(10000, timeout=0)
    assert keys.tolist() == values.tolist() == list(range(9000))


@blocking
@pytest.mark.parametrize("keys", [[5, 1, 2], [1, 2, 5, 3]])
def test_the_late_error_of_a_batch_names_the_row_that_failed(anywhere, keys):
    m = anywhere.map("m", ["int64"], posted=True)
    m.put(5, 5)
    m.put_batch(keys, np.array(keys))
    with pytest.raises(libstage.AlreadyExists, match=f"after {keys.index(5)} of its") as raised:
        m.flush()
    assert (raised.value.late, raised.value.key) == (True, 5)
    assert drain(m) == [(key, key) for key in [5, *keys[: keys.index(5)]]]


def test_a_number_sets_the_window(session):
    m = pickle.loads(pickle.dumps(session.map("m", ["int64"], capacity=1, posted=2)))
    for key in range(3):
        m.put(key, key)
    with pytest.raises(libstage.Timeout):
        m.put(3, 3, timeout=SOON)
    for window in -1, WINDOW + 1:
        with pytest.raises(libstage.InvalidArgument, match="window"):
            session.map("m", posted=window)


def test_appends_give_no_key(anywhere):
    m = anywhere.map("m", ["int64"], posted=True)
    assert [m.put(None, value) for value in (5, [LARGE], 7)] == [None] * 3
    m.flush()
    assert drain(anywhere.map("m")) == [(0, 5), (1, 0), (2, 7)]


def test_each_late_error_is_raised_once_with_its_key(anywhere):
    m = anywhere.map("m", ["int64"], posted=True)
    m.put_many([(key, key) for key in (1, 2, 3)])
    for key, tell in (1, m.flush), (2, lambda: m.put(9, 9, wait=True)), (3, m.finish):
        m.put(key, 0)
        assert m.size() == 3
        with pytest.raises(libstage.AlreadyExists, match=f"posted put of key {key}") as raised:
            tell()
        assert (raised.value.late, raised.value.key) == (True, key)
        m.flush()
    with pytest.raises(libstage.DTypeError) as raised:
        m.put(4, 0.5)
    assert not raised.value.late and drain(m) == [(1, 1), (2, 2), (3, 3)]


def test_a_full_window_waits(anywhere):
    m = anywhere.map("m", ["int64"], capacity=1, posted=True)
    for key in range(WINDOW + 1):
        m.put(key, key)
    for timeout in 0, SOON:
        with pytest.raises(libstage.Timeout):
            m.put(-1, 0, timeout=timeout)
        with pytest.raises(libstage.Timeout):
            m.flush(timeout=timeout)
    assert [m.popitem()[0] for _ in range(WINDOW + 1)] == list(range(WINDOW + 1))
    m.flush(timeout=PATIENCE)
    assert m.size() == 0


@pytest.mark.parametrize("end", ["finish", "close"])
def test_an_end_stores_what_waits_for_room(anywhere, end):
    m = anywhere.map("m", ["int64"], capacity=2, posted=True)
    for key in range(10):
        m.put(key, key)
    getattr(m, end)()
    assert drain(anywhere.map("m")) == [(key, key) for key in range(10)]


@pytest.mark.parametrize("closer", ["handle", "session"])
def test_a_close_raises_late_errors(session, numbers, closer):
    client = libstage.open(session.endpoint)
    m = client.map("numbers", posted=True)
    numbers.put_many([(1, 1), (2, 2)])
    with pytest.raises(libstage.AlreadyExists) as raised, client if closer == "session" else m:
        m.put(1, 0)
    assert raised.value.key == 1
    with pytest.raises(libstage.Closed):
        m.put(3, 3)
    with pytest.raises(ZeroDivisionError), session.map("numbers", posted=True) as m:
        m.put(2, 0)
        raise ZeroDivisionError


def test_a_handle_that_is_dropped_reports_its_late_error(session, numbers, monkeypatch):
    told = []
    monkeypatch.setattr(sys, "unraisablehook", lambda what: told.append(what.exc_value.key))
    numbers.put(1, 1)
    session.map("numbers", posted=True).put(1, 0)
    assert told == [1]


def test_concurrent_tasks_keep_their_order(session):
    async def main():
        async with await aio.open(session.endpoint) as client:
            m = await client.map("m", ["int64"], capacity=4, posted=True)
            values = [np.full(1 + key % 5 * 100, key) for key in range(3 * WINDOW)]
            puts = asyncio.gather(*(m.put(None, value) for value in values))
            popped = [(await m.popitem(timeout=PATIENCE))[1][0] for _ in values]
            await puts
            assert [array[0] for array in popped] == list(range(len(values)))
            assert all(array.flags.writeable for array in popped)

    asyncio.run(main())


def test_a_close_or_a_signal_ends_a_wait_for_the_window(session):
    m = session.map("m", ["int64"], capacity=1, posted=True)
    for key in range(WINDOW + 1):
        m.put(key, key)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for wait in m.flush, lambda: m.put(-1, 0):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, SOON)
            wait()
    signal.signal(signal.SIGALRM, before)
    closer = threading.Timer(SOON, m.close)
    closer.start()
    # The close makes room, so the put may get in before the handle has closed.
    with contextlib.suppress(libstage.Closed):
        m.put(WINDOW + 1, 0)
        assert session.map("m").pop(WINDOW + 1, timeout=PATIENCE) == (0,)
    closer.join()
    assert session.map("m").size() == WINDOW + 1


def test_a_handler_may_finish_the_map_whose_window_its_call_waits_for(session):
    m = session.map("m", ["int64"], capacity=1, posted=True)
    for key in range(WINDOW + 1):
        m.put(key, key)
    before = signal.signal(signal.SIGALRM, lambda *_: m.finish())
    signal.setitimer(signal.ITIMER_REAL, SOON)
    m.flush()
    signal.signal(signal.SIGALRM, before)
    assert len(list(m)) == WINDOW + 1


def post_ten(m):
    assert m.posted
    for key in range(10):
        m.put(key, key)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_flushes_as_it_ends(session, method):
    m = session.map("m", ["int64"], capacity=2, posted=True)
    child = multiprocessing.get_context(method).Process(target=post_ten, args=(m,))
    child.start()
    child.join()
    assert child.exitcode == 0 and drain(m) == [(key, key) for key in range(10)]


def producer(session, script, **pipes):
    start = f"import libstage, os; m = libstage.open({session.endpoint!r}).map('m', posted=True)"
    command = [sys.executable, "-c", f"{start}\nfor key in range(10): m.put(key, key)\n{script}"]
    return subprocess.Popen(command, text=True, stderr=subprocess.PIPE, **pipes)


def test_an_exit_flushes_and_says_what_failed(session):
    m = session.map("m", ["int64"], capacity=2)
    with producer(session, "m.put(0, 5)") as child:
        assert "posted put of key 0" in child.stderr.read()
    assert drain(m) == [(key, key) for key in range(10)]


def test_a_producer_that_is_killed_loses_nothing_that_it_flushed(session):
    m = session.map("m", ["int64"], capacity=10)
    with producer(session, "m.flush(); m.put(10, 0); m.size(); os.kill(os.getpid(), 9)") as child:
        assert child.wait() == -signal.SIGKILL
    until_parked(m, 0)
    assert drain(m) == [(key, key) for key in range(10)]


def test_the_puts_of_a_stopped_producer_go_on(session):
    m = session.map("m", ["int64"], capacity=2)
    with producer(session, f"os.kill(os.getpid(), {int(signal.SIGSTOP)}); m.flush()") as child:
        os.waitpid(child.pid, os.WUNTRACED)
        keys = [m.popitem(timeout=PATIENCE)[0] for _ in range(10)]
        child.send_signal(signal.SIGCONT)
        assert (child.wait(), keys) == (0, list(range(10)))


@pytest.fixture(params=["blocking", "awaited"])
def far(request):
    """A server in another process, a handle that posts to it, and how to make that one's calls."""
    with contextlib.closing(Server()) as server, asyncio.Runner() as runner:
        session = libstage.open(server.endpoint, grace=0.05, peer_timeout=1)
        m = session.map("m", ["int64"], posted=True)
        awaited = request.param == "awaited"
        yield server, aio.Map(m) if awaited else m, runner.run if awaited else lambda done: done
        with contextlib.suppress(libstage.Disconnected):
            session.close()


def test_a_stopped_server_takes_the_puts_when_it_runs_again(far):
    server, m, finish = far
    with server.stopped():
        for key in range(WINDOW):
            finish(m.put(key, key))
        for call in lambda: m.put(-1, 0, timeout=SOON), lambda: m.flush(timeout=SOON):
            with pytest.raises(libstage.Timeout):
                finish(call())
    finish(m.flush())
    assert drain(getattr(m, "sync", m)) == [(key, key) for key in range(WINDOW)]


def test_a_close_says_that_the_server_is_silent(far):
    server, m, finish = far
    with server.stopped():
        finish(m.put(7, 7))
        with pytest.raises(libstage.Unanswered, match="posted puts"):
            finish(m.close())
    with libstage.open(server.endpoint) as other:
        until(lambda: 7 in other.map("m"))


def test_a_server_that_is_killed_leaves_an_error_with_the_first_key_in_doubt(far):
    server, m, finish = far
    finish(m.put(6, 6))
    finish(m.flush())
    with server.stopped():
        for key in 7, 8:
            finish(m.put(key, key))
        server.process.kill()
    with pytest.raises(libstage.Disconnected, match="2 posted puts") as raised:
        finish(m.flush())
    assert raised.value.key == 7


def test_a_copy_posts_too(session):
    assert pickle.loads(pickle.dumps(session.map("m", ["int64"], posted=True))).posted
    assert not session.map("m").posted
    session.map("m").flush()
