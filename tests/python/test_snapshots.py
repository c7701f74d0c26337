"""Snapshots of maps in every state, and restarts of a server that keeps its state."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import aio
from trees import BUILD, SOURCE, STAGECTL
from waiting import PATIENCE, Server, free_port, serving, until, until_parked

VERSION_1 = SOURCE / "tests/snapshot/stored/version-1.stage"
DAY = 86400


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/snapshot"


def fill(s):
    """What the file of version 1 was saved from. It gives leases that are still open."""
    m = s.map("plain", ["int16", "string"], names=["n", "text"], capacity=9, writers=2)
    for key in 5, -3, 4, 9:
        m.put(key, (np.full(300 if key == 4 else 2, key, "int16"), f"key {key}"))
    m.put(None, (np.int16(0), "automatic"))
    m.put(None, (np.int16(1), "gone"))
    m.pop(1)
    m.put(7, {"text": "incomplete"})
    m.pop(9, ["text"])
    m.lease(-3).nack()
    m.lease(4).nack(delay=DAY)
    leases = [m.lease(5)]
    m.finish()

    m = s.map("team/ordered", ["uint8"], shapes=[(None,)], ordered=True, memory_limit=9999)
    for key in 0x5EC0D, 3, 12:
        m.put(key, np.arange(key % 7, dtype="uint8"))
    m.drop(below=10)

    groups = {"score": ["a"], "train": None}
    m = s.map("groups", ["int64", "int64"], names=["a", "b"], groups=groups, ttl=DAY)
    for key in range(4):
        m.put(key, {"a": key})
    m.put(8, {"b": 8})
    m.group("score").lease(2).ack({"b": 20})
    m.put(1, {"b": 10})
    m.group("train").pop(1)
    leases.append(m.group("score").lease(0))

    m = s.map("dead", ["int64"], max_deliveries=1, lease_timeout=DAY)
    for key, value in (1, 10), (2, 20), (1, 11):
        m.put(key, value)
        m.lease(key).nack()

    m = s.map("joined", ["int8", "int8"], join_timeout=DAY, capacity=3, overflow="drop_oldest")
    m.put(1, (1, 1))
    m.put(2, (2,), [1])
    m.finish()

    m = s.map("rows", ["float32"])
    m.put_batch(None, [np.arange(600, dtype="float32").reshape(3, 200)])

    s.map("aborted", ["bool"]).abort("out of data")
    return leases


def plain(values):
    return [None if value is None else np.asarray(value).tolist() for value in values]


def attempt(call, *args):
    try:
        return call(*args, timeout=0)
    except libstage.Error as error:
        return type(error).__name__, str(error)


def drain(m):
    """Take all that there is, noting the deliveries, and how it ends."""
    taken = []
    while not isinstance(lease := attempt(m.lease), tuple):
        taken.append((lease.key, lease.deliveries, plain(lease.values)))
        lease.ack()
    return [*taken, lease[0]]


def answers(m):
    """What a map without leases says to every kind of question, until it is empty."""
    views = [m.group(name) for name in m.groups or ()] or [m]
    views += [m.dead] if m.max_deliveries else []
    listed = [[{**e, "age": 0} for e in view.entries()] for view in (m, *views)]
    stats = {name: m.stats()[name] for name in ("state", "slots", "bytes", "finished_writers")}
    added = [attempt(m.put, key, (0,), [1]) for key in (*range(8), None)]
    return listed, stats, added, [drain(view) for view in views]


def test_version_1_still_opens(session):
    assert session.restore(VERSION_1) == {"maps": 7, "keys": 21, "bytes": VERSION_1.stat().st_size}
    check_filled(session, dead_deliveries=0)


@pytest.mark.parametrize("hosted", [True, False])
def test_every_state_comes_back(server, path, hosted):
    with libstage.open(None if hosted else server.endpoint) as s:
        leases = fill(s)
        saved = s.save(path)
        for stats in s.maps():
            s.remove(stats["name"])
        assert s.restore(path) == saved
        check_filled(s, dead_deliveries=1)
        del leases


def check_filled(s, dead_deliveries):
    m = s.map("plain", ["int16", "string"], names=["n", "text"], capacity=9, writers=2)
    m.put(7, {"n": np.int16(7)})
    assert m.put(None, (np.int16(2), "next")) == 2
    m.finish()
    assert drain(m) == [
        (5, 2, [[5, 5], b"key 5"]),
        (-3, 2, [[-3, -3], b"key -3"]),
        (4, 2, [[4] * 300, b"key 4"]),
        (9, 1, [[9, 9]]),
        (0, 1, [0, b"automatic"]),
        (7, 1, [7, b"incomplete"]),
        (2, 1, [2, b"next"]),
        "Finished",
    ]

    m = s.map("team/ordered", ["uint8"], shapes=[(None,)], ordered=True, memory_limit=9999)
    assert attempt(m.pop, 9)[0] == "Stale"
    assert m.latest()[0] == 0x5EC0D
    assert [item[0] for item in drain(m)[:-1]] == [12, 0x5EC0D]

    m = s.map("groups")
    assert (m.ttl, m.incomplete_size()) == (DAY, 3)
    assert drain(m.group("train")) == [(2, 1, [2, 20]), "Timeout"]
    assert drain(m.group("score")) == [(0, 2, [0]), (1, 1, [1]), (3, 1, [3]), "Timeout"]
    assert [entry["key"] for entry in m.entries()] == [0, 3, 8]

    m = s.map("dead")
    assert (m.max_deliveries, m.lease_timeout, m.size()) == (1, DAY, 0)
    nth = dead_deliveries + 1
    assert drain(m.dead) == [(1, nth, [10]), (2, nth, [20]), (1, nth, [11]), "Timeout"]

    m = s.map("joined")
    assert (m.join_timeout, m.overflow) == (DAY, "drop_oldest")
    assert drain(m) == [(1, 1, [1, 1]), (2, 1, [None, 2]), "Finished"]

    keys, (rows,) = s.map("rows").pop_batch(3)
    assert (keys.tolist(), rows.flags.writeable) == ([0, 1, 2], True)
    assert (rows.ravel() == np.arange(600)).all()

    with pytest.raises(libstage.Aborted, match="out of data"):
        s.map("aborted").popitem()


def random_map(s, dice):
    choices = {
        "ordered": True,
        "capacity": 5,
        "writers": 2,
        "ttl": 2 * DAY,
        "join_timeout": DAY,
        "lease_timeout": DAY,
        "max_deliveries": 2,
        "groups": {"first": [0], "second": [1], "both": None},
    }
    options = {name: value for name, value in choices.items() if dice.random() < 0.4}
    if "capacity" in options and dice.random() < 0.5:
        options["overflow"] = "drop_oldest"
    m = s.map("m", ["int64", "int64"], **options)
    views = [m.group(name) for name in m.groups or ()] or [m]
    for step in range(40):
        key, field, view = dice.randrange(8), dice.randrange(2), dice.choice(views)
        value, roll = np.full(dice.choice([1, 100]), step), dice.random()
        with contextlib.suppress(libstage.Error):
            if roll < 0.25:
                m.put(dice.choice([key, key, None]), (value, value), timeout=0)
            elif roll < 0.55:
                m.put(key, (value,), [field], timeout=0)
            elif roll < 0.8:
                view.lease(timeout=0).nack()
            elif roll < 0.96:
                view.pop(key, None if m.groups else [field], timeout=0)
            elif roll < 0.98:
                m.drop(below=key // 2)
            else:
                m.finish()
    return m


def test_random_maps_give_the_same_answers(session, path):
    with libstage.open() as other:
        for seed in range(60):
            m = random_map(session, random.Random(seed))
            session.save(path)
            other.restore(path)
            assert answers(other.map("m")) == answers(m), seed
            session.remove("m")
            other.remove("m")


def test_timers_go_on_after_a_restore(session, path):
    m = session.map("m", ["int8", "int8"], join_timeout=0.2)
    m.put(1, (1,), [0])
    before = m.entries()[0]["age"]
    session.save(path)
    m.reset()
    session.restore(path)
    assert m.entries()[0]["age"] >= before
    assert m.pop(1, timeout=PATIENCE) == (1, None)


def test_those_who_wait_are_served(session, path):
    description = {"dtypes": ["int64"], "groups": {"a": None, "b": None}}
    m = session.map("m", **description)
    for key in 30, 10, 20:
        m.put(key, key)
    m.group("a").pop(30)
    m.drop(below=5)
    session.map("other", ["int8"])
    session.save(path)
    description["groups"] = {"b": None, "a": None}
    with libstage.open() as s, ThreadPoolExecutor(4) as pool:
        m = s.map("m", **description)
        a, b = (pool.submit(m.group(name).popitem, timeout=PATIENCE) for name in "ab")
        stale = pool.submit(m.get, 1, timeout=PATIENCE)
        opening = pool.submit(s.map, "other", wait=True, timeout=PATIENCE)
        until_parked(m, 3)
        s.restore(path)
        assert (a.result()[0], b.result()[0], opening.result().name) == (10, 30, "other")
        assert isinstance(stale.exception(), libstage.Stale)


def test_refusals(session, numbers, path):
    numbers.put(1, 1)
    assert session.save(path, "numbers")["keys"] == 1
    with pytest.raises(libstage.AlreadyExists, match="in use"):
        session.restore(path)
    with pytest.raises(libstage.NotFound, match="no map"):
        session.save(path, ["numbers", "absent"])
    with pytest.raises(libstage.InvalidArgument, match="at least one"):
        session.save(path, [])
    with pytest.raises(TypeError):
        session.save(path, [1])
    with pytest.raises(ZeroDivisionError):
        session.save(path, progress=lambda done, total: 1 / 0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(libstage.InvalidArgument, match="cut off"):
        session.restore(path)


def test_awaiting(path):
    async def main():
        async with await aio.open() as s:
            m = await s.map("m", ["int64"])
            await m.put(1, 1)
            seen = []
            saved = await s.save(path, progress=lambda *report: seen.append(report))
            assert seen[-1] == (saved["bytes"], saved["bytes"])
            await m.clear()
            await s.restore(path)
            assert await m.pop(1) == (1,)

    asyncio.run(main())


def is_writing(pid, folder):
    """Whether the process has a snapshot open there that lacks its header, which comes last."""
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry.path).startswith(f"{folder}/"):
                with open(entry.path, "rb") as draft:
                    return draft.read(1) != b"\x89"
    return False


@contextlib.contextmanager
def saving_held_up(server, path, stderr):
    """Run `stagectl save`, with the server stopped in the middle of it."""
    pid, command = server.process.pid, [STAGECTL, "save", "-e", server.endpoint, path]
    # A save can be over before it is seen, and then another has to do.
    while True:
        path.write_bytes(b"the last file")
        client = subprocess.Popen(command, stderr=stderr)
        until(lambda client=client: is_writing(pid, path.parent) or client.poll() is not None)
        with server.stopped():
            caught = is_writing(pid, path.parent)
            if caught:
                yield client
        status = client.wait()
        if caught:
            return
        assert status == 0


@pytest.mark.parametrize("victim", ["client", "server"])
def test_a_kill_during_a_save_leaves_the_last_file(path, victim, tmp_path):
    with contextlib.closing(Server()) as server, libstage.open(server.endpoint) as s:
        m = s.map("m", ["uint8"])
        m.put(0, np.zeros(32 << 20, "uint8"))
        with (
            open(tmp_path / "errors", "w") as errors,
            saving_held_up(server, path, errors) as client,
        ):
            (server.process if victim == "server" else client).kill()
        message = (tmp_path / "errors").read_text()
        if victim == "server":
            assert (client.returncode, "has ended" in message) == (1, True)
        else:
            m.clear()
            until(lambda: s.pools()[0]["in_use"] == 0)
    assert path.read_bytes() == b"the last file"
    assert os.listdir(path.parent) == [path.name]


def test_a_terminal_sees_progress(server, path):
    terminal, screen = os.openpty()
    with libstage.open(server.endpoint) as s, open(terminal, "rb", buffering=0) as shown:
        s.map("large", ["uint8"]).put(0, np.zeros(32 << 20, "uint8"))
        with saving_held_up(server, path, stderr=screen):
            assert shown.read(8) == b"\rsaving:"
        s.remove("large")
    os.close(screen)


def test_a_silent_server_is_given_up(server, path):
    with libstage.open(server.endpoint, grace=0.01) as s, server.stopped():
        with pytest.raises(libstage.Timeout, match="does not answer"):
            s.save(path, timeout=0.01)
    assert not os.listdir(path.parent)


def test_another_host_is_told_where_to_save(path, secret):
    with (
        libstage.open(listen="tls://127.0.0.1:0", secret_file=secret) as host,
        libstage.open(host.listening, secret_file=secret) as s,
        pytest.raises(libstage.Error, match="on that host"),
    ):
        s.save(path)


@pytest.fixture
def secret(tmp_path, monkeypatch):
    module = BUILD / "libstage/.libs/libstage-net.so"
    if not module.exists():
        pytest.skip("the network module is not built")
    monkeypatch.setenv("STAGE_NET_MODULE", str(module))
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "secret").write_bytes(os.urandom(16).hex().encode())
    return tmp_path / "secret"


def restartable(folder, secret):
    """The two endpoints and the options of a server that keeps its state."""
    local, remote = str(folder / "socket"), f"tls://127.0.0.1:{free_port()}"
    options = "-e", local, "--state", folder / "state", "--listen", remote, "--secret-file", secret
    return local, remote, options


def test_twenty_restarts_under_load_lose_and_repeat_nothing(tmp_path, secret):
    local, remote, options = restartable(tmp_path, secret)
    # A map for each pair of ways in. The small ones keep puts parked.
    pairs = [(local, local, 4), (local, remote, 0), (remote, local, 4)]
    received, stop = [[] for _ in pairs], threading.Event()

    def connect(endpoint, index):
        s = stack.enter_context(libstage.open(endpoint, reconnect=True, secret_file=secret))
        return s.map(f"m{index}", ["int64"], capacity=pairs[index][2] or 300)

    def produce(m):
        for number in itertools.count():
            if stop.is_set():
                m.finish()
                return number
            m.put(None, np.full(1 + number % 2 * 200, number), timeout=PATIENCE)

    def consume(m, numbers):
        with contextlib.suppress(libstage.Finished):
            while True:
                key, (value,) = m.popitem(timeout=PATIENCE)
                assert (value == key).all()
                numbers.append(key)

    def carry_on():
        marks = [len(numbers) + 10 for numbers in received]
        until(
            lambda: (
                any(job.done() for job in producers + consumers)
                or all(len(numbers) > mark for numbers, mark in zip(received, marks, strict=True))
            )
        )

    with ThreadPoolExecutor(2 * len(pairs)) as pool, contextlib.ExitStack() as stack:
        with serving(*options):
            producers = [pool.submit(produce, connect(p[0], i)) for i, p in enumerate(pairs)]
            consumers = [
                pool.submit(consume, connect(p[1], i), received[i]) for i, p in enumerate(pairs)
            ]
            carry_on()
        for _ in range(19):
            with serving(*options):
                carry_on()
        with serving(*options):
            assert stack.enter_context(libstage.open(local, reconnect=True)).save(tmp_path / "f")
            stop.set()
            counts = [job.result() for job in producers]
            for job in consumers:
                job.result()
    assert received == [list(range(count)) for count in counts]


@pytest.mark.parametrize("posted", [False, True])
@pytest.mark.parametrize("way", ["local", "remote"])
def test_batches_that_wait_for_room_outlast_restarts(tmp_path, secret, way, posted):
    local, remote, options = restartable(tmp_path, secret)
    endpoint, rows = local if way == "local" else remote, 3000

    def produce(m):
        for first in range(0, 4 * rows, rows):
            m.put_batch(None, [np.arange(first, first + rows)], timeout=PATIENCE)
        m.flush(timeout=PATIENCE)

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        with serving(*options), libstage.open(local) as watcher:
            s = stack.enter_context(libstage.open(endpoint, reconnect=True, secret_file=secret))
            m = s.map("m", ["int64"], capacity=2, posted=posted)
            producer = pool.submit(produce, m)
            until(lambda: watcher.map("m").stats()["parked_puts"])
        # The first batch had begun, and has gone in whole. The second now waits with no row in.
        with serving(*options), libstage.open(local) as watcher:
            until(lambda: producer.done() or watcher.map("m").stats()["parked_puts"])
            assert watcher.map("m").size() == rows
        with serving(*options), libstage.open(local) as consumer:
            items = consumer.map("m").pop_many(range(4 * rows), timeout=PATIENCE)
            producer.result()
            assert [(key, int(value)) for key, (value,) in items] == [
                (i, i) for i in range(4 * rows)
            ]
            assert consumer.map("m").size() == 0
            stack.close()


GIVES_UP = """
import libstage, sys
m = libstage.open(sys.argv[1], reconnect=True, grace=0.1, peer_timeout=600).map("m")
print(flush=True)
input()
try:
    m.pop(1, timeout=0.01)
