"""GPU tensors, with the driver's own calls in the place of a framework."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import multiprocessing
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import libstage
from libstage import _core, aio
from waiting import until

WORDS = np.arange(1 << 16, dtype="int32").reshape(256, 256)
CASES = {}
BLOCKING, NON_BLOCKING = 0, 1
LEGACY, PER_THREAD = c_void_p(1), c_void_p(2)


def case(function):
    CASES[function.__name__] = function
    return function


def cuda(name, *args):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*args) == 0, name


@contextlib.contextmanager
def side_stream():
    context, stream = c_void_p(), c_void_p()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
    cuda("cuCtxPushCurrent_v2", context)
    cuda("cuStreamCreate", byref(stream), NON_BLOCKING)
    yield stream
    cuda("cuStreamDestroy_v2", stream)
    cuda("cuCtxPopCurrent_v2", byref(context))
    cuda("cuDevicePrimaryCtxRelease_v2", 0)


@contextlib.contextmanager
def held(stream, seconds=20.0):
    """Run a kernel on the stream until the block ends, or for so long. A context is current."""
    module, kernel, gate = c_void_p(), c_void_p(), ctypes.c_int()
    arguments = c_uint64(ctypes.addressof(gate)), c_uint64(int(seconds * 1e9))
    pointers = (c_void_p * 2)(*map(ctypes.addressof, arguments))
    cuda("cuModuleLoadData", byref(module), b"")
    cuda("cuModuleGetFunction", byref(kernel), module, b"hold")
    cuda("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, pointers, None)
    try:
        yield
    finally:
        gate.value = 1
        cuda("cuCtxSynchronize")
        cuda("cuModuleUnload", module)


def assert_not_reused(gpu, address):
    # Too small to be pinned, which would wait for a held stream.
    for _ in range(50):
        assert gpu.pop(gpu.put(None, WORDS[:4]))[0].data_ptr() != address
    assert gpu.session.pools()[1]["buffers"] == 1


def thread_names():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(path.read_text().strip())
    return names


def download(tensor):
    capsule = tensor.__dlpack__(stream=-1, max_version=(1, 0))
    address, device, element, shape, strides = _core.dlpack_inspect(capsule)
    assert (device, element, shape, strides) == ((2, 0), (0, 32, 1), (256, 256), (256, 1))
    host = np.empty_like(WORDS)
    with side_stream() as stream:
        target, size = c_void_p(host.ctypes.data), c_size_t(host.nbytes)
        cuda("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, stream)
        cuda("cuStreamSynchronize", stream)
    return host


class Foreign:
    """Another framework's tensor in device memory."""

    def __init__(self, address):
        self.address = address
        self.streams = []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        return _core.dlpack_export(self, self.address, (2, 0), 0, 32, WORDS.shape, True, 0)


@case
def reads(session, gpu):
    assert session.devices()[1]["name"] == gpu.device
    gpu.put(0, WORDS)
    (tensor,) = gpu.get(0)
    assert (tensor.device, tensor.dtype, tensor.readonly) == ("cuda:0", "int32", True)
    assert np.array_equal(download(tensor), WORDS)
    assert np.array_equal(gpu.pop(0, to_host=True)[0], WORDS)
    for stream in (0, -2):
        with pytest.raises(BufferError):
            tensor.__dlpack__(stream=stream, max_version=(1, 0))
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(tensor)


@case
def small_and_empty(session, gpu):
    for value in (np.int32(7), np.zeros((0, 3), "int32")):
        (tensor,) = gpu.pop(gpu.put(None, value))
        assert (tensor.device, tensor.shape) == ("cuda:0", value.shape)
        assert _core.dlpack_inspect(tensor.__dlpack__(stream=-1))[3] == value.shape
        assert np.array_equal(gpu.pop(gpu.put(None, tensor), to_host=True)[0], value)


