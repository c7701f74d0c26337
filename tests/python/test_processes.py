"""Handles and memory across processes."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import libstage
from sides import LOOPBACK, NET_MODULE
from waiting import PATIENCE, until


def look_twice(data, answers):
    (view,) = data.pop(0)
    answers.put(0, int(view.sum()))
    data.pop(1)
    answers.put(1, int(view.sum()))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_another_process_sees_the_same_memory(session, numbers, method):
    data = session.map("data", ["int64"])
    child = multiprocessing.get_context(method).Process(
        target=look_twice, args=(data, numbers), daemon=True
    )
    child.start()
    block = session.empty(5000, "int64")
    block[:] = 1
    data.put(0, block)
    assert numbers.pop(0, timeout=PATIENCE) == (5000,)
    block[:] = 2
    data.put(1, 0)
    assert numbers.pop(1, timeout=PATIENCE) == (10000,)
    child.join()
    assert child.exitcode == 0


def test_a_forked_child_leaves_its_parents_things_alone(session, numbers):
    numbers.put(0, np.arange(1000))
    held = [numbers.pop(0), session.empty(1000, "int8")]

    def tidy_up():
        held.clear()
        numbers.close()
        session.close()

    child = multiprocessing.get_context("fork").Process(target=tidy_up)
    child.start()
    child.join()
    numbers.put(1, np.zeros(1000, "int64"))
    assert (child.exitcode, held[0][0].sum()) == (0, 499500)


def test_a_pickled_handle_refuses_another_map_of_its_name(session, numbers):
    copy = pickle.loads(pickle.dumps(numbers))
    session.remove("numbers")
    session.map("numbers", ["float32"])
    with pytest.raises(libstage.Removed):
        copy.size()


def run_writer(session, code):
    opening = f"libstage.open({session.endpoint!r}).map('numbers', watched=True)"
    script = f"import os, libstage; m = {opening}; {code}"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as writer:
        return writer.pid


FAILURES = [
    "os.kill(os.getpid(), 9)",
    "1 / 0",
    "\nwith m.session: 1 / 0",
    "\nwith m: raise KeyboardInterrupt",
    "\nwith m.session, m: raise SystemExit(3)",
    "import atexit; atexit.register(m.session.close); 1 / 0",
]


@pytest.mark.parametrize("end", FAILURES)
def test_the_death_of_a_watched_writer(session, numbers, end):
    pid = run_writer(session, end)
    with pytest.raises(libstage.WriterDied) as caught:
        numbers.popitem(timeout=PATIENCE)
    assert caught.value.pid == pickle.loads(pickle.dumps(caught.value)).pid == pid


@pytest.mark.parametrize("end", ["m.close()", "\nwith m.session: raise SystemExit(0)"])
def test_a_watched_writer_that_closes_is_no_death(session, numbers, end):
    run_writer(session, end)
    until(lambda: session.stats()["clients"] == 1)
    with pytest.raises(libstage.Timeout):
        numbers.popitem(timeout=0)


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t * 3)]


def footprint():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    gc.collect()
    references = sum(map(sys.getrefcount, (None, True, False, np.dtype("float32"))))
    return np.array([sys.getallocatedblocks(), references, mallinfo().in_use[0] // 32])


def test_100000_rounds_leak_nothing(session):
    handle = session.map("m", ["float32", "int64"])
    small = np.arange(3)

    def rounds(count):
        for key in range(count):
            handle.put(key, [session.empty(300, "float32"), small])
            handle.pop(key)

    def exact():
        return len(os.listdir("/proc/self/fd")), sys.getrefcount(small), sys.getrefcount(handle)

    rounds(1000)
    before, counts = footprint(), exact()
    rounds(100_000)
    assert (footprint() - before < 5000).all()
    assert np.less_equal(exact(), counts).all()
    until(lambda: session.pools()[0]["buffers"] == 0)


OVER_THE_NETWORK = """
import asyncio, multiprocessing, pickle, sys
import numpy as np
import libstage, libstage.aio

with libstage.open(listen="ucx://127.0.0.1:0", secret_file=sys.argv[1]) as host:
    local = host.map("m", ["int64", "int64"])
    with libstage.open(host.listening, secret_file=sys.argv[1], peer_timeout=60) as guest:
        remote = pickle.loads(pickle.dumps(guest.map("m")))
        remote.put(1, [np.arange(5000), 7])
        (y,) = asyncio.run(libstage.aio.Map(remote).pop(1, [1]))
        print(y, remote.pop(1, [0])[0].sum(), local.size())
        child = multiprocessing.get_context("fork").Process(target=remote.put, args=(2, [8, 9]))
        child.start()
        print(*remote.pop(2), repr(guest.devices()[0]["endpoint"]))
        child.join()
        remote.session.close()
"""


@pytest.mark.skipif(not NET_MODULE.exists(), reason="the network module is not built")
def test_over_the_network(tmp_path):
    secret = tmp_path / "secret"
    secret.touch(0o600)
    secret.write_text(os.urandom(16).hex())
    output = subprocess.check_output(
        [sys.executable, "-c", OVER_THE_NETWORK, secret],
        env={**os.environ, **LOOPBACK, "STAGE_NET_MODULE": str(NET_MODULE)},
        timeout=PATIENCE,
    )
    assert output == b"7 12497500 0\n8 9 ''\n"


@pytest.mark.parametrize("closed", [True, False])
def test_an_array_does_not_keep_its_session(session, closed):
    data = session.map("data", ["int64"])
    data.put(0, np.arange(5000))
    descriptors = len(os.listdir("/proc/self/fd"))
    clients = session.stats()["clients"]
    other = libstage.open(session.endpoint)
    (array,) = other.map("data").pop(0)
    if closed:
        other.close()
    del other
    gc.collect()
    until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
    assert session.stats()["clients"] == clients
    data.put(1, np.zeros(5000, "int64"))
    assert array.tolist() == list(range(5000))


def test_a_forked_child_keeps_the_arrays_that_it_inherited(session):
    fork = multiprocessing.get_context("fork")
    arrays, go = [session.empty(5000, "int64")], fork.Event()
    arrays[0][:] = 7
    child = fork.Process(
        target=lambda: sys.exit(not (go.wait(PATIENCE) and (arrays[0] == 7).all()))
    )
    child.start()
    arrays.clear()
    for _ in range(10):
        session.empty(5000, "int64")[:] = 0
    go.set()
    child.join()
    assert child.exitcode == 0


def test_a_childs_first_call_need_not_wait(numbers):
    fork = multiprocessing.get_context("fork")
    for key in range(10):
        child = fork.Process(target=numbers.put, args=(key, key), kwargs={"timeout": 0})
        child.start()
        child.join()
    assert numbers.size() == 10
