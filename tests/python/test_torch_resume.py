"""state_dict() and load_state_dict(), against an undisturbed run and against torchdata."""

import io
import itertools
import multiprocessing
import random
import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

from libstage.torch import DataLoader
from torch_datasets import Filled, Uneven, assert_same, draws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def run(make, stops):
    """Give two epochs, and for each stop the state and how many batches came before it."""
    torch.manual_seed(5)
    loader, seen, states = make(), [], {}
    for step, batch in enumerate(loader, 1):
        seen.append(batch)
        if step in stops:
            states[step] = through_a_file(loader.state_dict()), step
    states["end"] = through_a_file(loader.state_dict()), len(seen)
    return seen + list(loader), states


def resume(make, state, epochs):
    torch.manual_seed(6)
    loader = make()
    loader.load_state_dict(state)
    return [batch for _ in range(epochs) for batch in loader]


def check(make, stops, make_again=None):
    seen, states = run(make, stops)
    assert len(states) == len(stops) + 1
    for stop, (state, before) in states.items():
        assert_same(resume(make_again or make, state, 1 if stop == "end" else 2), seen[before:])
    return seen


WORKERS = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)


@WORKERS
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffled_epoch_and_the_next(workers, own_generator):
    def make():
        generator = torch.Generator().manual_seed(torch.initial_seed()) if own_generator else None
        return DataLoader(range(26), 3, shuffle=True, generator=generator, **workers)

    seen = check(make, (2, 9))
    assert seen[0].tolist() != seen[9].tolist()


def test_what_is_skipped_is_not_loaded():
    loads = multiprocessing.Array("i", 12)

    def count(index):
        loads[index] += 1

    _, states = run(lambda: DataLoader(Filled(12)), [7])
    resume(lambda: DataLoader(Filled(12, hook=count), num_workers=2), states[7][0], 1)
    assert list(loads) == [0] * 7 + [1] * 5


def test_resuming_twice_and_before_the_first_batch():
    def make():
        return DataLoader(range(9), shuffle=True, num_workers=1)

    seen, states = run(make, [2])
    state = states[2][0]
    for taken in 0, 3:
        loader = make()
        loader.load_state_dict(state)
        assert_same(loader.state_dict(), state)
        list(itertools.islice(loader, taken))
        state = loader.state_dict()
    assert_same(resume(make, state, 2), seen[5:])
    loader = make()
    state = loader.state_dict()
    assert_same(list(loader), resume(make, state, 1))


def test_out_of_order():
    go = multiprocessing.Event()
    dataset = Filled(8, hook=lambda index: index == 2 and go.wait())
    loader = DataLoader(dataset, None, num_workers=2, in_order=False)
    batches = iter(loader)
    seen = [int(next(batches)[0]) for _ in range(5)]
    state = loader.state_dict()
    go.set()
    rest = resume(lambda: DataLoader(dataset, None, num_workers=2, in_order=False), state, 1)
    assert sorted(seen + [int(each[0]) for each in rest]) == list(range(8))


class Counting(data.IterableDataset):
    """Keeps its place in itself, and rewinds at its end. Its workers run out at different times."""

    place = 0

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        while self.place < (9, 3)[worker]:
            self.place += 1
            yield 100 * worker + self.place
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Cursor:
    place = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        if self.place > 9:
            raise StopIteration
        return self.place

    state_dict, load_state_dict = Counting.state_dict, Counting.load_state_dict


class WithCursor(data.IterableDataset):
    """Its iterator keeps the place."""

    def __iter__(self):
        return Cursor()


def streaming():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"number": list(range(13))})
    return table.to_iterable_dataset(num_shards=4).map(lambda row: {"twice": 2 * row["number"]})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Counting, WithCursor, streaming])
def test_a_stateful_dataset_is_resumed_as_by_torchdata(kind, workers, stateful):
    def outcomes(loader_class):
        def make():
            return loader_class(kind(), 2, num_workers=workers)

        seen, states = run(make, (3, 5))
        # Not torchdata's after 5, where it repeats a worker that has ended and rewound itself.
        for stop in (3, 5) if loader_class is DataLoader else (3,):
            assert_same(resume(make, states[stop][0], 1), seen[stop : len(seen) // 2])
        return seen, resume(make, states["end"][0], 1)

    assert_same(outcomes(DataLoader), outcomes(stateful.StatefulDataLoader))


def test_a_stateful_dataset_does_not_start_over():
    class Strict(Counting):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.loaded = True

        def __iter__(self):
            return ((each, hasattr(self, "loaded")) for each in super().__iter__())

    def make():
        return DataLoader(Strict(), None, num_workers=1)

    _, states = run(make, [7])
    assert resume(make, states[7][0], 1) == [[8, True], [9, True]]


@WORKERS
def test_another_iterable_dataset_is_replayed_with_its_random_streams(workers):
    def make():
        return DataLoader(Uneven(), 2, **workers)

    random.seed(1)
    loader = make()
    list(loader)
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    state = through_a_file(loader.state_dict())
    rest = list(batches)
    draws()
    assert rest
    assert_same(resume(make, state, 1), rest)


class Unrepeatable(data.Sampler):
    """Only its own state can bring its order back. It rewinds at its end."""

    def __init__(self):
        self.order, self.place = random.SystemRandom().sample(range(11), 11), 0

    def __iter__(self):
        while self.place < len(self.order):
            self.place += 1
            yield self.order[self.place - 1]
        self.order, self.place = self.order[::-1], 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["own", "unbatched", "random", "distributed"])
def test_a_stateful_sampler(kind, workers, stateful):
    samplers = {
        "random": lambda: stateful.sampler.RandomSampler(range(11)),
        "distributed": lambda: stateful.sampler.StatefulDistributedSampler(range(22), 2, 1),
    }

    def make():
        sampler, size = samplers.get(kind, Unrepeatable)(), None if kind == "unbatched" else 3
        return DataLoader(range(22), size, sampler=sampler, num_workers=workers)

    check(make, (1, 4))


@pytest.mark.parametrize(("samples", "batch_size"), [(9, 2), (8, 3)])
def test_a_state_of_other_sizes_gets_a_warning(samples, batch_size):
    _, states = run(lambda: DataLoader(range(9), 3), [1])
    loader = DataLoader(range(samples), batch_size)
    with warnings.catch_warnings(action="error"):
        loader.load_state_dict(states["end"][0])
        DataLoader(range(9), 3).load_state_dict(states[1][0])
    with pytest.warns(UserWarning, match="may miss or repeat samples"):
        loader.load_state_dict(states[1][0])


def test_the_generator_of_a_sampler_inside_others():
    def make():
        inner = data.RandomSampler(range(24), generator=torch.Generator())
        inner.generator.manual_seed(torch.initial_seed())
        nested = data.BatchSampler(data.BatchSampler(inner, 2, False), 3, False)
        return DataLoader(torch.arange(24), batch_sampler=nested)

    check(make, (2,))


def test_mistakes():
    _, states = run(lambda: DataLoader(Counting(), num_workers=1), [1])
    with pytest.raises(ValueError, match="cannot be loaded with num_workers=2"):
        DataLoader(Counting(), num_workers=2).load_state_dict(states[1][0])
    with pytest.raises(ValueError, match="not from the state_dict"):
        DataLoader(Counting()).load_state_dict({"_num_yielded": 3})

    class Broken(Counting):
        def state_dict(self):
            raise NotImplementedError("not yet")

    loader = DataLoader(Broken(), num_workers=1)
    assert len(list(loader)) == 9
    with pytest.raises(RuntimeError, match="cannot be saved: NotImplementedError: not yet"):
        loader.state_dict()