@case
def a_tensor_that_was_read_goes_back_by_reference(session, gpu):
    (tensor,) = gpu.pop(gpu.put(None, WORDS))
    for value in (tensor, Foreign(tensor.data_ptr())):
        assert gpu.pop(gpu.put(None, value))[0].data_ptr() == tensor.data_ptr()


@case
def posted_puts_of_both_kinds_of_memory_keep_their_order(session, gpu):
    (tensor,) = gpu.pop(gpu.put(None, WORDS))
    with session.map("gpu", posted=True) as posting:
        for key, value in enumerate([WORDS, tensor, WORDS, tensor], 1):
            assert posting.put(key, value) == key
        posting.put(1, WORDS)
        with pytest.raises(libstage.AlreadyExists, match="posted put of key 1"):
            posting.put(5, tensor)
    for key in range(1, 5):
        found, (array,) = gpu.popitem(to_host=True)
        assert found == key and np.array_equal(array, WORDS)


@case
def a_foreign_tensor_is_put(session, gpu):
    address = c_uint64()
    with side_stream() as stream:
        size = c_size_t(WORDS.nbytes)
        cuda("cuMemAlloc_v2", byref(address), size)
        cuda("cuMemcpyHtoDAsync_v2", address, c_void_p(WORDS.ctypes.data), size, stream)
        cuda("cuStreamSynchronize", stream)
        foreign = Foreign(address.value)
        for handle in (gpu, session.map("host", ["int32"])):
            assert np.array_equal(handle.pop(handle.put(None, foreign), to_host=True)[0], WORDS)
        assert foreign.streams == [1, 1]
        cuda("cuMemFree_v2", address)


@case
def memory_waits_for_the_consumers_stream(session, gpu):
    with side_stream() as stream:
        (tensor,) = gpu.pop(gpu.put(None, WORDS))
        address = tensor.data_ptr()
        capsule = tensor.__dlpack__(stream=stream.value)
        with held(stream):
            del tensor, capsule
            assert_not_reused(gpu, address)
        until(lambda: session.pools()[1]["buffers"] == 0)


def assert_kept_by(stream, gpu, export, after_launch=lambda: None):
    (tensor,) = gpu.pop(gpu.put(None, WORDS))
    address, capsule = tensor.data_ptr(), export(tensor)
    with held(stream):
        after_launch()
        del tensor, capsule
        assert_not_reused(gpu, address)
    until(lambda: gpu.session.pools()[1]["buffers"] == 0)


@case
def a_consumer_may_destroy_its_stream(session, gpu):
    stream = c_void_p()
    with side_stream():
        for flags in (BLOCKING, NON_BLOCKING):
            cuda("cuStreamCreate", byref(stream), flags)
            assert_kept_by(
                stream,
                gpu,
                lambda tensor: tensor.__dlpack__(stream=stream.value),
                lambda: cuda("cuStreamDestroy_v2", stream),
            )


@case
def a_consumer_may_use_its_per_thread_stream(session, gpu):
    with side_stream():
        assert_kept_by(PER_THREAD, gpu, lambda tensor: tensor.__dlpack__(stream=2))


@case
def an_import_on_a_side_stream_covers_the_default_stream(session, gpu):
    def export(tensor):
        # Recorded first, so that the release has no reason to wait for the whole card.
        tensor.record_stream(stream.value)
        return tensor.__dlpack__(stream=stream.value)

    with side_stream() as stream:
        assert_kept_by(LEGACY, gpu, export)


@contextlib.contextmanager
def written_late(gpu):
    """Give a tensor of WORDS that a recorded stream is about to overwrite with WORDS + 1."""
    tensor, update = (gpu.pop(gpu.put(None, WORDS + step))[0] for step in (0, 1))
    pointers = c_uint64(tensor.data_ptr()), c_uint64(update.data_ptr())
    with side_stream() as stream:
        tensor.record_stream(stream.value)
        with held(stream, 0.2):
            cuda("cuMemcpyDtoDAsync_v2", *pointers, c_size_t(WORDS.nbytes), stream)
            holder = [tensor]
            del tensor
            yield holder
        holder.clear()


