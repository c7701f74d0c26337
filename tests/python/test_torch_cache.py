"""cache(): each sample is made once, for all workers, epochs and, with a name, processes."""

import gc
import multiprocessing
import os

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import libstage
from libstage.torch import DataLoader, _host, cache
from torch_datasets import Loads, Tagged, Uneven, assert_same, is_served
from waiting import until

fork = multiprocessing.get_context("fork")


def values(dataset, **options):
    return sorted(int(each[0]) for each in DataLoader(dataset, None, shuffle=True, **options))


def test_each_sample_is_made_once():
    dataset = Loads(20)
    cached = cache(dataset, memory_limit=1 << 20)
    for workers in 2, 2, 0:
        assert values(cached, num_workers=workers) == list(range(20))
    assert list(dataset.counts) == [1] * 20
    assert (len(cached), cached.shape) == (20, dataset.shape)


def test_a_full_cache_keeps_what_it_has():
    dataset = Loads(20)
    cached = cache(dataset, memory_limit=int(5.5 * 4096 * 4))
    for _ in range(3):
        assert values(cached, num_workers=2) == list(range(20))
    assert sorted(dataset.counts) == [1] * 5 + [3] * 15


def test_writing_to_a_sample_leaves_the_cache_alone():
    def sample():
        return torch.ones(5000), np.ones(5000), torch.ones(2).as_subclass(Tagged), "label"

    class Fresh:
        def __getitem__(self, index):
            return sample()

    cached = cache(Fresh())
    for index in 0, 0, np.int64(0), torch.tensor(0), "not a number":
        found = cached[index]
        assert_same(found, sample())
        for each in found[:3]:
            each += 1


def test_the_first_use_leaves_the_dataset_alone():
    table = torch.zeros(2, 5000)
    cache(table)[0].add_(1)
    assert not table.any()


def test_an_index_that_is_too_large_for_a_key():
    assert cache({1 << 63: "hashed"})[1 << 63] == "hashed"


@pytest.mark.parametrize("name", ["sweep/lr=0.1", "tls://é b"])
def test_a_name_is_any_text(name):
    dataset, name = Loads(1), f"{name}{os.getpid()}"
    for each in [cache(dataset, name=name) for _ in range(2)]:
        each[0]
    assert list(dataset.counts) == [1]


def test_a_service_that_cannot_start_says_why(monkeypatch, capfd):
    def refuse(endpoint):
        raise OSError("no room")

    monkeypatch.setattr("libstage.torch._service.host", refuse)
    with pytest.raises(RuntimeError, match="cannot start the service loader-cache-.*: no room"):
        cache(range(3), name=f"refused-{os.getpid()}")
    assert capfd.readouterr().err == ""


def test_its_memory_goes_with_it():
    def caches():
        return [each["keys"] for each in _host.host().maps() if "cache" in each["name"]]

    gc.collect()
    cached = cache(Loads(3))
    values(cached)
    assert caches() == [3]
    del cached
    assert caches() == []


def test_ranks_share_a_name_and_outlive_the_first():
    dataset, name = Loads(10), f"test-{os.getpid()}"
    filled = fork.Event()

    def first_rank():
        cached = cache(dataset, name=name)
        values(cached, num_workers=1)
        filled.set()
        fork.Event().wait()

    first = fork.Process(target=first_rank)
    first.start()
    assert filled.wait(60)
    cached = cache(dataset, name=name)
    with pytest.raises(ValueError, match="is in use with {'samples': 10}"):
        cache(Loads(11), name=name)
    first.kill()
    first.join(60)
    assert values(cached, num_workers=1) == list(range(10))
    assert list(dataset.counts) == [1] * 10
    del cached
    until(lambda: not is_served(f"loader-cache-{name}"))


def test_mistakes():
    with pytest.raises(ValueError, match="map-style"):
        cache(Uneven())
    for limit in 0, "1G":
        with pytest.raises(ValueError, match="memory_limit must be a positive number"):
            cache(range(3), memory_limit=limit)
    with pytest.raises(libstage.TooLarge):
        cache(range(3), name="x" * 200)
