"""However a reader or a writer ends while its server is stopped, no tuple is lost."""

import asyncio
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import libstage
import libstage.aio
from waiting import PATIENCE, until

pytestmark = pytest.mark.parametrize("reconnect", [False, True])

OPEN = """
import libstage, multiprocessing, multiprocessing.util, sys
s = libstage.open(sys.argv[1], reconnect=sys.argv[2] == "True", grace=0.02, peer_timeout={})
"""
READER = """
import atexit
atexit.register(print, flush=True)
m = s.map("m")
m.pop_many([*range(8), -1])
"""
CLOSER = """
import signal
m = s.map("m")
signal.signal(signal.SIGUSR1, lambda *_: (m.close(), s.close()))
try:
    m.pop_many([*range(8), -1])
except libstage.Closed as closed:
    print(*(key for key, _ in closed.partial), flush=True)
"""
WRITER = """
def write():
    m = s.map("m", posted=True, watched=True)
    print(flush=True)
    ours.recv()
    for key in range(8):
        m.put(key, key)
    multiprocessing.util.Finalize(None, print, kwargs={"flush": True}, exitpriority=0)

ours, theirs = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=write).start()
theirs.send(input())
"""


@pytest.fixture
def watcher(server, network_module):
    with libstage.open(server.endpoint) as session:
        yield session.map("m", ["int64"])
        session.remove("m")


def start(script, server, reconnect, peer_timeout=PATIENCE):
    command = sys.executable, "-c", OPEN.format(peer_timeout) + script, server.endpoint
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([*command, str(reconnect)], text=True, **pipes)


def fill_for_reader(watcher, count, size):
    """Return once a `pop_many` of these keys and of an absent one has them all."""
    until(lambda: watcher.stats()["parked_reads"] == count + 1)
    watcher.put_many((key, np.full(size, key)) for key in range(count))
    until(lambda: watcher.size() == 0)


def assert_all_there(watcher, count):
    items = watcher.pop_many(range(count), timeout=PATIENCE)
    assert all((value == key).all() for key, (value,) in items)
    assert watcher.size() == 0


def test_ctrl_c_ends_a_reader_that_never_closes(server, watcher, reconnect):
    with start(READER, server, reconnect) as reader:
        fill_for_reader(watcher, 8, 2500)
        with server.stopped():
            reader.send_signal(signal.SIGINT)
            reader.stdout.readline()
            if not reconnect:
                reader.wait()
        assert reader.wait() == -signal.SIGINT
    assert_all_there(watcher, 8)


def test_a_handler_closes_the_handle_and_then_the_session(server, watcher, reconnect):
    with start(CLOSER, server, reconnect) as reader:
        fill_for_reader(watcher, 8, 2500)
        with server.stopped():
            reader.send_signal(signal.SIGUSR1)
            kept = [int(key) for key in reader.stdout.readline().split()]
        assert reader.wait() == 0
    watcher.put_many((key, key) for key in kept)
    assert_all_there(watcher, 8)


def test_a_read_after_one_that_gave_up_finds_the_last_key(server, watcher, reconnect):
    async def main():
        with libstage.open(server.endpoint, reconnect=reconnect, grace=0.02) as s:
            m = libstage.aio.Map(s.map("m"))
            await m.size()
            with server.stopped():
                with pytest.raises(libstage.Timeout):
                    await m.popitem(timeout=0.01)
                second = asyncio.ensure_future(m.popitem())
                with pytest.raises(libstage.Timeout):
                    await m.get(2, timeout=0.01)
            assert (await second)[0] == 1

    watcher.put(1, 1)
    watcher.finish()
    asyncio.run(main())


def test_a_child_of_multiprocessing_drops_its_watched_handle(server, watcher, reconnect):
    with start(WRITER, server, reconnect) as writer:
        writer.stdout.readline()
        with server.stopped():
            print(file=writer.stdin, flush=True)
            writer.stdout.readline()
        assert writer.wait() == 0
    assert watcher.size() == 8


def nr_in_hand(reader):
    frame = sys._current_frames()[reader.ident]
    while frame.f_code.co_name != "pop_many":
        frame = frame.f_back
    return len(frame.f_locals["call"].outcomes)


# The last are more than the rings' argument areas hold.
@pytest.mark.parametrize(("count", "size"), [(8, 2500), (120, 500)])
def test_a_close_under_another_threads_pop_many(server, watcher, reconnect, count, size):
    s = libstage.open(server.endpoint, reconnect=reconnect, grace=0.02, peer_timeout=PATIENCE)
    m, partial = s.map("m"), []

    def read():
        with pytest.raises(libstage.Closed) as closed:
            m.pop_many([*range(count), -1])
        partial.append(list(closed.value.partial))

    reader = threading.Thread(target=read)
    reader.start()
    fill_for_reader(watcher, count, size)
    until(lambda: nr_in_hand(reader) == count)
    with server.stopped():
        s.close()
        reader.join()
    assert partial == [[]]
    assert_all_there(watcher, count)
