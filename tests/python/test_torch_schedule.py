"""The dynamic schedule, and stats()."""

import ctypes
import multiprocessing
import threading
import time

import pytest

pytest.importorskip("torch")

import torch

from libstage.torch import DataLoader, _host, _iterators
from torch_datasets import Filled, assert_same, at, die, draws, dying_once_at
from waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(Filled):
    def __getitem__(self, index):
        return super().__getitem__(index)[:1], *draws()


def dynamic(dataset, workers, **options):
    return DataLoader(dataset, 2, shuffle=True, num_workers=workers, schedule="dynamic", **options)


def two_epochs(*args, **options):
    torch.manual_seed(3)
    loader = dynamic(*args, **options)
    return [*loader, *loader]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_do_not_depend_on_the_workers(persistent, tmp_path):
    expected = two_epochs(Augmented(16), int(persistent), persistent_workers=persistent)
    assert len({float(draw) for batch in expected for each in batch[1:] for draw in each}) == 96
    assert_same(two_epochs(Augmented(16), 3, persistent_workers=persistent), expected)
    deadly = Augmented(16, hook=dying_once_at({1, 6, 7}, tmp_path))
    options = {"persistent_workers": persistent, "restart_workers": True}
    assert_same(two_epochs(deadly, 2, **options), expected)
    assert len(list(tmp_path.iterdir())) == 3


def train(workers, checkpoint, killed_at=None):
    """Train for three epochs, from the checkpoint if there is one."""
    torch.manual_seed(workers if checkpoint.exists() else 0)
    # In a spawned trainer, the default would be to spawn the workers too, which takes seconds.
    loader = dynamic(Augmented(12), workers, multiprocessing_context="fork" if workers else None)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    epoch = step = 0
    if checkpoint.exists():
        epoch, step, weights, position = torch.load(checkpoint)
        model.load_state_dict(weights)
        loader.load_state_dict(position)
    for epoch in range(epoch, 3):  # noqa: B020
        for x, noise, *_ in loader:
            model.zero_grad()
            (model(x / 12)[:, 0] - noise).square().mean().backward()
            for each in model.parameters():
                each.data -= 0.1 * each.grad
            step += 1
            if step == killed_at:
                torch.save((epoch, step, model.state_dict(), loader.state_dict()), checkpoint)
                die()
    return step, dict(model.state_dict())


def test_a_killed_run_ends_with_the_same_weights(tmp_path):
    checkpoint = tmp_path / "checkpoint"
    expected = train(2, checkpoint)
    # Not forked, since autograd refuses a child once it has started its threads.
    killed = multiprocessing.get_context("spawn").Process(target=train, args=(2, checkpoint, 8))
    killed.start()
    killed.join()
    assert killed.exitcode == -9
    for workers in 0, 3:
        assert_same(train(workers, checkpoint), expected)


@pytest.mark.parametrize(("room", "made"), [(1 << 30, 30), (10 * 16_900, 10)])
def test_the_window_stretches_past_a_slow_batch(room, made, monkeypatch):
    monkeypatch.setattr(_iterators, "STRETCH_BYTES", room)
    begun, go = multiprocessing.Value("i"), multiprocessing.Event()

    def hook(index):
        with begun.get_lock():
            begun.value += 1
        if index == 0:
            go.wait()

    def stalled():
        """The trainer and the worker that is not stuck both wait, with no task to be had."""
        return begun.value >= made and len(_host.host().waits()) == 2

    def watch():
        try:
            until(stalled)
            seen.append(begun.value)
        finally:
            go.set()

    seen, watcher = [], threading.Thread(target=watch)
    batches = iter(DataLoader(Filled(30, hook=hook), None, num_workers=2, schedule="dynamic"))
    watcher.start()
    assert [int(batch[0]) for batch in batches] == list(range(30))
    watcher.join()
    assert seen == [made]


def test_a_death_is_an_error_without_restart_workers():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(dynamic(Filled(8, hook=at(3, die)), 2))
    with pytest.raises(RuntimeError, match="after 3 restarts"):
        list(dynamic(Filled(4, hook=at(3, die)), 1, restart_workers=True))


@pytest.mark.parametrize("slow", ["loader", "trainer"])
def test_stats_name_the_bottleneck(slow, monkeypatch):
    # A clock that moves only while the slow side works. The worker must not see the trainer's
    # steps, which may fall in the middle of a batch that it loads ahead.
    clock = multiprocessing.Value("d", lock=False) if slow == "loader" else ctypes.c_double()
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + clock.value)
    asked = multiprocessing.Semaphore(0)

    def work(index):
        if slow == "loader":
            asked.acquire()
            clock.value += 1000

    loader = DataLoader(Filled(4, hook=work), num_workers=1)
    assert loader.stats()["bottleneck"] is None
    batches = iter(loader)
    batches._waiting = asked.release
    for _ in batches:
        clock.value += 1000 * (slow == "trainer")
    stats = loader.stats()
    assert (stats["batches"], stats["bottleneck"], stats["restarts"]) == (4, slow, 0)
    assert round(stats["waited"] / stats["seconds"]) == round(*stats["busy"]) == (slow == "loader")
