"""Waits against threads, signals and closes."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import _core
from waiting import PATIENCE, until, until_parked

WAITS = {
    "get": lambda m: m.get(1),
    "pop": lambda m: m.pop(1),
    "lease": lambda m: m.lease(1),
    "pop_many": lambda m: m.pop_many([1]),
    "pop_batch": lambda m: m.pop_batch(9, linger=PATIENCE),
    "lease_many": lambda m: m.lease_many(9, linger=PATIENCE),
    "latest": lambda m: m.latest(after=0),
    "put_batch": lambda m: m.put_batch([2], [[2]]),
    "put": lambda m: m.put(2, 2),
    "put of an array": lambda m: m.put(2, np.arange(2)),
    "map": lambda m: m.session.map("absent", wait=True),
}


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture(params=["hosted", "connected"])
def full(request, session):
    """A handle on the map "full", whose one slot holds key 0."""
    made = session.map("full", ["int64"], capacity=1)
    made.put(0, 0)
    with libstage.open(session.endpoint) as client:
        yield made if request.param == "hosted" else client.map("full")


@pytest.fixture
def on_interrupt():
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, before)


def interrupt_when_parked(session, threads, main_thread=True):
    def send():
        until(session.waits)
        target = threading.main_thread() if main_thread else threading.current_thread()
        signal.pthread_kill(target.ident, signal.SIGINT)

    return threads.submit(send)


@pytest.mark.parametrize("main_thread", [True, False])
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(session, full, threads, on_interrupt, wait, main_thread):
    on_interrupt(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        interrupt_when_parked(session, threads, main_thread)
        WAITS[wait](full)
    until(lambda: not session.waits())
    assert full.size() == 1


def test_ctrl_c_on_another_thread_ends_the_wait_for_a_server(session, on_interrupt):
    def interrupt():
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    on_interrupt(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, interrupt).start()
        libstage.open(session.endpoint + "-absent", wait=True)


@pytest.mark.parametrize("what", ["handle", "session"])
def test_a_handler_may_close_what_the_wait_uses(session, full, threads, on_interrupt, what):
    on_interrupt(lambda *_: (full if what == "handle" else full.session).close())
    interrupt_when_parked(session, threads)
    with pytest.raises(libstage.Closed):
        full.pop(1)


def test_a_handler_that_returns_leaves_the_wait_in_place(session, full, threads, on_interrupt):
    on_interrupt(lambda *_: full.put(1, len(session.waits())))
    interrupt_when_parked(session, threads)
    assert full.pop(1) == (1,)


@pytest.mark.parametrize("then", ["read", "close"])
@pytest.mark.parametrize("wait", ["pop", "pop_many", "lease"])
def test_ctrl_c_as_the_tuple_arrives(session, full, threads, on_interrupt, wait, then):
    other = session.map("full")

    def handler(*_):
        other.put(1, 10)
        other.pop(0)
        raise KeyboardInterrupt

    on_interrupt(handler)
    with pytest.raises(KeyboardInterrupt):
        interrupt_when_parked(session, threads)
        WAITS[wait](full)
    if then == "close":
        full.close()
    assert (full if then == "read" else other).popitem(timeout=PATIENCE) == (1, (10,))
    assert other.size() == 0


def lease_in_a_block(m):
    with m.lease(timeout=0) as lease:
        pass
    return [(lease.key, lease.values)] * lease.deliveries


def leases_in_a_block(m):
    with m.lease_many(2) as leases:
        pass
    first, second = leases
    return [(first.key, first.values), (second.key, second.values)] * first.deliveries


def rows_of_a_batch(m):
    keys, (column,) = m.pop_batch(2)
    return [(keys[0], (column[0],)), (keys[1], (column[1],))]


def pop_key_by_key(m):
    """As from a server of 0.1.0."""
    limit, _core.MAX_BATCH = _core.MAX_BATCH, 0
    try:
        return m.pop_many(2)
    finally:
        _core.MAX_BATCH = limit


READS = {
    "popitem": lambda m: [m.popitem(timeout=0)],
    "pop": lambda m: [(0, m.pop(0))],
    "pop of fields": lambda m: [(0, m.pop(0, [0]))],
    "iteration": lambda m: first_of(m),
    "pop_many of a count": lambda m: m.pop_many(2),
    "pop_many key by key": pop_key_by_key,
    "pop_many of keys": lambda m: m.pop_many([0, 1]),
    "lease": lease_in_a_block,
    "lease_many": leases_in_a_block,
    "pop_batch": rows_of_a_batch,
}


def first_of(m):
    for item in m:
        return [item]


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize(
    "read, dtype",
    [
        each
        for each in itertools.product(READS, ["int64", "string"])
        if each != ("pop_batch", "string")
    ],
)
def test_an_interrupt_anywhere_in_a_read_takes_nothing(session, read, dtype, connected):
    """Python runs a signal's handler when a function begins, and when one in C returns."""
    value = 5 if dtype == "int64" else b"5"
    made, tracebacks = session.map("m", [dtype], capacity=2), []
    with libstage.open(session.endpoint) as client:
        m = client.map("m") if connected else made
        for point in itertools.count():
            events = itertools.count()

            def interrupt(frame, event, arg, events=events, point=point):
                inside = event == "call" or frame.f_code.co_filename != __file__
                if event in ("call", "c_return") and inside and next(events) == point:
                    raise KeyboardInterrupt

            made.reset()
            made.put_many([(0, value), (1, value)])
            made.finish()
            gc.disable()
            sys.setprofile(interrupt)
            try:
                items = READS[read](m)
                sys.setprofile(None)
                break
            except KeyboardInterrupt as error:
                tracebacks.append(error)  # as a notebook keeps them
            finally:
                gc.enable()
            until(lambda: (made.size(), made.stats()["leased_keys"]) == (2, 0))
            with made.lease(timeout=0) as lease:
                assert (lease.key, lease.values, lease.deliveries) == (0, (value,), 1)
    assert point > 1 and items == [(key, (value,)) for key in range(len(items))]
    assert made.size() == 2 - len(items)


