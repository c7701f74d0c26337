"""Where batches live, how long they last, and what an epoch leaves behind."""

import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

from libstage.torch import DataLoader, _host, _worker_pool, empty
from torch_datasets import Filled, at, hang
from waiting import until


def place_of(tensor):
    """The file that a tensor's memory is mapped from, and its offset there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, _, *name = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return " ".join(name), int(offset, 16) + tensor.data_ptr() - start
    raise AssertionError("the tensor is not mapped")


@pytest.fixture(autouse=True)
def own_server(monkeypatch):
    """Other tests' batches are not in its pool."""
    monkeypatch.setattr(_host, "_sessions", {})


def pool_bytes():
    return _host.host().pools()[0]["in_use"]


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def collate_and_locate(samples):
    batch = data.default_collate(samples)
    return batch, place_of(batch)


def test_the_trainer_gets_the_memory_that_the_worker_collated_into():
    ((batch, place),) = DataLoader(Filled(4), 4, num_workers=1, collate_fn=collate_and_locate)
    assert place_of(batch) == place
    assert place[0].startswith("/memfd:")


@pytest.mark.filterwarnings("error")
def test_kept_batches_are_never_overwritten():
    loader = DataLoader(Filled(60), batch_size=None, num_workers=2, persistent_workers=True)
    kept = [batch.add_(epoch * 100) for epoch in range(3) for batch in loader if batch[0] % 2]
    del loader
    gc.collect()
    expected = [[epoch * 100 + index] for epoch in range(3) for index in range(1, 60, 2)]
    assert [batch.unique().tolist() for batch in kept] == expected


@pytest.mark.parametrize("make", [data.default_collate, lambda _: empty(4096)])
@pytest.mark.parametrize("keep", [lambda whole: whole, lambda whole: whole.view(-1).numpy()])
def test_a_collate_fn_may_use_its_tensor_again(make, keep):
    reused = []

    def collate(samples):
        if not reused:
            reused.append(keep(make(samples)))
        reused[0][:] = float(samples[0][0])
        return torch.as_tensor(reused[0])

    batches = list(DataLoader(Filled(4), num_workers=1, collate_fn=collate))
    assert [batch.unique().tolist() for batch in batches] == [[0], [1], [2], [3]]


def test_a_worker_keeps_the_pages_of_its_samples(monkeypatch):
    def faults(_):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        samples = [b"x" * (1 << 20) for _ in range(96)]
        del samples
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    for name in "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES":
        monkeypatch.delenv(name, raising=False)
    first, second = DataLoader(range(2), num_workers=1, collate_fn=faults)
    assert second < first / 10


@pytest.mark.parametrize(("prefetch_factor", "expected"), [(2, [0, 1, 2, 3]), (3, [0, 0, 0, 0])])
def test_a_worker_with_a_short_window_gives_way(prefetch_factor, expected, monkeypatch):
    calls = []
    monkeypatch.setattr("libstage.torch._worker.give_way", calls.append)
    options = {"prefetch_factor": prefetch_factor, "collate_fn": lambda _: len(calls)}
    assert list(DataLoader(range(4), num_workers=1, **options)) == expected


def test_keeping_one_tensor_does_not_keep_its_batch():
    dataset = data.StackDataset(Filled(8, shape=(1 << 18,)), Filled(8))
    loader = DataLoader(dataset, num_workers=1)
    kept = [small for _, small in loader]
    until(lambda: pool_bytes() < 1 << 20)
    assert pool_bytes() >= sum(each.nbytes for each in kept)


def test_a_slice_leaves_the_dataset_behind():
    images = torch.randn(3, 4, 32, 32).contiguous(memory_format=torch.channels_last)
    loader = DataLoader(data.TensorDataset(images), batch_size=None, num_workers=1)
    for (ours,), image in zip(loader, images, strict=True):
        assert torch.equal(ours, image)
        assert (ours.stride(), ours.untyped_storage().nbytes()) == (image.stride(), image.nbytes)


def test_workers_run_a_bounded_way_ahead():
    loader = DataLoader(Filled(100), num_workers=2, prefetch_factor=3)
    batches = iter(loader)
    next(batches)
    session = _host.host()
    # Both workers are waiting for a task.
    until(lambda: len(session.waits()) == 2)
    assert sum(each["puts"] for each in session.maps() if "replies" in each["name"]) == 1 + 6