except libstage.Timeout:
    print(flush=True)
    input()
"""


def pause(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def test_a_pop_that_is_given_up_as_its_server_ends_takes_nothing(tmp_path, secret):
    local, _, options = restartable(tmp_path, secret)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with contextlib.ExitStack() as stack:
        with serving(*options) as server, libstage.open(local) as s:
            m = s.map("m", ["int64"])
            m.put(1, 7)
            reader = subprocess.Popen([sys.executable, "-c", GIVES_UP, local], **pipes)
            stack.callback(stack.enter_context(reader).kill)
            reader.stdout.readline()
            pause(server)
            reader.stdin.write(b"\n")
            reader.stdout.readline()
            # The reader sees what became of its pop only once the server has gone.
            pause(reader)
            server.send_signal(signal.SIGCONT)
            until(lambda: not any(r["sq_depth"] for r in s.rings() if r["pid"] == reader.pid))
        reader.send_signal(signal.SIGCONT)
        with serving(*options), libstage.open(local) as s:
            assert s.map("m").pop(1, timeout=PATIENCE) == (7,)


def test_a_state_whose_records_have_passed_the_limit_is_restored(tmp_path):
    local = str(tmp_path / "socket")
    options = "-e", local, "--state", tmp_path / "state", "--pool-limit"
    with serving(*options, "8M"), libstage.open(local) as s:
        s.map("m", ["int64"]).put_batch(None, [np.arange(30_000)])
        assert s.pools()[0]["in_use"] > 1.25 * (4 << 20)
    with serving(*options, "4M"), libstage.open(local) as s:
        assert s.map("m").size() == 30_000


def test_a_restart_sets_no_leased_key_aside(tmp_path, secret):
    local, remote, options = restartable(tmp_path, secret)
    with contextlib.ExitStack() as stack, serving(*options):
        leases = []
        for endpoint in local, remote:
            s = stack.enter_context(libstage.open(endpoint, secret_file=secret))
            m = s.map("m", ["int64"], max_deliveries=1)
            leases.append(m.lease(m.put(None, 7)))
    with serving(*options), libstage.open(local) as s:
        assert drain(s.map("m")) == [(0, 2, [7]), (1, 2, [7]), "Timeout"]


def test_cancelled_pops_take_nothing_from_a_server_that_stalls_and_restarts(tmp_path, secret):
    """So many are given up that they fill a ring, and the server ends before it has seen all."""
    local, _, options = restartable(tmp_path, secret)
    keys, got = list(range(5000)), []

    async def pop_briefly(m, times):
        for _ in range(times):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.001):
                    got.append((await m.popitem())[0])

    async def main():
        with serving(*options):
            m = aio.Map(libstage.open(local, reconnect=True).map("m", ["int64"]))
            await m.put_batch(keys, [keys])
            with pytest.raises(libstage.Timeout):
                await m.pop_many(range(-500, 0), timeout=0)  # This makes a second ring.
        for _ in range(8):
            with serving(*options) as server:
                await m.size()
                server.send_signal(signal.SIGSTOP)
                await asyncio.gather(*(pop_briefly(m, 20) for _ in range(20)))
                server.terminate()
                server.send_signal(signal.SIGCONT)
                server.wait(PATIENCE)
        with serving(*options), m.sync.session:
            await asyncio.to_thread(until, lambda: m.sync.size() >= len(keys) - len(got))
            assert sorted(got + [entry["key"] for entry in await m.entries()]) == keys

    asyncio.run(main())
