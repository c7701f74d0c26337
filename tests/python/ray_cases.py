"""libstage.ray, on one cluster for all cases. test-ray.sh runs them. The last loses a node."""

import asyncio
import concurrent.futures
import contextlib
import pathlib
import re
import runpy
import sys
import threading

import numpy as np
import pytest
import ray

import libstage
import libstage.aio
import libstage.ray
from ray_cluster import HEAD, SECOND, Cluster
from trees import SOURCE
from waiting import PATIENCE, until, until_parked


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Cluster()) as started:
        yield started


@pytest.fixture(scope="module")
def stage(cluster):
    with libstage.ray.start() as started:
        yield started


def key_on(stage, m, host):
    shard = list(stage.nodes.values()).index(host)
    return next(key for key in range(100) if m.shard_of(key) == shard)


def file_behind(array):
    """Give the inode and the offset of an array's memory."""
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode = line.split()[:5]
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= array.ctypes.data < end:
            return int(inode), int(offset, 16) + array.ctypes.data - start


class Peer:
    def fill_and_put(self, stage, m, key):
        array = stage.on().empty(1 << 20, "int32")
        array[:] = np.arange(1 << 20)
        place = file_behind(array)
        m.put(key, array)
        return place

    def look(self, m, key):
        (array,) = m.get(key)
        assert (array == np.arange(1 << 20)).all()
        return file_behind(array)


def test_only_a_shards_own_node_shares_its_memory(cluster, stage):
    m = stage.map("large", ["int32"])
    for host, other in (HEAD, SECOND), (SECOND, HEAD):
        key, writer = key_on(stage, m, host), cluster.on(host, Peer).remote()
        written = ray.get(writer.fill_and_put.remote(stage, m, key))
        assert cluster.run(host, lambda *args: Peer().look(*args), m, key) == written
        assert cluster.run(other, lambda *args: Peer().look(*args), m, key)[0] != written[0]
    stage.remove("large")
    with pytest.raises(libstage.NotFound, match="Ray node"):
        stage.map("large")


def test_a_map_can_be_placed_on_one_node_and_awaited(cluster, stage):
    async def take(m):
        return (await libstage.aio.Map(m).popitem())[0]

    m = stage.map("placed", ["int64"], node=SECOND)
    assert [each["name"] for each in stage.on(cluster.ids[SECOND]).maps()] == ["placed"]
    assert stage.on().maps() == []
    m.put(5, 5)
    assert cluster.run(SECOND, lambda m: asyncio.run(take(m)), m) == 5
    with pytest.raises(libstage.InvalidArgument, match=f"no node 'nowhere'.*{SECOND}"):
        stage.map("placed", node="nowhere")


def test_a_port_that_is_taken_starts_nothing(stage):
    port = int(stage.on().site.address.rpartition(":")[2])
    with pytest.raises(libstage.AlreadyExists):
        libstage.ray.start(HEAD, port=port)


def test_the_rl_example_outlasts_a_killed_actor(cluster, monkeypatch, capsys):
    example = runpy.run_path(SOURCE / "tools/examples/rl_pipeline.py")["main"].__globals__
    train, learn, steps, seen = example["train"], example["learn"], [], {}

    def learn_and_kill(policy, batch):
        steps.append(learn(policy, batch))
        if len(steps) == 3:
            # It is the only one of its role, so no later step can end without it.
            ray.kill(ray.get_actor("reward-2"), no_restart=False)

    def watched_train(samples, weights, count):
        seen["maps"], seen["outcome"] = samples, train(samples, weights, count)
        seen["actors"] = {each["Name"]: each for each in ray._private.state.actors().values()}
        seen["puts"] = [each["taken"] for each in samples.stats()["shards"]]
        return seen["outcome"]

    example.update(learn=learn_and_kill, train=watched_train)
    monkeypatch.setattr(sys, "argv", ["rl_pipeline.py", "--ray", "--steps", "12"])
    example["main"]()

    trained, dropped = seen["outcome"]
    assert len(set(trained)) == len(trained) == 12 * 32 and len(trained) + dropped == 12 * 40
    assert sum(seen["puts"]) == len(trained) and all(seen["puts"])
    workers = [each for name, each in seen["actors"].items() if name]
    assert {each["Address"]["NodeID"] for each in workers} == set(cluster.ids.values())
    assert seen["actors"]["reward-2"]["NumRestarts"] == 1
    rewards = list(map(float, re.findall(r"reward (\S+)", capsys.readouterr().out)))
    assert rewards[-1] > rewards[0]
    # The example has closed its session, which has stopped its servers.
    for shard in seen["maps"].shards:
        with pytest.raises(libstage.Disconnected, match="Ray node"):
            type(shard.session)(shard.session.site).stats()