def test_a_dropped_lease_is_offered_again(full):
    key, _ = full.lease()
    assert full.lease(key, timeout=PATIENCE).deliveries == 2
    lease = full.lease(key, timeout=PATIENCE)
    full.close()
    del lease
    assert full.session.map("full").pop(key, timeout=PATIENCE) == (0,)


@pytest.mark.parametrize("wait", WAITS)
def test_closing_a_session_ends_its_waits(session, full, threads, wait):
    waiting = threads.submit(WAITS[wait], full)
    until(session.waits)
    full.session.close()
    # Another thread serves a connected session, and may be slow to answer the cancel.
    in_doubt = wait.startswith("put") and full.session is not session
    assert type(waiting.exception(PATIENCE)) in [libstage.Closed] + [libstage.Unanswered] * in_doubt
    for call in (full.size, full.session.stats):
        with pytest.raises(libstage.Closed):
            call()


def test_closing_a_handle_ends_only_its_own_waits(full, threads):
    other = full.session.map("full")
    ended, served = threads.submit(full.pop, 1), threads.submit(other.pop, 1)
    until_parked(other, 2)
    full.close()
    other.put(1, 10)
    assert isinstance(ended.exception(PATIENCE), libstage.Closed)
    assert served.result(PATIENCE) == (10,)


def test_a_lease_outlives_its_handle(full):
    with full.lease(0):
        full.close()
    assert full.session.map("full").size() == 0


def test_a_close_among_busy_readers_loses_nothing(session, numbers, threads):
    def drain(handle, seen):
        with pytest.raises(libstage.Closed):
            while True:
                seen.append(handle.popitem()[0])

    for _ in range(10):
        numbers.put_many((key, key) for key in range(500))
        seen = []
        with libstage.open(session.endpoint) as client:
            handle = client.map("numbers")
            readers = [threads.submit(drain, handle, seen) for _ in range(4)]
            until(seen.copy)
        for reader in readers:
            reader.result(PATIENCE)
        # A tuple that was on its way is back once the server has seen the close.
        until(lambda: session.stats()["clients"] == 1)
        seen += [key for key, _ in numbers.pop_many(numbers.size())]
        assert sorted(seen) == list(range(500))


def test_a_handles_close_ends_busy_batches_with_closed(session, numbers, threads):
    def drain(handle, seen):
        with pytest.raises(libstage.Closed) as caught:
            while True:
                seen += [key for key, _ in handle.pop_many(3)]
        seen += [key for key, _ in caught.value.partial]

    with libstage.open(session.endpoint) as client:
        for _ in range(20):
            numbers.put_many((key, key) for key in range(400))
            seen = []
            with client.map("numbers") as handle:
                readers = [threads.submit(drain, handle, seen) for _ in range(3)]
                until(seen.copy)
            for reader in readers:
                reader.result(PATIENCE)
            while len(seen) < 400:
                seen += [key for key, _ in numbers.pop_many(400, timeout=PATIENCE)]
            assert sorted(seen) == list(range(400))


EXITING = """
import collections, itertools, sys, threading, libstage
s = libstage.open(*sys.argv[1:])
m = s.map("m", ["int8"], capacity=1, watched=True)
m.put(0, 0)
allocations = map(s.empty, itertools.repeat(1), itertools.repeat("int8"))
for call, *args in [(m.pop, 9), (m.put_many, [(1, 1)]), (collections.deque, allocations, 0)]:
    threading.Thread(target=call, args=args, daemon=True).start()
while len(s.waits()) < 2:
    pass
class Owner:
    def __init__(self, close): self.close = close
    def __del__(self): self.close()
owner = Owner(%s)
"""


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("close", ["m.close", "s.close", "int"])
def test_the_interpreter_exits_while_daemon_threads_wait(session, close, connected):
    command = [sys.executable, "-c", EXITING % close, *[session.endpoint] * connected]
    reader = session.map("m", ["int8"], capacity=1)
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")
    until(lambda: session.stats()["clients"] == 1)
    with pytest.raises(libstage.WriterDied if connected and close == "int" else libstage.Timeout):
        reader.pop(9, timeout=0)