@pytest.mark.parametrize("persistent", [False, True])
def test_breaking_out_leaves_nothing(persistent):
    list(DataLoader(Filled(1), num_workers=1))
    before = descriptors()
    loader = DataLoader(Filled(100), num_workers=2, persistent_workers=persistent)
    for _ in range(3):
        for _ in loader:
            assert len(multiprocessing.active_children()) == 2
            assert pool_bytes() > 0
            break
    session = _host.host()
    del _
    if persistent:
        del loader
    assert multiprocessing.active_children() == []
    assert session.maps() == []
    until(lambda: session.pools()[0]["in_use"] == 0)
    until(lambda: descriptors() <= before)


def test_idle_loaders_hold_nothing():
    loaders = [DataLoader(Filled(2), num_workers=1) for _ in range(9)]
    list(loaders.pop())
    before = descriptors(), len(os.listdir("/proc/self/task"))
    for loader in loaders:
        list(loader)
    until(lambda: descriptors() <= before[0] and len(os.listdir("/proc/self/task")) <= before[1])
    until(lambda: pool_bytes() == 0)
    assert _host.host().maps() == []


def test_a_second_loader_finds_the_pool_warm():
    places = [
        {place_of(batch) for batch in DataLoader(Filled(1, shape=(1 << 20,)), num_workers=1)}
        for _ in range(4)
    ]
    assert len(set.union(*places)) < len(places)


def test_close_ends_every_iterator():
    loader = DataLoader(Filled(6), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    loader.close()
    assert multiprocessing.active_children() == _host.host().maps() == list(batches) == []
    assert len(list(loader)) == 6


@pytest.mark.parametrize("shared", [False, True])
def test_close_from_a_signal_handler_ends_the_wait(shared, monkeypatch):
    monkeypatch.setattr(_worker_pool, "GRACE_SECONDS", 0.05)
    trainer, asking = os.getpid(), multiprocessing.Event()

    def interrupt(_):
        asking.wait()
        os.kill(trainer, signal.SIGUSR1)
        hang()

    options = {"share": f"closed-{trainer}", "trainers": 1} if shared else {}
    loader = DataLoader(Filled(2, hook=interrupt), num_workers=1, restart_workers=True, **options)
    batches = iter(loader)
    before = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    try:
        asking.set()
        assert list(batches) == []
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert multiprocessing.active_children() == []


def pad_in_place(samples):
    batch = empty((len(samples), 5000), torch.bfloat16).zero_()
    batch[:, :4096] = torch.stack(samples)
    return batch, place_of(batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_empty_is_not_copied(workers):
    ((batch, place),) = DataLoader(Filled(3), 3, num_workers=workers, collate_fn=pad_in_place)
    assert (batch.dtype, batch.sum(1).tolist()) == (torch.bfloat16, [0, 4096, 8192])
    assert place_of(batch) == place
    assert place[0].startswith("/memfd:") == bool(workers)


def test_breaking_out_ends_a_stuck_worker(monkeypatch):
    monkeypatch.setattr(_worker_pool, "GRACE_SECONDS", 0.05)
    next(iter(DataLoader(Filled(2, hook=at(1, hang)), num_workers=1)))
    assert multiprocessing.active_children() == []


LARGE_BATCHES = """
import resource, shutil
from torch_datasets import Filled
from libstage.torch import DataLoader

assert shutil.disk_usage("/dev/shm").total == 64 << 20
assert resource.getrlimit(resource.RLIMIT_NOFILE) == (256, 256)
loader = DataLoader(Filled(64 * 8, shape=(3, 224, 224)), batch_size=64, num_workers=2)
for number, batch in enumerate(list(loader)):
    assert batch.nbytes > 38e6
    expected = list(range(number * 64, number * 64 + 64))
    assert batch.amin((1, 2, 3)).tolist() == batch.amax((1, 2, 3)).tolist() == expected
# More batches in hand than there are descriptors.
print(number + 1, len(list(DataLoader(Filled(300), num_workers=2))))
"""


def test_large_batches_with_little_dev_shm_and_few_descriptors():
    private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("a mount namespace needs root or user namespaces")
    confine = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && ulimit -n 256 && exec "$@"'
    output = subprocess.check_output(
        [*private, "sh", "-c", confine, "-", sys.executable, "-c", LARGE_BATCHES],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert output == b"8 300\n"