def test_a_full_map_holds_a_dataset_back(stage):
    def rows(batch):
        ids = batch["id"]
        tokens = np.empty(len(ids), object)
        tokens[:] = [np.arange(each % 3 + 1) for each in ids]
        return {"id": ids, "tokens": tokens, "image": np.tile(ids[:, None], 4096)}

    m = stage.map("rows", ["int64"] * 2, names=["tokens", "image"], capacity=4)
    dataset = ray.data.range(300, override_num_blocks=1).map_batches(rows)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        writing = threads.submit(libstage.ray.write, dataset, m, key="id")
        until(lambda: writing.done() or m.stats()["parked_puts"] >= 2)
        assert not writing.done(), writing.result()
        assert m.size() <= 8
        got = dict(m.popitem(timeout=PATIENCE) for _ in range(300))
        assert repr(writing.result()) == "300"
    assert sorted(got) == list(range(300))
    for key, (tokens, image) in got.items():
        assert tokens.tolist() == list(range(key % 3 + 1)) and (image == key).all()
    with pytest.raises(libstage.InvalidArgument, match="no column 'key'"):
        libstage.ray.write(ray.data.range(1), m, key="key")
    with pytest.raises(TypeError, match="not list and Sharded"):
        libstage.ray.write([1], m)


def test_the_manuals_blocks_run(cluster):
    page = SOURCE / "docs/ray.md"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    code = "\n".join(blocks).replace("ray.init()", "ray.init(ignore_reinit_error=True)")
    assert blocks
    exec(compile(code, page, "exec"), {"__name__": "__main__"})


def test_the_secret_is_in_no_file_command_line_or_environment(cluster, stage):
    m = stage.map("secretive", ["int64"])
    with pytest.raises(ZeroDivisionError) as raised:
        cluster.run(SECOND, lambda *args: (print(args, vars(args[0].on())), 1 / 0), stage, m)
    secret = stage.on().site.secret
    assert secret not in str(raised.value)
    logs = [path for path in pathlib.Path("/run").rglob("*") if path.is_file()]
    assert any(b"libstage.ray.Session" in path.read_bytes() for path in logs if ".out" in path.name)
    processes = [*pathlib.Path("/proc").glob("*/cmdline"), *pathlib.Path("/proc").glob("*/environ")]
    for path in logs + processes:
        with contextlib.suppress(OSError):  # A process has ended, or the file is a namespace.
            assert secret.encode() not in path.read_bytes(), path


def test_ray_has_looked_for_no_way_out(cluster):
    logs = [path for path in pathlib.Path("/run/ray").rglob("logs/*") if path.is_file()]
    assert logs and not [path for path in logs if b"external connectivity" in path.read_bytes()]


def test_a_workers_failure_reaches_the_trainer(cluster):
    from libstage.torch import DataLoader

    workers = libstage.ray.Workers(1)
    for bad, message in [({}, "dynamic"), ({"num_workers": 2}, "sets num_workers")]:
        with pytest.raises(ValueError, match=message):
            DataLoader(range(4), workers=workers, **bad)
    loader = DataLoader(range(4), schedule="dynamic", workers=workers, collate_fn=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))
    loader.close()


class Gated:
    """Noisy samples, each of which says whether the second node made it.

    If `gated`, that node gets stuck in its second batch, and until then the head makes none.
    """

    STUCK = pathlib.Path("/run/stuck")

    def __init__(self, gated):
        self.gated, self.made = gated, 0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        import torch

        second = self.gated and ray.util.get_node_ip_address() == SECOND
        self.made += 1
        if second and self.made > 4:
            self.STUCK.touch()
            threading.Event().wait()
        until(lambda: second or not self.gated or self.STUCK.exists())
        return torch.randn(3, 32, 32) + index, np.random.rand(), second


def gated_batches(**where):
    import torch

    from libstage.torch import DataLoader

    dataset, generator = Gated("workers" in where), torch.Generator().manual_seed(7)
    return iter(DataLoader(dataset, 4, True, generator=generator, schedule="dynamic", **where))


def test_a_lost_node(cluster, stage):
    """One loss serves for both a loader and a sharded map, since it takes a peer timeout."""
    batches = gated_batches(workers=libstage.ray.Workers(2), timeout=PATIENCE)
    until(Gated.STUCK.exists)
    got = [next(batches)]
    m, placed = stage.map("lossy", ["int64"]), stage.map("there", ["int64"], node=SECOND)
    here, there = key_on(stage, m, HEAD), key_on(stage, m, SECOND)
    named = pytest.raises(libstage.Disconnected, match=f"{cluster.ids[SECOND]} at {SECOND}")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(m.pop, there)
        until_parked(stage.on(SECOND).map("lossy"))
        cluster.lose_second()
        m.put(here, 1)
        assert m.popitem()[0] == here
        with named:
            waiting.result(PATIENCE)
    with named:
        m.put(there, 2)
    with pytest.raises(libstage.Disconnected, match=SECOND):
        placed.size()
    m.put(here, 3)
    assert cluster.run(HEAD, lambda m: m.popitem()[0], m) == here

    got += batches
    assert sum(bool(batch[2].all()) for batch in got) == 1
    for remote, local in zip(got, gated_batches(num_workers=0), strict=True):
        assert remote[0].equal(local[0]) and remote[1].equal(local[1])
