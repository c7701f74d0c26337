"""What other code can see of the loader and its iterator is as in PyTorch."""

import copy
import gc
import multiprocessing
import pickle
import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data
from torch.utils.data import dataloader

from libstage.torch import DataLoader
from torch_datasets import Filled


@pytest.mark.parametrize("name", ["device", "restart_workers", "schedule", "share", "stats"])
@pytest.mark.parametrize("value", ["cuda", torch.device("meta")], ids=str)
def test_a_subclass_may_use_our_names(name, value):
    class Before(DataLoader):
        def __init__(self):
            setattr(self, name, value)
            super().__init__(range(2))

    class After(DataLoader):
        def __init__(self):
            super().__init__(range(2))
            setattr(self, name, value)

    computed = type("Computed", (DataLoader,), {name: property(lambda _: value)})
    for loader in Before(), After(), computed(range(2)):
        assert getattr(loader, name) == value
        assert [batch.tolist() for batch in loader] == [[0], [1]]


def test_an_option_can_be_set_later_and_survives_a_copy():
    loader = DataLoader(Filled(2), num_workers=1, timeout=5)
    assert (loader.device, loader.restart_workers) == (torch.device("cpu"), False)
    loader.restart_workers = True
    loader.timeout = 60
    list(loader)
    for each in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert (each.restart_workers, each.timeout, len(list(each))) == (True, 60, 2)


def test_the_iterator_is_pytorchs():
    loader = DataLoader(Filled(9), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    assert loader._iterator is batches is iter(loader)
    assert isinstance(batches, dataloader._MultiProcessingDataLoaderIter)
    assert isinstance(iter(DataLoader([])), dataloader._SingleProcessDataLoaderIter)
    next(batches)
    assert (batches._num_yielded, len(batches), batches._dataset) == (1, 9, loader.dataset)
    assert [worker.is_alive() for worker in batches._workers] == [True, True]
    batches._shutdown_workers()
    assert [worker.exitcode for worker in batches._workers] == [0, 0]
    assert batches._shutdown and list(batches) == []


def test_the_batch_size_can_change_within_an_epoch():
    def sizes(kind):
        loader = kind(range(12), 2)
        for batch in loader:
            loader.batch_sampler.batch_size += 1
            yield len(batch)

    assert list(sizes(DataLoader)) == list(sizes(data.DataLoader))


def test_a_profiler_sees_each_batch():
    def events(kind):
        with torch.autograd.profiler.profile() as profile:
            list(kind(range(2), num_workers=1))
        return [each.name for each in profile.function_events if "DataLoader" in each.name]

    assert events(DataLoader) == events(data.DataLoader) != []


def test_dropping_the_iterator_ends_persistent_workers():
    loader = DataLoader(Filled(1), num_workers=1, persistent_workers=True)
    list(loader)
    loader._iterator = None
    assert multiprocessing.active_children() == []
    loader.dataset.shape = (3,)
    assert [batch.shape for batch in loader] == [(1, 3)]


def test_a_dropped_iterator_lets_go_of_the_datasets():
    closed = []

    class Reading(data.IterableDataset):
        def __iter__(self):
            try:
                yield from range(3)
            finally:
                closed.append(True)

    loader = DataLoader(Reading())
    next(iter(loader))
    assert closed == [True]


def test_an_iterator_that_its_dataset_refers_to_is_collected():
    dataset = Filled(9)
    dataset.batches = iter(DataLoader(dataset, num_workers=1))
    del dataset
    gc.collect()
    assert multiprocessing.active_children() == []


class TooLong(data.IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(2))


@pytest.mark.parametrize("workers", [0, 3])
def test_the_same_warnings(workers, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    dataset = TooLong()

    def observe(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            loader = kind(dataset, num_workers=workers, pin_memory=not torch.cuda.device_count())
            len(loader)
            list(loader)
        return [str(each.message) for each in caught if each.category is UserWarning]

    ours = observe(DataLoader)
    assert ours == observe(data.DataLoader)
    assert "was reported to be 1" in ours[-1]
