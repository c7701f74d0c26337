"""PyTorch's CUDA tensors and the loader's `device` on the stand-in driver, for test_torch_gpu.py.

PyTorch's runtime cannot start on that driver. Its DLPack code and its views need no runtime, so
with the current device and stream played here, it makes true CUDA tensors of the stand-in's memory.
No kernel can run on them: they are read back by a put.
"""

import contextlib
import ctypes
import itertools
import multiprocessing
import sys
import time
import types

import torch
from torch.nn.utils import rnn
from torch.utils import data

import libstage
import libstage.torch
from gpu_cases import cuda, side_stream
from libstage.torch import DataLoader
from torch_datasets import Filled, assert_same
from waiting import until

HOSTED = []
LIBC = ctypes.CDLL(None)
STREAMS = types.SimpleNamespace(current=0, capturing=False)


def play_the_runtime():
    """The current device is another than the tensors', unless a block has changed it."""
    current = [1]

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_stream = lambda _=None: types.SimpleNamespace(cuda_stream=STREAMS.current)
    torch.cuda.default_stream = lambda _=None: types.SimpleNamespace(cuda_stream=0)
    torch.cuda.current_device = lambda: current[-1]
    torch.cuda.device = device
    torch.cuda.is_current_stream_capturing = lambda: STREAMS.capturing


def download(session, tensor):
    assert tensor.device == torch.device("cuda:0")
    host = session.map(f"host {tensor.dtype}", [tensor.dtype])
    (copy,) = host.pop(host.put(None, tensor))
    return torch.from_dlpack(copy).clone()


def check_tensors(session, dtype):
    gpu = session.map(str(dtype), [dtype], device="cuda:0")
    for value in (torch.arange(6000).reshape(3, -1).to(dtype), torch.tensor(7, dtype=dtype)):
        (result,) = gpu.get(gpu.put(None, value))
        # Before 2.9, PyTorch cannot import what is read-only.
        result.readonly &= torch.__version__ >= "2.9"
        tensor = torch.from_dlpack(result)
        assert (tensor.dtype, tensor.data_ptr()) == (dtype, result.data_ptr())
        assert_same(download(session, tensor), value)
        assert gpu.pop(gpu.put(None, tensor))[0].data_ptr() == result.data_ptr()


def check_loader(session, workers):
    dataset = data.StackDataset(image=Filled(10), label=range(10))
    loader = DataLoader(dataset, batch_size=4, num_workers=workers, device="cuda:0")
    for _ in range(2):
        ours = [{name: download(session, b[name]) for name in b} for b in list(loader)]
        assert_same(ours, list(data.DataLoader(dataset, batch_size=4)))


def keep_busy(seconds):
    """Queue work on the default stream, as a long step does."""
    with side_stream():
        cuda("cuLaunchHostFunc", None, LIBC.usleep, ctypes.c_void_p(int(seconds * 1e6)))


def megabytes(count, **options):
    return DataLoader(Filled(count, (1 << 18,)), None, device="cuda:0", **options)


def recording(real):
    def open_session(*args, **options):
        session = real(*args, **options)
        if "spin" in options:
            HOSTED.append(session)
        return session

    return open_session


def server():
    """The session in which a loader hosts its server."""
    return HOSTED[-1]


def card():
    return server().pools()[1]


def check_a_trainer_far_ahead(workers):
    """The card is still on the first step, while the trainer queues one after another."""
    batches = iter(megabytes(70, num_workers=workers))
    # Take the memory first, since the calls that take it wait for the card.
    list(itertools.islice(batches, 30))
    until(lambda: card()["buffers"] <= 2 * workers)
    keep_busy(0.5)
    taken = [card()["buffers"] for _ in batches]
    # The window, two batches that wait for the stream, the one in hand and the next.
    assert len(taken) == 40 and max(taken) <= 2 * workers + 4, taken


def check_between_epochs(workers):
    loader = megabytes(6, num_workers=workers)
    for _ in range(2):
        resident = max(card()["resident"] for _ in loader)
        # The server frees the card's memory, on another thread, once no map is on the card.
        assert any("GPU" in each["device"] for each in server().maps())
        assert card()["resident"] == resident > 0
    del loader
    until(lambda: server().maps() == [] and card()["resident"] == 0)


def check_a_prefetcher(workers):
    """It asks for a batch on a side stream, and the step reads that on the default stream."""
    batches = iter(megabytes(1, num_workers=workers))
    with side_stream() as side:
        STREAMS.current = side.value
        batch = next(batches)
        STREAMS.current = 0
        step_ends = time.monotonic() + 0.3
        keep_busy(0.3)
        del batch
        until(lambda: card()["buffers"] == 0)
        assert time.monotonic() >= step_ends


def check_batches_inside_a_capture(workers):
    """No release ends until the capture does, so a trainer that waited for one would hang."""
    batches = iter(DataLoader(Filled(6), None, num_workers=workers, device="cuda:0"))
    graph = ctypes.c_void_p()
    with side_stream() as side:
        cuda("cuStreamBeginCapture_v2", side, 0)
        STREAMS.current, STREAMS.capturing = side.value, True
        assert sum(1 for _ in batches) == 6
        STREAMS.current, STREAMS.capturing = 0, False
        cuda("cuStreamEndCapture", side, ctypes.byref(graph))
        cuda("cuGraphDestroy", graph)
        until(lambda: card()["buffers"] == 0)


def check_tensors_that_stay_on_the_cpu(workers):
    def collate(samples):
        packed = rnn.pack_sequence(samples)
        return packed, libstage.torch.keep_on_cpu(torch.arange(5000)[10:]), packed.data

    samples = [torch.ones(3, 2), torch.zeros(1, 2)]
    loader = DataLoader(
        samples, 2, num_workers=workers, collate_fn=rnn.pack_sequence, device="cuda:0"
    )
    (packed,) = loader
    assert packed.data.is_cuda and packed.batch_sizes.tolist() == [2, 1, 1]
    loader.collate_fn = collate
    ((packed, lengths, same),) = loader
    assert lengths.tolist() == list(range(10, 5000)) and same.data_ptr() == packed.data.data_ptr()
    with libstage.open() as session:
        assert_same(download(session, same), rnn.pack_sequence(samples).data)


def check_batches(workers):
    with libstage.open() as session:
        for each in (torch.float32, torch.bfloat16, torch.bool) if workers else ():
            check_tensors(session, each)
        check_loader(session, workers)


CASES = {
    "batches": check_batches,
    "a trainer far ahead": check_a_trainer_far_ahead,
    "between epochs": check_between_epochs,
    "a prefetcher": check_a_prefetcher,
    "batches inside a capture": check_batches_inside_a_capture,
    "tensors that stay on the CPU": check_tensors_that_stay_on_the_cpu,
}


def run(case):
    play_the_runtime()
    libstage.open = recording(libstage.open)
    for workers in 2, 0:
        case(workers)


if __name__ == "__main__":
    # Each in a child, so that PyTorch is imported once and no case meets another's memory.
    failed = []
    for name, each in CASES.items():
        child = multiprocessing.get_context("fork").Process(target=run, args=(each,))
        child.start()
        child.join()
        failed += [name] if child.exitcode else []
    sys.exit(f"failed: {failed}" if failed else 0)
