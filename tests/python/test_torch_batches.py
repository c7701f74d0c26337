"""The loader against PyTorch's: the same seed must give the same batches.

STAGE_TEST_FULL=1 runs every combination under spawn and forkserver too, which takes minutes.
"""

import copy
import importlib
import inspect
import itertools
import multiprocessing
import os
import random
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data
from torch.utils.data import datapipes

from libstage.torch import DataLoader
from torch_datasets import (
    Batched,
    Filled,
    Noisy,
    Uneven,
    assert_same,
    collate_oddly,
    draws,
    shift_dataset,
)
from waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
multiprocessing.set_forkserver_preload(["torch_datasets", "libstage.torch"])


def record(loader_type, dataset, epochs, seeded, options):
    """All that a trainer sees, with its own random streams between the batches."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1234)
    generator = torch.Generator().manual_seed(99) if seeded else None
    loader = loader_type(dataset, generator=generator, **options)
    seen = [len(loader)]
    for limit in epochs:
        for batch in itertools.islice(loader, limit):
            seen.append((batch, draws(), generator and generator.get_state()))
        seen.append(draws())
    assert len(seen) > 1 + len(epochs)
    return seen


def compare(dataset, *, epochs=(None, None, None), seeded=False, **options):
    """`epochs` says after how many batches to break out of each."""
    theirs = record(data.DataLoader, dataset, epochs, seeded, options)
    assert_same(record(DataLoader, dataset, epochs, seeded, options), theirs)


def combinations():
    yield from ((None, 0, shuffle, False) for shuffle in (False, True))
    methods = ["fork"]
    if os.environ.get("STAGE_TEST_FULL"):
        methods += ["forkserver", "spawn"]
    else:
        yield from [("forkserver", 2, True, False), ("spawn", 1, True, True)]
    yield from itertools.product(methods, (1, 2, 3), (False, True), (False, True))


@pytest.mark.parametrize(("method", "workers", "shuffle", "persistent"), list(combinations()))
def test_same_batches(method, workers, shuffle, persistent):
    compare(
        Noisy(),
        batch_size=4,
        multiprocessing_context=method,
        num_workers=workers,
        shuffle=shuffle,
        persistent_workers=persistent,
    )


OPTIONS = {
    "drop_last": {"batch_size": 4, "drop_last": True},
    "no batching": {"batch_size": None},
    "generator": {"batch_size": 4, "shuffle": True, "seeded": True},
    "prefetch_factor": {"batch_size": 2, "shuffle": True, "seeded": True, "prefetch_factor": 5},
    "sampler": {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(23), 9)},
    "batch_sampler": {"batch_sampler": [[3], [1, 1, 4], [22, 0]]},
    "worker_init_fn": {"batch_size": 4, "worker_init_fn": shift_dataset},
    "collate_fn": {"batch_size": 8, "collate_fn": collate_oddly},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_same_batches_with(options):
    compare(Noisy(), epochs=(None, None), num_workers=2, persistent_workers=True, **options)


@pytest.mark.parametrize("persistent", [False, True])
def test_same_batches_after_breaking_out(persistent):
    compare(
        Noisy(),
        epochs=(1, 3, None),
        batch_size=2,
        shuffle=True,
        num_workers=2,
        persistent_workers=persistent,
    )


def test_getitems_is_used():
    compare(Batched(), epochs=(None,), batch_size=5, num_workers=2)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0, "batch_size": 3},
        {"num_workers": 2, "batch_size": None, "prefetch_factor": 1},
        {"num_workers": 3, "batch_size": 3, "drop_last": True},
        {"num_workers": 3, "batch_size": 3, "persistent_workers": True},
    ],
    ids=str,
)
def test_iterable_dataset(options):
    compare(Uneven(), epochs=(None, None), **options)


def test_iterable_dataset_out_of_order_loses_nothing():
    loader = DataLoader(Uneven(), batch_size=None, num_workers=3, in_order=False)
    expected = [[worker, step] for worker, steps in enumerate((7, 2, 14)) for step in range(steps)]
    assert sorted(sample[:2] for sample in loader) == expected


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader], ids=["ours", "theirs"])
def test_out_of_order_passes_a_slow_batch(kind):
    go = multiprocessing.Event()
    dataset = Filled(12, hook=lambda index: index == 0 and go.wait())
    batches = iter(kind(dataset, batch_size=None, num_workers=2, in_order=False))
    # The stuck worker holds 0 and 2. From PyTorch 2.7 on, it is given no more.
    early = [1, *range(3, 12)] if torch.__version__ >= "2.7" else [1, 3, 5]
    assert [int(next(batches)[0]) for _ in early] == early
    go.set()
    assert sorted(early + [int(batch[0]) for batch in batches]) == list(range(12))


def test_two_iterators_and_a_copy_of_one_loader():
    loader = DataLoader(Filled(4), batch_size=None, num_workers=1)
    together = zip(loader, loader, copy.deepcopy(loader), strict=True)
    assert [[int(each[0]) for each in step] for step in together] == [[i] * 3 for i in range(4)]


def test_pin_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    pinned = []

    def pin(tensor, *_):
        pinned.append(int(tensor[0, 0]))
        return "pinned", 6 // (2 - pinned[-1])

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    batches = iter(DataLoader(Filled(3), num_workers=1, pin_memory=True))
    # Before the trainer asks.
    until(lambda: pinned == [0, 1])
    assert [next(batches), next(batches)] == [("pinned", 3), ("pinned", 6)]
    with pytest.raises(ZeroDivisionError, match="in pin memory thread for device 0"):
        next(batches)
    assert list(batches) == []
    assert not batches._pin_memory_thread.is_alive()


@pytest.mark.parametrize("persistent", [False, True])
def test_data_pipes(persistent):
    options = {"batch_size": 3, "shuffle": True, "persistent_workers": persistent}
    stream = datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
    compare(stream, epochs=(None, None), num_workers=2, **options)
    compare(datapipes.map.SequenceWrapper(range(7)), epochs=(None,), num_workers=2, **options)


@pytest.mark.parametrize(
    ("name", "dataset", "options"),
    [
        ("device", Noisy(), {"device": "meta"}),
        ("pin_memory", Noisy(), {"device": "cuda", "pin_memory": True}),
        ("restart_workers", Noisy(), {"restart_workers": True}),
        ("restart_workers", Uneven(), {"restart_workers": True, "num_workers": 1}),
        ("schedule", Noisy(), {"schedule": "guided"}),
        ("schedule", Uneven(), {"schedule": "dynamic"}),
        ("share", Noisy(), {"share": "x", "num_workers": 1}),
        ("share", Noisy(), {"share": "x", "trainers": 2}),
        ("trainers", Noisy(), {"trainers": 2}),
        ("prefetch_factor", Noisy(), {"prefetch_factor": 0, "num_workers": 1}),
    ],
)
def test_refuses_by_name(name, dataset, options):
    with pytest.raises(ValueError, match=f"^{name} "):
        DataLoader(dataset, **options)


def test_the_arguments_are_pytorchs():
    def defaults(kind):
        return [
            (p.name, p.kind, p.default)
            for p in inspect.signature(kind.__init__).parameters.values()
        ]

    assert defaults(DataLoader)[:-6] == defaults(data.DataLoader)


def test_a_pytorch_that_lacks_a_private_part(monkeypatch):
    monkeypatch.delattr("torch.utils.data._utils.worker._worker_info")
    monkeypatch.delitem(sys.modules, "libstage.torch._private")
    with pytest.raises(ImportError, match="libstage.torch needs .* lacks: .*_worker_info"):
        importlib.import_module("libstage.torch._private")


def test_a_pytorch_that_is_too_old(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    monkeypatch.delitem(sys.modules, "libstage.torch._private")
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.6 or later, not 2\.5\.1"):
        importlib.import_module("libstage.torch._private")


def test_a_pending_conjugation_is_not_lost():
    z = torch.tensor([1 + 2j]).conj()
    batches = DataLoader([z, z.imag], batch_size=None, num_workers=1)
    assert [batch.tolist() for batch in batches] == [[1 - 2j], [-2]]