@case
def a_put_waits_for_a_write_in_place(session, gpu):
    with libstage.open(session.endpoint) as other:
        for handle in (gpu, session.map("host", ["int32"]), other.map("host")):
            with written_late(gpu) as holder:
                key = handle.put(None, holder[0])
                if handle is gpu:
                    assert np.array_equal(download(handle.pop(key)[0]), WORDS + 1)
                else:
                    assert np.array_equal(handle.pop(key)[0], WORDS + 1)


@case
def an_export_can_copy(session, gpu):
    with written_late(gpu) as holder:
        capsule = holder[0].__dlpack__(stream=-1, max_version=(1, 0), copy=True)
        address = _core.dlpack_inspect(capsule)[0]
        assert address != holder[0].data_ptr()
    assert np.array_equal(gpu.pop(gpu.put(None, Foreign(address)), to_host=True)[0], WORDS + 1)


@case
def an_export_can_copy_after_its_session_has_gone(session, gpu):
    with libstage.open() as other:
        handle = other.map("m", ["int32"], device="cuda:0")
        (tensor,) = handle.pop(handle.put(None, WORDS))
    del other, handle
    gc.collect()
    capsule = tensor.__dlpack__(stream=-1, copy=True)
    copy = Foreign(_core.dlpack_inspect(capsule)[0])
    assert np.array_equal(gpu.pop(gpu.put(None, copy), to_host=True)[0], WORDS)
    del tensor, capsule
    # The copy is freed on a thread of the library's, which then ends.
    until(lambda: "stage-gpu-free" not in thread_names())


@case
def a_mig_instance_is_named_by_its_uuid(session, gpu):
    card = session.devices()[2]
    name = "cuda:" + card["uuid"].replace("GPU-", "MIG-")
    assert session.map("mig", ["int32"], device=name).device == card["name"]


@case
def statistics(session, gpu):
    gpu.put_many([(0, WORDS), (1, WORDS[0])])
    gpu.pop(0, to_host=True)
    host, card = session.pools()
    assert (card["copied"], card["bounced"]) == (2 * WORDS.nbytes + 1024, 1024)
    assert host["pinned"] >= WORDS.nbytes and host["pin_failures"] == 0
    assert gpu.stats()["copy_waits"] == 1 and gpu.stats()["copy_wait_time"] > 0


@case
def a_put_of_pytorchs_waits_for_its_current_stream_alone(session, gpu):
    import torch

    from torch_on_standin import play_the_runtime

    play_the_runtime()
    host, passed = session.map("host", ["int32"]), []
    note = ctypes.CFUNCTYPE(None, c_void_p)(passed.append)
    tensor, update = (gpu.pop(gpu.put(None, WORDS + step))[0] for step in (0, 2))
    value = torch.from_dlpack(tensor.__dlpack__(stream=-1))
    with side_stream() as stream:
        torch.cuda.current_stream = lambda device=None: Mock(cuda_stream=stream.value)
        torch.cuda.default_stream = torch.cuda.Event = Mock
        with held(stream, 0.2), held(LEGACY, 5):
            cuda("cuLaunchHostFunc", LEGACY, note, None)
            pointers = c_uint64(value.data_ptr()), c_uint64(update.data_ptr())
            cuda("cuMemcpyDtoDAsync_v2", *pointers, c_size_t(WORDS.nbytes), stream)
            key = host.put(None, value)
            assert not passed, "the put waited for the default stream"
        assert np.array_equal(host.pop(key)[0], WORDS + 2)


class StandIn(ctypes.Structure):
    """The start of struct standin."""

    _fields_ = [
        ("machine", c_uint64 * 2),
        ("unused", ctypes.c_int * 15),
        ("fail_call", ctypes.c_char * 48),
        ("fail_result", ctypes.c_int),
        ("fail_skip", ctypes.c_int),
        ("fail_times", ctypes.c_int),
    ]


@functools.cache
def stand_in():
    reset = ctypes.CDLL("libcuda.so.1").standin_reset
    reset.restype = ctypes.POINTER(StandIn)
    return reset().contents


