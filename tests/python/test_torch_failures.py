"""What the trainer sees when a worker fails, and what workers do when the trainer dies."""

import multiprocessing
import os
import signal
import threading

import pytest

pytest.importorskip("torch")


from torch.utils import data

import libstage
from libstage.torch import DataLoader, _host
from torch_datasets import Filled, at, die, dying_once_at, hang


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def raiser(error):
    def read_sample(*_):
        raise error

    return read_sample


def outcomes(loader):
    """Each batch's number, or the type and first line of the error in its place."""
    batches, seen = iter(loader), []
    for _ in range(len(loader)):
        try:
            seen.append(int(next(batches)[0, 0]))
        except Exception as error:
            assert "in read_sample" in str(error)
            seen.append((type(error), str(error).splitlines()[0]))
    assert next(batches, None) is None
    return seen


@pytest.mark.parametrize("error", [KeyError("k"), OSError(5, "disk"), TwoPartError(1, 2)], ids=repr)
def test_exception_arrives_as_in_pytorch(error):
    dataset = Filled(5, hook=at(3, raiser(error)))
    ours = outcomes(DataLoader(dataset, num_workers=2))
    assert ours == outcomes(data.DataLoader(dataset, num_workers=2))
    assert [type(each) for each in ours] == [int, int, int, tuple, int]


def test_an_exception_leaves_no_worker_behind():
    with pytest.raises(KeyError):
        list(DataLoader(Filled(4, hook=raiser(KeyError())), num_workers=1))
    assert multiprocessing.active_children() == []


def test_exception_of_a_local_class():
    class LocalError(Exception):
        pass

    with pytest.raises(RuntimeError, match="LocalError: oops"):
        list(DataLoader(Filled(1, hook=raiser(LocalError("oops"))), num_workers=1))


def test_exception_in_worker_init_fn():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(Filled(2), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


def test_batch_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        list(DataLoader(Filled(2), num_workers=1, collate_fn=lambda batch: (x for x in batch)))


def test_batch_that_the_pool_cannot_hold(monkeypatch):
    loader = DataLoader(Filled(1, shape=(8 << 20,)), num_workers=1)
    monkeypatch.setitem(_host._sessions, os.getpid(), libstage.open(pool_limit=16 << 20))
    with pytest.raises(MemoryError, match="worker process 0"):
        list(loader)


def test_a_worker_does_not_run_the_trainers_handler():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(RuntimeError, match="signal 15"):
            list(
                DataLoader(
                    Filled(1, hook=lambda _: signal.raise_signal(signal.SIGTERM)), num_workers=1
                )
            )
    finally:
        signal.signal(signal.SIGTERM, before)


def test_timeout_leaves_the_iterator_usable():
    go = multiprocessing.Event()
    batches = iter(DataLoader(Filled(1, hook=at(0, go.wait)), num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        next(batches)
    go.set()
    batches._timeout = 0
    assert len(list(batches)) == 1


@pytest.mark.parametrize("in_order", [True, False])
def test_death_names_the_worker(in_order):
    batches = iter(DataLoader(Filled(8, hook=at(3, die)), num_workers=2, in_order=in_order))
    message = r"^DataLoader worker \(pid\(s\) \d+\) exited unexpectedly: worker 1 .* signal 9"
    # The second attempt must not look like the end of the epoch.
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message) as caught:
            list(batches)
        pid = batches._workers[1].pid
        assert f"DataLoader worker (pid {pid}) is killed by signal: " in str(caught.value.__cause__)
    assert multiprocessing.active_children() == []


def test_death_is_seen_while_waiting_for_another_worker():
    dataset = Filled(2, hook=lambda index: (hang, die)[index]())
    with pytest.raises(RuntimeError, match="worker 1 "):
        list(DataLoader(dataset, num_workers=2))


def test_death_of_a_worker_that_other_code_has_reaped():
    batches = iter(DataLoader(Filled(2, hook=hang), num_workers=1))
    (worker,) = batches._workers
    worker.kill()
    os.waitpid(worker.pid, 0)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        next(batches)
    # Or multiprocessing would list it for ever.
    worker._popen.returncode = -signal.SIGKILL


def test_death_before_connecting(monkeypatch):
    monkeypatch.setattr("libstage.torch._worker.connect", lambda endpoint: os._exit(7))
    with pytest.raises(RuntimeError, match=r"worker 0 .* exit status 7"):
        list(DataLoader(Filled(2), num_workers=1))


def test_persistent_workers_are_hired_again_after_a_death(tmp_path):
    dataset = Filled(4, hook=dying_once_at({2}, tmp_path))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)
    assert outcomes(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("in_order", [True, False])
def test_restart_makes_the_missing_batches(in_order, tmp_path):
    deaths = {0, 3, 4, 10, 16, 22, 23}
    dataset = Filled(24, hook=dying_once_at(deaths, tmp_path))
    seen = outcomes(DataLoader(dataset, num_workers=2, restart_workers=True, in_order=in_order))
    assert (seen if in_order else sorted(seen)) == list(range(24))
    assert {int(mark.name) for mark in tmp_path.iterdir()} == deaths


def test_restart_gives_up_on_a_batch_that_always_kills():
    with pytest.raises(RuntimeError, match=r"worker 0 .* after 3 restarts"):
        list(DataLoader(Filled(4, hook=at(2, die)), num_workers=1, restart_workers=True))


def test_a_trainer_that_is_stopped_gets_each_batch_once():
    def stop_trainer():
        os.kill(os.getppid(), signal.SIGSTOP)
        threading.Timer(0.6, os.kill, (os.getppid(), signal.SIGCONT)).start()

    def train():
        loader = DataLoader(Filled(4, (2,), at(1, stop_trainer)), num_workers=1)
        assert outcomes(loader) == [0, 1, 2, 3]

    trainer = multiprocessing.get_context("fork").Process(target=train)
    trainer.start()
    trainer.join()
    assert trainer.exitcode == 0


def test_workers_exit_when_the_trainer_dies():
    pids = multiprocessing.SimpleQueue()

    def hook(index):
        pids.put(os.getpid())
        # One worker is left stuck in the dataset, and the other waiting for a task.
        if index == 0:
            hang()

    trainer = multiprocessing.get_context("fork").Process(
        target=lambda: list(DataLoader(Filled(2, hook=hook), num_workers=2))
    )
    # The trainer and its workers inherit this pipe, which closes when the last of them has gone.
    reader, writer = multiprocessing.Pipe(duplex=False)
    trainer.start()
    writer.close()
    assert pids.get() != pids.get()
    os.kill(trainer.pid, signal.SIGKILL)
    trainer.join()
    assert reader.poll(30)
