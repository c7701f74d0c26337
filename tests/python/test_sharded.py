"""One map over three servers: a hosted one, a connected one and a remote one."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import pytest

import libstage
import sides
from libstage import _core, aio
from libstage._sharded import batches, named, reads, results
from waiting import PATIENCE, Server, ctrl_c_once_waiting, until, until_parked

PLACES = "hosted", "connected", "remote"


@pytest.fixture(params=["plain", "reconnecting"])
def sessions(request, tmp_path, monkeypatch, network_module):
    """The first kind makes its pops as leases, and the second cannot."""
    reconnect = request.param == "reconnecting"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(sides.opened(place, tmp_path, monkeypatch, reconnect=reconnect))
            for place in PLACES
        ]


def spread(sessions, dtypes=("int64",), **description):
    return libstage.Sharded([each.map("m", dtypes, **description) for each in sessions])


@pytest.fixture(params=["blocking", "awaited"])
def make(request, sessions):
    """Gives a map of either kind, and the blocking one for other threads."""
    with asyncio.Runner() as runner:

        def make(*args, **description):
            m = spread(sessions, *args, **description)
            return m if request.param == "blocking" else sides.Awaited(aio.Sharded(m), runner), m

        yield make


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool


def keys_in(m, shard, count=1):
    return [key for key in range(40 * count) if m.shard_of(key) == shard][:count]


def until_parked_on_all(m, count=1):
    for shard in m.shards:
        until_parked(shard, count)


def test_the_shard_of_a_key_is_that_of_c():
    assert [_core.shard_of(key, 1000) for key in (0, 1, -1)] == [883, 566, 893]


def test_a_key_lives_in_its_shard_alone(make):
    m, sync = make(["int64", "int64"], names=["x", "y"])
    for key in range(30):
        assert m.put(key, {"x": key}) == key
    assert (m.size(), m.incomplete_size()) == (0, 30)
    assert m.put_many([(key, -key) for key in range(30)], ["y"]) == list(range(30))
    for index, shard in enumerate(sync.shards):
        there = [entry["key"] for entry in shard.entries()]
        assert there == [key for key in range(30) if sync.shard_of(key) == index] != []
    assert [entry["key"] for entry in m.entries()] == list(range(30))
    assert (m.get(3)["y"], m.pop(4, ["y", "x"]), m.latest()[0]) == (-3, (-4, 4), 29)
    assert [(k, t["x"]) for k, t in m.pop_many([9, 5, 7, 6])] == [(9, 9), (5, 5), (7, 7), (6, 6)]
    assert 3 in sync and 4 not in sync and "3" not in sync
    assert (m.drop(29), m.drop(29), m.drop(below=10)) == (True, False, 5)
    stats = m.stats()
    assert (stats["keys"], stats["finished"], len(stats["shards"])) == (19, False, 3)
    m.abort("enough")
    with pytest.raises(libstage.Aborted, match="enough"):
        m.popitem()
    m.reset()
    assert m.size() == 0


def test_what_cannot_be_sharded_is_refused(sessions):
    a, b = (each.map("m", ["int64"]) for each in sessions[:2])
    for bad, message in [
        ([], "one or more maps"),
        (a, "one or more maps"),
        ([a, "b"], "one or more maps"),
        ([a, b, a], "twice"),
        ([a, sessions[1].map("other", ["int32"])], "same fields"),
    ]:
        for kind in libstage.Sharded, aio.Sharded:
            with pytest.raises(libstage.InvalidArgument, match=message):
                kind(bad)
    with pytest.raises(libstage.InvalidArgument, match="max_bytes"):
        libstage.Sharded([a, b]).pop_many(2, max_bytes=8)
    with pytest.raises(libstage.InvalidArgument, match="cannot pick keys"):
        libstage.Sharded([sessions[0].map("ordered", ["int64"], ordered=True)]).put(None, 1)


def test_automatic_keys_are_unique_and_can_be_named(make):
    m, sync = make()
    other = pickle.loads(pickle.dumps(libstage.Sharded(sync.shards)))
    keys = [m.put(None, 0), other.put(None, 1), *m.put_many(iter([(None, 2), (None, 3)]))]
    keys += m.put_batch(None, [np.arange(4, 40)]).tolist()
    assert [values[0] for _, values in m.pop_many(keys, timeout=0)] == list(range(40))


def test_the_nearest_shards_go_first_and_by_turns(make, monkeypatch):
    # Or a shard that is slow to answer would lose its turn.
    monkeypatch.setattr(reads, "_TURN_SECONDS", PATIENCE)
    m, sync = make()
    m.put_many([(key, key) for shard in (2, 1, 0) for key in keys_in(sync, shard, 3)])
    order = [sync.shard_of(m.popitem()[0]) for _ in range(9)]
    assert order in ([0, 1] * 3 + [2] * 3, [1, 0] * 3 + [2] * 3)
    with pytest.raises(libstage.Timeout):
        m.popitem(timeout=0)
    m.finish()
    with pytest.raises(libstage.Finished):
        m.popitem()


@pytest.mark.parametrize("shard", range(3))
def test_a_wait_uses_no_cpu_and_ends_with_any_shard(make, threads, shard):
    m, sync = make()
    (key,) = keys_in(sync, shard)
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def reader_rests():
        before = time.clock_gettime_ns(clock)
        time.sleep(0.15)
        return time.clock_gettime_ns(clock) == before

    def put_later():
        until_parked_on_all(sync)
        until(reader_rests)
        sync.put(key, 7)

    putting = threads.submit(put_later)
    got, (value,) = m.popitem(timeout=PATIENCE)
    putting.result()
    assert (got, value) == (key, 7) and value.flags.writeable
    until_parked_on_all(sync, 0)
    assert m.size() == 0


@pytest.mark.parametrize("read", ["popitem", "lease", "pop_many", "lease_many", "pop_batch"])
def test_when_all_shards_answer_at_once_one_key_is_taken(sessions, read):
    async def main():
        sync = spread(sessions)
        m = aio.Sharded(sync)
        reading = asyncio.create_task(getattr(m, read)(*[1] * ("_" in read)))
        await asyncio.to_thread(until_parked_on_all, sync)
        for shard in range(3):
            sync.shards[shard].put(keys_in(sync, shard)[0], shard)  # The loop does not run.
        taken = await reading
        rest = [await m.lease(timeout=PATIENCE) for _ in range(2)]
        assert [lease.deliveries for lease in rest] == [1, 1]
        with pytest.raises(libstage.Timeout):
            await m.popitem(timeout=0)
        del taken

    asyncio.run(main())


@pytest.mark.parametrize("sessions", ["plain"], indirect=True)
def test_a_reader_that_is_killed_with_answers_on_their_way_loses_none(sessions):
    m = spread(sessions)
    reader = multiprocessing.get_context("spawn").Process(target=m.popitem)
    reader.start()
    until_parked_on_all(m)
    os.kill(reader.pid, signal.SIGSTOP)
    os.waitpid(reader.pid, os.WUNTRACED)
    keys = m.put_many([(keys_in(m, shard)[0], 0) for shard in range(3)])
    m.finish()
    with pytest.raises(libstage.Timeout):  # and not Finished
        m.popitem(timeout=0)
    reader.kill()
    reader.join()
    assert sorted(key for key, _ in m.items(None, timeout=PATIENCE)) == sorted(keys)


def read_too_many(maps):
    named._FIRST_HOLD = int(PATIENCE * 1e9)  # It is killed while it holds its leases.
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        threads.submit(maps[0].pop_many, 9, min_count=9)
        threads.submit(maps[1].pop_batch, 9, min_count=9)
        threads.submit(maps[2].pop_many, range(9))


def test_a_reader_that_is_killed_with_part_of_a_batch_loses_none(sessions):
    maps = [libstage.Sharded([each.map(name, ["int64"]) for each in sessions]) for name in "abc"]
    for m in maps:
        m.put_batch(range(8), [np.arange(8)])
    reader = multiprocessing.get_context("spawn").Process(target=read_too_many, args=(maps,))
    reader.start()
    until_parked_on_all(maps[0])
    until_parked_on_all(maps[1])
    until_parked(maps[2].shards[maps[2].shard_of(8)])
    if not maps[2]._shards.reconnect:
        until(lambda: all(entry["state"] == "leased" for entry in maps[2].entries()))
    reader.kill()
    reader.join()
    for m in maps:
        until_parked_on_all(m, 0)
        m.finish()
        got = sorted((key, int(value)) for key, (value,) in m.items(None, timeout=PATIENCE))
        assert got == [(key, key) for key in range(8)]


def test_two_readers_that_name_the_same_keys_do_not_deadlock(sessions, threads):
    m = spread(sessions)
    keys = [keys_in(m, shard)[0] for shard in range(3)]
    readers = [threads.submit(m.pop_many, keys, timeout=PATIENCE) for _ in range(2)]
    until_parked_on_all(m, 2)
    m.put_batch(keys, [np.arange(3)])
    m.finish()
    lost, won = sorted(readers, key=lambda reader: reader.exception() is None)
    assert [key for key, _ in won.result()] == keys
    assert isinstance(lost.exception(), libstage.Finished)


@pytest.mark.parametrize("wanted", [600, range(600)])
def test_a_batch_of_pops_leaves_nothing_leased(make, wanted):
    m, _ = make(["int64", "int64"], names=["x", "y"])
    m.put_many([(key, (np.full(200, key), -key)) for key in range(600)])
    got = m.pop_many(wanted, ["x"], **{"min_count": 600} if wanted == 600 else {})
    assert sorted(key for key, (x,) in got if x[0] == key and x.flags.writeable) == [*range(600)]
    del got
    keys, (column,) = m.pop_batch(600, ["y"], min_count=600, timeout=PATIENCE)
    assert column.tolist() == (-keys).tolist()
    until(lambda: m.size() == 0)


def test_a_finish_ends_a_linger(make):
    m, _ = make()
    m.put_batch(range(5), [np.arange(5)])
    m.finish()
    assert len(m.pop_many(9, linger=1e6)) == 5


def test_a_cancelled_read_takes_nothing(sessions):
    async def main():
        sync = spread(sessions)
        m = aio.Sharded(sync)
        for steps in range(40):
            sync.put_many([(key, key) for key in range(6)])
            calls = m.popitem(), m.pop_batch(9, min_count=9), m.pop_many([1, 2, 99])
            tasks = [asyncio.create_task(call) for call in calls]
            for _ in range(steps):
                await asyncio.sleep(0)
            got = [tasks[0].result()[0]] if tasks[0].done() else []
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            got += [(await m.popitem(timeout=PATIENCE))[0] for _ in range(6 - len(got))]
            assert sorted(got) == list(range(6))
            await asyncio.to_thread(until, lambda: sync.size() == 0)

    asyncio.run(main())


def test_an_interrupted_read_takes_nothing(sessions, threads):
    m = spread(sessions)
    m.put_many([(key, key) for key in range(6)])
    main = threading.get_ident()
    threads.submit(lambda: (until_parked_on_all(m), signal.pthread_kill(main, signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        m.pop_many(9, min_count=9)
    assert len(m.pop_many(6, min_count=6, timeout=PATIENCE)) == 6


def interrupted_at(step, read):
    """Give what `read` returns, or None if Ctrl-C at its `step`th chance has ended it."""
    steps = itertools.count()

    def profile(frame, event, _):
        # Python runs a signal's handler where a function begins, and after a call into C.
        if event in ("call", "c_return") and frame.f_code is not here and next(steps) == step:
            signal.raise_signal(signal.SIGINT)

    here = sys._getframe().f_code
    try:
        gc.disable()  # Python ignores an interrupt in the finalizer of some older object.
        sys.setprofile(profile)
        got = read()
    except KeyboardInterrupt:
        return None
    finally:
        sys.setprofile(None)
        gc.enable()
    assert next(steps) <= step, "the interrupt was swallowed"
    return got


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    "how, shard", [("popitem", 0), ("popitem", 1), ("popitem", 2), ("pop_many", 1), ("lease", 2)]
)
def test_a_read_takes_nothing_wherever_it_is_interrupted(sessions, monkeypatch, how, shard):
    m, key = spread([sessions[shard]]), 1
    monkeypatch.setattr(m, "_read_nearest", lambda *_: None)  # as when the read has to wait
    calls = {"popitem": m.popitem, "pop_many": lambda: m.pop_many(1), "lease": m.lease}
    m.put(key, 7)
    for step in itertools.count():
        if interrupted_at(step, calls[how]):
            break
        with m.lease(key, timeout=2) as lease:
            assert (lease.values[0], lease.deliveries) == (7, 1), step
        m.put(key, 7)
    assert step > 20 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("how", ["list", "iterator", "columns"])
def test_puts_say_what_was_stored_wherever_they_are_interrupted(sessions, how):
    m = spread(sessions[:2])
    keys = [keys_in(m, shard)[0] for shard in range(2)]
    items, told = [(key, key) for key in keys], []

    def put():
        try:
            if how == "columns":
                return m.put_batch(keys, [np.array(keys)]).tolist()
            return m.put_many(items if how == "list" else iter(items))
        except KeyboardInterrupt as interrupt:
            told.extend(key for _, key in getattr(interrupt, "partial", ()))
            raise

    assert put() == keys
    for step in itertools.count(0, 7):
        m.clear()
        told.clear()
        if interrupted_at(step, put):
            break
        assert [entry["key"] for entry in m.entries()] == sorted(told), step
    assert step > 20


def test_ctrl_c_ends_an_iterator_that_blocks(sessions):
    def items():
        yield 1, 1
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the interrupt was put off")

    with pytest.raises(KeyboardInterrupt) as raised:
        spread(sessions).put_many(items())
    assert raised.value.partial == [(0, 1)]


def test_closing_ends_a_wait_and_says_so(make, threads):
    m, sync = make()
    threads.submit(lambda: (until_parked_on_all(sync), sync.close()))
    with pytest.raises(libstage.Closed, match="is closed"):
        m.popitem(timeout=PATIENCE)


def drain(m, how):
    keys = []
    with contextlib.suppress(libstage.Finished):
        while True:
            if how == "leases":
                with m.lease_many(5, min_count=3, timeout=PATIENCE) as leases:
                    keys += [lease.key for lease in leases]
            elif how == "columns":
                keys += m.pop_batch(7, min_count=7, timeout=PATIENCE)[0].tolist()
            else:
                keys.append(m.popitem(timeout=PATIENCE)[0])
    return keys


def test_many_readers_get_each_key_once(sessions):
    m = spread(sessions, capacity=4)
    with multiprocessing.get_context("spawn").Pool(2) as processes:
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            far = processes.starmap_async(drain, [(m, "single"), (m, "columns")])
            until_parked_on_all(m, 2)
            near = [threads.submit(drain, m, how) for how in ("single", "leases", "columns")]
            for key in range(1500):
                m.put(key, key)
            m.finish()
            got = [*far.get(PATIENCE), *(reader.result() for reader in near)]
    assert sorted(sum(got, [])) == list(range(1500))


def test_a_batch_counts_the_keys_of_all_shards(make):
    m, _ = make(["int64", "float32"], names=["tokens", "score"])
    rows = [np.arange(key % 5) for key in range(20)]
    ragged = libstage.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))
    m.put_batch(range(20), {"score": np.arange(20, dtype="float32"), "tokens": ragged})
    with pytest.raises(libstage.Timeout):
        m.pop_batch(21, min_count=21, ragged=["tokens"], timeout=0.01)
    keys, batch = m.pop_batch(17, min_count=17, ragged=["tokens"], timeout=PATIENCE)
    assert len(set(keys)) == 17 and batch["score"].tolist() == keys.tolist()
    assert [row.tolist() for row in batch["tokens"]] == [rows[key].tolist() for key in keys]
    m.finish()
    rest = m.pop_many(9, min_count=9, timeout=PATIENCE)
    assert sorted([*keys, *(key for key, _ in rest)]) == list(range(20))


def test_columns_that_numpy_lacks_are_split_and_joined(sessions):
    m = spread(sessions, ["bfloat16"])
    column = sessions[0].empty((12, 2), "bfloat16")
    column.bits()[:] = np.arange(12)[:, None]
    m.put_batch(range(12), [column])
    keys, (joined,) = m.pop_batch(12, min_count=12)
    assert joined.dtype == "bfloat16" and joined.bits().tolist() == [[key] * 2 for key in keys]


def test_shapes_that_differ_between_shards_take_nothing(make):
    m, sync = make()
    m.put_many([(keys_in(sync, shard)[0], np.arange(shard + 1)) for shard in range(3)])
    with pytest.raises(libstage.InvalidArgument, match="differ in shape"):
        m.pop_batch(3, min_count=3)
    assert len(m.pop_many(3, min_count=3, timeout=PATIENCE)) == 3


def test_a_batch_lingers_for_keys_of_other_shards(make, threads):
    m, sync = make()
    m.put(keys_in(sync, 0)[0], 0)
    threads.submit(lambda: (until_parked(sync.shards[2]), sync.put(keys_in(sync, 2)[0], 2)))
    assert len(m.pop_many(2, linger=PATIENCE)) == 2


def test_two_readers_that_each_hold_too_little_do_not_deadlock(sessions, threads):
    m = spread(sessions)
    readers = [threads.submit(m.pop_many, 10, min_count=10, timeout=PATIENCE) for _ in range(2)]
    until_parked_on_all(m, 2)
    for key in range(13):
        m.put(key, key)
    (first,), (second,) = concurrent.futures.wait(readers, return_when="FIRST_COMPLETED")
    assert len(first.result()) == 10
    until(lambda: m.size() == 3)  # A stalled reader holds nothing.
    m.put_many([(key, key) for key in range(13, 20)])
    assert sorted(key for key, _ in first.result() + second.result()) == list(range(20))


@pytest.mark.parametrize("how", ["pop_many", "pop_batch", "lease_many"])
@pytest.mark.parametrize("linger", [0, PATIENCE])
def test_a_batch_takes_nothing_while_it_waits(sessions, threads, how, linger):
    m = spread(sessions)
    terms = {"linger": linger} if linger else {"min_count": 9}
    reading = threads.submit(getattr(m, how), 9, timeout=PATIENCE, **terms)
    for key in range(8):
        m.put(key, key)
        until_parked_on_all(m)
    m.clear()
    stats = m.stats()
    assert (stats["cleared"], stats["leases"], stats["acks"]) == (8, 0, 0)
    m.put_batch(range(10, 19), [np.arange(9)])
    got = reading.result()
    assert sorted(got[0] if how == "pop_batch" else dict(map(tuple, got))) == list(range(10, 19))


@pytest.mark.parametrize("timeout", [0, PATIENCE])
def test_a_finished_map_gives_what_is_left_beside_leases(make, timeout):
    m, sync = make()
    keys = keys_in(sync, 0, 3) + keys_in(sync, 1)
    m.put_many([(key, key) for key in keys])
    m.finish()
    with sync.lease(keys[0]), sync.lease(keys[3]):
        assert [key for key, _ in m.pop_many(8, min_count=8, timeout=timeout)] == keys[1:3]


@pytest.mark.parametrize("read", ["popitem", "pop_many"])
@pytest.mark.parametrize("then", ["nothing", "finish", "abort"])
def test_a_wait_looks_again_at_a_shard_that_was_finished(
    sessions, threads, monkeypatch, read, then
):
    for module in reads, batches:
        monkeypatch.setattr(module, "RECHECK_SECONDS", PATIENCE if then == "finish" else 0.01)
    m = spread(sessions)
    keys = keys_in(m, 0, 2)
    m.shards[0].finish()
    m.shards[2].finish()
    terms = {"keys": 2, "min_count": 2} if read == "pop_many" else {}
    reading = threads.submit(getattr(m, read), timeout=PATIENCE, **terms)
    until_parked(m.shards[1])
    if then == "abort":
        m.shards[0].abort("enough")
        assert isinstance(reading.exception(), libstage.Aborted)
        return
    m.shards[0].reset()
    m.put_batch(keys, [np.arange(2)])
    if then == "finish":
        m.finish()
    assert (reading.result()[0][0] if terms else reading.result()[0]) == keys[0]


@pytest.mark.parametrize("read", ["popitem", "pop_many"])
def test_a_waiting_reader_sees_a_finish_that_a_reset_follows_at_once(sessions, monkeypatch, read):
    async def main(sync):
        terms = {"keys": 2, "min_count": 2} if read == "pop_many" else {}
        reading = asyncio.create_task(getattr(aio.Sharded(sync), read)(timeout=PATIENCE, **terms))
        await asyncio.to_thread(until_parked_on_all, sync)
        sync.finish()  # The loop does not run.
        sync.reset()
        with pytest.raises(libstage.Finished):
            await reading

    monkeypatch.setattr(reads, "RECHECK_SECONDS", PATIENCE)
    asyncio.run(main(spread(sessions)))


def test_a_batch_that_only_polls_demands_the_parked_puts_of_one_shard(sessions, threads):
    m = spread(sessions, capacity=1)
    m.put_many([(keys_in(m, shard)[0], 0) for shard in (0, 1)])
    for key in keys_in(m, 0, 4)[1:]:
        threads.submit(m.put, key, 0, timeout=PATIENCE)
    until_parked(m.shards[0], 3)
    assert len(m.pop_many(5, min_count=5, timeout=0)) == 5


def test_a_batch_sees_a_finish_of_a_shard_whose_keys_are_all_leased(sessions, threads):
    m = spread(sessions)
    keys = keys_in(m, 0) + keys_in(m, 1)
    m.put_many([(key, key) for key in keys])
    m.shards[0].finish()
    m.shards[2].finish()
    with m.lease(keys[1]):
        reading = threads.submit(m.pop_many, 8, min_count=8, timeout=PATIENCE)
        until_parked(m.shards[1])
        m.shards[1].finish()
        assert [key for key, _ in reading.result()] == keys[:1]


@pytest.mark.parametrize("reconnect", [False, True])
def test_readers_share_the_other_shards_while_one_is_stopped(
    server, threads, network_module, reconnect
):
    with contextlib.ExitStack() as stack:
        hosts = [server, *(stack.enter_context(libstage.open()) for _ in range(2))]
        options = {"reconnect": reconnect, "grace": 0.02}
        m = spread([stack.enter_context(libstage.open(h.endpoint, **options)) for h in hosts])
        keys = [*zip(keys_in(m, 1, 40), keys_in(m, 2, 40), strict=True)]
        with server.stopped():
            readers = {threads.submit(m.pop_many, 8, min_count=8, timeout=PATIENCE) for _ in "123"}
            while readers:
                for key in itertools.chain(*(keys.pop() for _ in range(4))):
                    m.put(key, key)
                (done,), readers = concurrent.futures.wait(readers, return_when="FIRST_COMPLETED")
                assert len(done.result()) == 8


def test_a_batch_larger_than_the_shards_is_read_in_order(sessions, threads):
    m = spread(sessions, capacity=2)
    putting = threads.submit(lambda: (m.put_batch(range(60), [np.arange(60)]), m.finish()))
    assert [key for key, _ in m.items(timeout=PATIENCE)] == list(range(60))
    putting.result()


def test_a_failed_batch_says_what_was_stored(make):
    m, _ = make()
    m.put(5, 5)
    with pytest.raises(libstage.AlreadyExists) as raised:
        m.put_batch(range(20), [np.arange(20)])
    stored = [key for _, key in raised.value.partial]
    assert [entry["key"] for entry in m.entries()] == sorted([5, *stored])
    assert stored[: raised.value.stored] == list(range(raised.value.stored))
    with pytest.raises(libstage.InvalidArgument, match="3 keys came with columns of 2 rows"):
        m.put_batch([100, 101, 102], [np.arange(2)])


def test_groups_and_leases(make):
    groups = {"score": ["x"], "train": None}
    m, _ = make(["int64", "int64"], names=["x", "y"], groups=groups, max_deliveries=2)
    m.put_batch(range(12), {"x": np.arange(12)})
    m.finish()
    with pytest.raises(libstage.InvalidArgument, match="score"):
        m.popitem()
    with m.group("score").lease_many(20, min_count=20, timeout=PATIENCE) as leases:
        assert len(leases) == 12
        for lease in leases:
            lease.ack({"y": -lease.values["x"]})
    train = m.group("train")
    train.lease(4).nack()
    taken = []
    while len(taken) < 12:
        with train.lease_many(12) as leases:
            keys = [lease.key for lease in leases]
            assert 4 not in keys or keys == [4]
            assert all(lease.values["y"] == -lease.key for lease in leases)
            taken += keys
    assert sorted(taken) == list(range(12))
    for finished in train, m.dead:
        with pytest.raises(libstage.Finished):
            finished.popitem(timeout=PATIENCE)


def test_a_group_waits_on_all_shards(sessions, threads):
    m = spread(sessions, groups={"a": None, "b": None})
    readers = [threads.submit(m.group(name).popitem, timeout=PATIENCE) for name in "ab"]
    until_parked_on_all(m, 2)
    m.put(3, 3)
    assert [reader.result()[0] for reader in readers] == [3, 3]
    assert m.entries() == []


def test_a_blocking_call_works_inside_a_coroutine(sessions):
    async def main():
        m = spread(sessions)
        m.put_batch(range(9), [np.arange(9)])
        m.finish()
        return [m.pop_batch(4, min_count=4)[0].size, len([_ async for _ in aio.Sharded(m)])]

    assert asyncio.run(main()) == [4, 5]


@pytest.mark.parametrize("opened_before", [True, False])
def test_a_lost_shard_is_named_and_the_others_carry_on(session, opened_before):
    with contextlib.closing(Server()) as server:
        m = spread([session, libstage.open(server.endpoint)])
        m = m if opened_before else pickle.loads(pickle.dumps(m))
    named = pytest.raises(libstage.Disconnected, match=f"shard 1, .*{server.endpoint}")
    with named:
        m.popitem(timeout=PATIENCE)
    with named:
        m.put(keys_in(m, 1)[0], 0)
    with named as raised:
        m.put_many([(key, key) for key in range(10)])
    alive = [key for key in range(10) if m.shard_of(key) == 0]
    assert [key for _, key in raised.value.partial] == alive
    assert [key for key, _ in m.pop_many(10)] == alive
    with pytest.raises(libstage.Timeout, match="shard 1"):
        m.popitem(timeout=0.01)
    keys = [m.put(None, 0) for _ in range(10)]
    with named:
        m.finish()
    assert [m.popitem()[0] for _ in keys] == keys
    with named:
        m.popitem()


def test_a_waiting_batch_has_no_key_of_a_shard_that_is_lost(session, threads):
    with contextlib.closing(Server()) as server:
        m = spread([session, libstage.open(server.endpoint)])
        m.put(keys_in(m, 1)[0], 0)
        reading = threads.submit(m.pop_many, 2, min_count=2, timeout=PATIENCE)
        until_parked_on_all(m)
    with pytest.raises(libstage.Disconnected, match="shard 1"):
        reading.result()


def test_a_stopped_server_holds_up_no_other_shard(session, server):
    with libstage.open(server.endpoint) as other:
        m = spread([other, session])
        with pytest.raises(libstage.Timeout):
            m.popitem(timeout=0.01)
        keys = keys_in(m, 1, 3)
        m.put_many([(key, key) for key in keys])
        with server.stopped():
            assert [m.popitem()[0], m.lease().key] == keys[:2]
            assert len(m.pop_many(5)) == 2
            with pytest.raises(libstage.Timeout):
                m.popitem(timeout=0.01)
            with pytest.raises(libstage.Timeout, match="shard 0, .* is late"):
                m.pop_many(2, min_count=2, timeout=0.01)
            (key,) = keys_in(m, 0)
            with pytest.raises(libstage.Timeout, match="shard 0, "):
                m.put_batch([key], [np.zeros(1, "int64")], timeout=0.01)
            with pytest.raises(libstage.Timeout, match="shard 0, "):
                m.put(key, 0, timeout=0.01)
            with pytest.raises(libstage.Timeout, match="shard 0, "):
                m.pop(key, timeout=0.01)


def test_a_pop_is_delivered_though_its_server_stops_before_the_ack(server, monkeypatch):
    with libstage.open(server.endpoint) as other:
        m, item = spread([other]), results.item
        m.put(1, 7)
        monkeypatch.setattr(m, "_read_nearest", lambda *_: None)
        with contextlib.ExitStack() as stack:

            def stop_first(read):
                stack.enter_context(server.stopped())
                return item(read)

            monkeypatch.setattr(results, "item", stop_first)
            assert m.popitem() == (1, (7,))
        until(lambda: m.entries() == [])


@pytest.mark.parametrize("how", ["count", "keys", "columns"])
def test_ctrl_c_during_the_ack_of_a_batch_comes_after_the_call(server, monkeypatch, how):
    def stop_first(read, make):
        stack.enter_context(server.stopped())
        made = make(read)
        stack.enter_context(ctrl_c_once_waiting())
        return made

    keep, got = reads.Read.keep, []
    monkeypatch.setattr(reads.Read, "keep", lambda r, make: keep(r, lambda _: stop_first(r, make)))
    with libstage.open(server.endpoint) as other:
        m = spread([other])
        m.put(1, 7)
        with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
            got += [
                m.pop_batch(1) if how == "columns" else m.pop_many(1 if how == "count" else [1])
            ]
            until(lambda: False)
        assert len(got) == 1


@pytest.mark.parametrize("how", ["pop_many", "lease_many"])
def test_a_batch_may_be_larger_than_all_shards(sessions, threads, how):
    m = spread(sessions, capacity=2)
    threads.submit(lambda: [m.put(key, key, timeout=PATIENCE) for key in range(20)])
    assert len(getattr(m, how)(20, min_count=20, timeout=5)) == 20
