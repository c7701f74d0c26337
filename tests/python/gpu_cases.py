"""GPU tensors, with the driver's own calls in the place of a framework."""

import asyncio
import contextlib
import ctypes
import functools
import multiprocessing
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import libstage
from libstage import _core, aio
from waiting import until

WORDS = np.arange(1 << 16, dtype="int32").reshape(256, 256)
CASES = {}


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
    cuda("cuStreamCreate", byref(stream), 1)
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
    for stream in (0, 2, -2):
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
