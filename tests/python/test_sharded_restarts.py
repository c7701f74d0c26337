"""A sharded map whose servers restart and keep their state."""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import aio
from libstage._sharded import named
from waiting import PATIENCE, serving, until, until_parked

pytestmark = pytest.mark.usefixtures("network_module")


class Cluster:
    """Two shards, each with a server of its own."""

    def __init__(self, folder, stack):
        self.options = [("-e", folder / name, "--state", folder / f"{name}-state") for name in "ab"]
        self.servers = [stack.enter_context(contextlib.ExitStack()) for _ in self.options]
        for shard in range(2):
            self.restart(shard)
        sessions = [stack.enter_context(libstage.open(folder / n, reconnect=True)) for n in "ab"]
        self.map = libstage.Sharded([each.map("m", ["int64"], capacity=40) for each in sessions])

    def restart(self, shard):
        self.servers[shard].close()
        self.servers[shard].enter_context(serving(*self.options[shard]))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def cluster(tmp_path, threads):
    """It ends before the threads, and so ends their waits."""
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path, stack)


READS = {
    "columns": lambda m: m.pop_batch(8, min_count=8, timeout=PATIENCE)[0].tolist(),
    "count": lambda m: [key for key, _ in m.pop_many(8, min_count=8, timeout=PATIENCE)],
    "linger": lambda m: [key for key, _ in m.pop_many(8, linger=PATIENCE)],
    "named": lambda m: [key for key, _ in m.pop_many(range(8), timeout=PATIENCE)],
}


@pytest.mark.parametrize("how", READS)
def test_a_batch_that_waits_through_a_restart_comes_once(cluster, threads, monkeypatch, how):
    monkeypatch.setattr(named, "_FIRST_HOLD", int(PATIENCE * 1e9))
    m = cluster.map
    m.put_batch(range(7), [np.arange(7)])
    reading = threads.submit(READS[how], m)
    until_parked(m.shards[m.shard_of(7)])
    cluster.restart(1 - m.shard_of(7))
    m.put(7, 7)
    assert sorted(reading.result()) == list(range(8))
    assert m.entries() == []


def test_restarts_under_load_lose_and_repeat_nothing(cluster, threads):
    m, got, stop = cluster.map, [], threading.Event()

    def produce():
        for key in itertools.count():
            m.put(key, key, timeout=PATIENCE)
            if stop.is_set():
                m.finish()
                return key + 1

    def consume(read):
        with contextlib.suppress(libstage.Finished):
            while True:
                got.extend(read(m))

    async def consume_and_cancel(awaited):
        with contextlib.suppress(libstage.Finished):
            for turn in itertools.count():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(turn % 20 / 1000):
                        got.extend(key for key, _ in await awaited.pop_many(5, min_count=5))
                        got.append((await awaited.popitem())[0])

    reads = READS["columns"], READS["count"], lambda m: [m.popitem(timeout=PATIENCE)[0]]
    producer = threads.submit(produce)
    consumers = [threads.submit(consume, read) for read in reads]
    consumers.append(threads.submit(asyncio.run, consume_and_cancel(aio.Sharded(m))))
    for turn in range(12):
        mark = len(got) + 50
        until(lambda mark=mark: len(got) > mark or any(j.done() for j in [producer, *consumers]))
        cluster.restart(turn % 2)
    stop.set()
    count = producer.result()
    for job in consumers:
        job.result()
    assert sorted(got) == list(range(count))