@case
def a_failed_import_loses_nothing(session, gpu):
    pops = [
        lambda m: [m.popitem()],
        lambda m: m.pop_many(2),
        lambda m: asyncio.run(aio.Map(m).pop_many(2)),
    ]
    stand_in().fail_call, stand_in().fail_result = b"cuMemImportFromShareableHandle", 999
    for pop in pops:
        key = gpu.put(None, WORDS)
        with libstage.open(session.endpoint) as client:
            stand_in().fail_times = 1
            with pytest.raises(libstage.DeviceError, match="cuMemImport"):
                pop(client.map("gpu"))
            ((popped, (tensor,)),) = pop(client.map("gpu"))
            assert popped == key and np.array_equal(download(tensor), WORDS)


def on_host(session, tensor):
    """Copy any tensor on the card, by way of a map."""
    carrier = session.map("carrier", ["int32"], device="cuda:0")
    return carrier.pop(carrier.put(None, tensor), to_host=True)[0]


@case
def batches(session, gpu):
    with libstage.open(session.endpoint) as client:
        for m in (gpu, client.map("gpu")):
            m.put_batch(None, WORDS)
            m.put_batch(None, m.pop_batch(128)[1][0])
            (row,) = m.pop_many(1)[0][1]
            assert np.array_equal(on_host(m.session, row._copy()), WORDS[128])
            _, (column,) = asyncio.run(aio.Map(m).pop_batch(255))
            assert (column.device, column.shape) == ("cuda:0", (255, 256))
            assert np.array_equal(on_host(m.session, column), np.roll(WORDS, -129, 0)[:255])

            m.put_batch(None, [[WORDS[0, :3], row, WORDS[1, :0]]])
            m.put_batch(None, m.pop_batch(3, ragged=[0])[1][0])
            _, (ragged,) = m.pop_batch(3, ragged=[0], to_host=True)
            assert [each.tolist() for each in ragged] == [[0, 1, 2], WORDS[128].tolist(), []]


@case
def groups_and_lease_terms(session, gpu):
    groups = {"double": [0], "train": None}
    m = session.map("m", ["int32"] * 2, device="cuda:0", groups=groups, max_deliveries=1)

    async def double(group):
        async with await group.lease_many(2) as (first, second):
            await first.ack({1: first.values[0]})
            await second.nack()

    m.put_batch(range(4), WORDS[:4], [0])
    with m.group("double").lease_many(2) as (first, second):
        first.ack({1: WORDS})
        second.ack({1: second.values[0]})
    with libstage.open(session.endpoint) as client:
        asyncio.run(double(aio.Map(client.map("m")).group("double")))
    assert np.array_equal(download(m.group("train").pop(0)[1]), WORDS)
    assert m.latest(to_host=True)[0] == 2
    keys, batch = m.group("train").pop_batch(4, to_host=True)
    assert keys.tolist() == [1, 2] and np.array_equal(batch[1], WORDS[1:3])
    key, (given, missing) = m.dead.popitem()
    assert (key, given.device, missing) == (3, "cuda:0", None)


def consume(gpu):
    with gpu.session:
        assert np.array_equal(download(gpu.pop(0)[0]), WORDS)
        _, (tensor,) = asyncio.run(aio.Map(gpu).popitem())
        assert np.array_equal(download(tensor), WORDS + 1)


@case
def other_processes(session, gpu):
    def produce():
        gpu.put_many([(0, WORDS), (1, WORDS + 1)])

    for method, target, args in (("fork", produce, ()), ("spawn", consume, (gpu,))):
        child = multiprocessing.get_context(method).Process(target=target, args=args)
        child.start()
        child.join()
        assert child.exitcode == 0
    assert gpu.size() == 0


if __name__ == "__main__":
    stand_in()
    with libstage.open() as opened:
        CASES[sys.argv[1]](opened, opened.map("gpu", ["int32"], device="cuda:0"))
