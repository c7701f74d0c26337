"""share=: several trainers get the same batches from one set of workers."""

import itertools
import multiprocessing
import os

import pytest

pytest.importorskip("torch")

from torch.utils import data

from libstage.torch import DataLoader, _share
from torch_datasets import Filled, Loads, at, die, hang, is_served
from waiting import until

fork = multiprocessing.get_context("fork")
serials = itertools.count()


@pytest.fixture
def shared():
    """Makes loaders under one name, and checks that the service ends with them."""
    name, made = f"test-{os.getpid()}-{next(serials)}", []

    def make(dataset, trainers, **options):
        made.append(DataLoader(dataset, num_workers=2, share=name, trainers=trainers, **options))
        return made[-1]

    yield make
    for loader in made:
        loader.close()
    until(lambda: not is_served(f"loader-share-{name}"))


def numbers(batches):
    return [int(batch[0, 0]) for batch in batches]


@pytest.mark.parametrize("persistent", [False, True])
def test_each_sample_is_loaded_once_for_all(shared, persistent):
    dataset, orders = Loads(12), []
    loaders = [shared(dataset, 3, shuffle=True, persistent_workers=persistent) for _ in range(3)]
    for _ in range(2):
        steps = list(zip(*loaders, strict=True))
        for step in steps:
            # A trainer may write to its batch.
            step[0].add_(100)
        first, second, third = map(numbers, zip(*steps, strict=True))
        assert [each - 100 for each in first] == second == third
        orders.append(second)
    assert orders[0] != orders[1] and sorted(orders[1]) == list(range(12))
    assert list(dataset.counts) == [2] * 12
    assert loaders[0].stats()["batches"] == 12


@pytest.mark.parametrize("victim", ["founder", "other"])
def test_the_others_finish_when_one_is_killed(shared, victim):
    dataset, joined = Loads(20), fork.Event()

    def doomed():
        batches = iter(shared(dataset, 2))
        joined.set()
        next(batches)
        die()

    loader, process = shared(dataset, 2), fork.Process(target=doomed)
    batches = iter(loader) if victim == "other" else None
    process.start()
    assert joined.wait(60)
    assert numbers(batches or loader) == numbers(loader) == list(range(20))
    process.join()
    assert (process.exitcode, list(dataset.counts)) == (-9, [2] * 20)


def test_the_fastest_runs_a_bounded_way_ahead(shared):
    dataset = Loads(40)
    fast, slow = (iter(shared(dataset, 2)) for _ in range(2))
    taken = [next(fast)]
    fast._timeout = 0.3
    with pytest.raises(RuntimeError, match="timed out"):
        taken.extend(fast)
    assert len(taken) <= 3 and sum(dataset.counts) <= 3 + 4
    # One that breaks out holds nobody back.
    fast._timeout = 0
    del slow
    assert numbers([*taken, *fast]) == list(range(40))


def test_set_epoch_reaches_the_workers(shared):
    sampler = data.DistributedSampler(range(9), 1, 0)
    loader = shared(Filled(9), 1, sampler=sampler)
    for epoch in 4, 5:
        sampler.set_epoch(epoch)
        assert numbers(loader) == list(sampler)


def test_errors_reach_every_trainer(shared):
    dataset = Filled(4, hook=lambda index: 1 / index)
    for batches in [iter(shared(dataset, 2)) for _ in range(2)]:
        with pytest.raises(ZeroDivisionError, match="worker process 0"):
            next(batches)
        assert numbers([next(batches)]) == [1]


def test_a_workers_death_is_an_error(shared):
    batches = iter(shared(Filled(4, hook=at(2, die)), 1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            list(batches)


def test_mistakes(shared, monkeypatch):
    monkeypatch.setattr(_share, "GRACE_SECONDS", 0)
    monkeypatch.setattr("libstage.torch._worker_pool.GRACE_SECONDS", 0)
    with pytest.raises(ValueError, match="share needs trainers.*not '2'"):
        shared(Filled(4), "2")
    # The service must also end while a worker is stuck.
    loader = shared(Filled(4, hook=hang), 1)
    batches = iter(loader)
    with pytest.raises(ValueError, match="is in use with .*'batch_size': 1"):
        iter(shared(Filled(4), 1, batch_size=2))
    with pytest.raises(ValueError, match="has had its 1 trainers"):
        iter(shared(Filled(4), 1))
    with pytest.warns(UserWarning, match="cannot resume"):
        loader.load_state_dict(loader.state_dict())
    del batches
