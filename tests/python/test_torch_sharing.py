"""Beside PyTorch's own use of a card: its copies, streams, graphs and forks."""

import contextlib
import gc
import multiprocessing

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

from libstage.torch import DataLoader
from libstage.torch._host import host as loaders_server
from torch_datasets import Filled
from waiting import until

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a real GPU")

SIZE = 1 << 20
# Cycles: a quarter of a second or more, which is enough to lose any race.
LONG = 5 * 10**8


@pytest.fixture
def gpu(session):
    """A map that has pinned and mapped its memory already, since that may wait for the card."""
    handle = session.map("gpu", ["float32"], device="cuda:0")
    for key in [handle.put(None, filled(0)) for _ in range(4)]:
        handle.pop(key)
    # The same goes for the first launch of each kernel.
    torch.cuda._sleep(1)
    torch.ones(SIZE, device="cuda").fill_(1).add_(1).mul(2).clone()
    torch.cuda.synchronize()
    return handle


def filled(number):
    return np.full(SIZE, number, "float32")


def staged(gpu, number):
    return gpu.pop(gpu.put(None, filled(number)))[0]


def values_in(tensor):
    torch.cuda.synchronize()
    return torch.as_tensor(tensor).cpu().unique().tolist()


def test_a_copy_from_the_pool_is_an_ordinary_one_on_a_card(session, gpu):
    array = session.empty(2 * SIZE, "float32")
    array[:] = 7
    gpu.pop(gpu.put(None, array[:SIZE]))
    assert not torch.from_numpy(array).is_pinned()
    torch.cuda._sleep(LONG)
    copy = torch.from_numpy(array).to("cuda", non_blocking=True)
    array[:] = 9
    assert values_in(copy) == [7]


def test_a_graph_is_captured_while_batches_are_staged_on_a_card(session, gpu):
    static, graph = torch.zeros(SIZE, device="cuda"), torch.cuda.CUDAGraph()
    dropped = torch.from_dlpack(staged(gpu, 1))
    with torch.cuda.graph(graph):
        result = static * 2
        del dropped
        gpu.put_many([(100, filled(2)), (101, filled(3))])
        on_host = gpu.pop(100, to_host=True)[0]
        until(lambda: session.pools()[1]["buffers"] == 1)
    static.copy_(torch.from_dlpack(gpu.pop(101)[0]))
    graph.replay()
    assert (values_in(result), values_in(on_host)) == ([6], [2])


def test_a_graph_is_captured_in_the_middle_of_an_epoch_on_a_card():
    dataset = data.TensorDataset(torch.arange(32.0)[:, None].expand(32, SIZE))
    batches = iter(DataLoader(dataset, num_workers=2, device="cuda"))
    static, graph = next(batches)[0] * 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = static * 2
    for number, (batch,) in enumerate(batches, 1):
        static.copy_(batch)
        graph.replay()
        assert values_in(result) == [2 * number]


def test_a_consumer_that_runs_ahead_takes_bounded_memory_on_a_card(session, gpu):
    firsts = []
    for number in range(100):
        batch = torch.from_dlpack(staged(gpu, number))
        torch.cuda._sleep(LONG // 10)
        firsts.append(batch[0].clone())
    assert [first.item() for first in firsts] == list(range(100))
    assert session.pools()[1]["resident"] <= 48 << 20


@pytest.mark.parametrize("workers", [0, 2])
def test_a_trainer_that_runs_ahead_keeps_the_same_memory_on_a_card(workers):
    loader = DataLoader(Filled(40, (SIZE,)), None, num_workers=workers, device="cuda")
    for _ in range(2):
        firsts = []
        for batch in loader:
            torch.cuda._sleep(LONG // 10)
            firsts.append(batch[0].clone())
        del batch
        assert [first.item() for first in firsts] == list(range(40))
        assert any("GPU" in each["device"] for each in loaders_server().maps())
        assert 0 < loaders_server().pools()[1]["resident"] <= 96 << 20
    loader.close()


def test_a_batch_that_is_fetched_on_a_side_stream_outlasts_its_step_on_a_card(gpu):
    batches = iter(DataLoader(Filled(12, (SIZE,)), None, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        next(batches)
        batch = next(batches)
    torch.cuda._sleep(2 * LONG)
    result = batch.clone()
    del batch
    # Held, so that each takes other memory, and one of them would take the first batch's.
    rest = list(batches)
    assert (values_in(result), values_in(rest[-1])) == ([1], [11])


@pytest.mark.parametrize("side", [False, True])
def test_a_put_waits_for_a_write_in_place_on_a_card(gpu, side):
    tensor = staged(gpu, 1)
    with torch.cuda.stream(torch.cuda.Stream()) if side else contextlib.nullcontext():
        view = torch.from_dlpack(tensor)
        torch.cuda._sleep(LONG)
        view.fill_(2)
    assert np.unique(gpu.pop(gpu.put(None, tensor), to_host=True)[0]).tolist() == [2]


def put_from_the_cpu(handle):
    handle.put(0, torch.ones(3, dtype=torch.bfloat16))


def test_a_forked_child_puts_cpu_tensors_on_a_card(session, gpu):
    handle = session.map("half", ["bfloat16"], device="cuda:0")
    child = multiprocessing.get_context("fork").Process(target=put_from_the_cpu, args=(handle,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert values_in(torch.from_dlpack(handle.pop(0, timeout=0)[0]).float()) == [1]


def test_a_put_waits_for_its_own_stream_alone_on_a_card(session, gpu):
    host, side = session.map("host", ["float32"]), torch.cuda.Stream()
    with torch.cuda.stream(side):
        value = torch.ones(SIZE, device="cuda")
        host.put(0, value)
    torch.cuda._sleep(10 * LONG)
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG // 10)
        host.put(1, value.fill_(2))
    assert not torch.cuda.default_stream().query()
    assert values_in(host.pop(1)[0]) == [2]


def test_a_prefetched_batch_outlasts_its_step_on_a_card(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = torch.from_dlpack(staged(gpu, 1))
    torch.cuda._sleep(2 * LONG)
    result = batch.clone()
    del batch
    gc.collect()
    for _ in range(8):
        staged(gpu, 2)
    assert values_in(result) == [1]


def test_an_import_can_copy_or_name_the_per_thread_stream_on_a_card(gpu):
    tensor = staged(gpu, 1)
    copy = torch.from_dlpack(tensor.__dlpack__(stream=1, copy=True)).add_(1)
    view = torch.from_dlpack(tensor.__dlpack__(stream=2))
    assert (values_in(copy), values_in(view)) == ([2], [1])


def test_a_card_is_found_by_a_uuid_of_the_mig_form_on_a_card(session, gpu):
    name = "cuda:" + session.devices()[1]["uuid"].replace("GPU-", "MIG-")
    assert session.map("mig", ["float32"], device=name).device == gpu.device


def test_large_copies_are_pinned_on_a_card(session, gpu):
    host, card = session.pools()[:2]
    assert (host["pin_failures"], card["bounced"]) == (0, 0) and host["pinned"] >= 4 * SIZE
