"""The ways from a producer process to a consumer: libstage's, and its peers'.

Each is made before the fork. It gives a function that makes `send` in the producer, and one that
makes `receive` in the consumer. What `receive` gives is valid until its next call.
"""

import ctypes
import itertools
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from items import DICTS, DTYPES, NAMES, RAGGED, ROWS, SMALL, Bytes, Workload, write_array

import libstage

Send = Callable[[Any], object]
Receive = Callable[[], Any]
Link = tuple[Callable[[], Send], Callable[[], Receive]]

FORK = multiprocessing.get_context("fork")
POSTED_BYTES = 8 << 20
PREFIX = f"stage-bench-{os.getpid()}-"
"""Of all that is named. The files that iceoryx2 leaves in /dev/shm begin with it."""

_numbers = itertools.count()
_session = cache(libstage.open)


def new_name() -> str:
    return f"{PREFIX}{os.getpid()}-{next(_numbers)}"


def ours(work: Workload) -> Link:
    """The consumer hosts the server, and pops each key in turn."""
    session, name, keys = _session(), new_name(), itertools.count()
    # The puts that are posted count towards the depth.
    window = min(work.depth // 2, POSTED_BYTES // work.most_bytes)
    capacity = work.depth - window
    if work is RAGGED:
        m = session.map(name, ["int32"], capacity=capacity * ROWS, posted=window)
        return (
            lambda: lambda batch: m.put_batch(None, [batch]),
            lambda: lambda: m.pop_batch(ROWS, min_count=ROWS, ragged=[0])[1][0],
        )
    dtypes, names = (DTYPES, NAMES) if work is DICTS else (["uint8"], None)
    m = session.map(name, dtypes, names=names, capacity=capacity, posted=window)
    put = m.put

    def receiver() -> Receive:
        items = m.items()
        return (lambda: next(items)[1]) if work is DICTS else (lambda: next(items)[1][0])

    return lambda: lambda item: put(next(keys), item), receiver


def iceoryx2(work: Workload) -> Link:
    """Lossless publish and subscribe, with a consumer that polls."""
    import iceoryx2 as iox2  # type: ignore[import-untyped]

    name, subscribed = iox2.ServiceName.new(new_name()), FORK.Event()
    write, view = work.write, work.view

    def services() -> tuple[Any, Any]:
        iox2.set_log_level(iox2.LogLevel.Error)
        config = iox2.config.default()
        config.global_cfg.root_path = iox2.Path.new(os.path.abspath("iceoryx2"))
        config.global_cfg.prefix = iox2.FileName.new(PREFIX)
        node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)
        payload = ctypes.c_uint8 * 64 if work is SMALL else iox2.Slice[ctypes.c_uint8]
        builder = node.service_builder(name).publish_subscribe(payload)
        builder = builder.max_publishers(1).max_subscribers(1).history_size(0)
        builder = builder.subscriber_max_buffer_size(work.depth).enable_safe_overflow(False)
        return node, builder.open_or_create()

    views: dict[int, Bytes] = {}

    def array_at(address: int) -> Bytes:
        """The chunks of a static segment stay in place, so each needs a NumPy view only once."""
        if address not in views:
            memory = (ctypes.c_uint8 * work.most_bytes).from_address(address)
            views[address] = np.frombuffer(memoryview(memory), np.uint8)
        return views[address]

    def sender() -> Send:
        subscribed.wait()
        builder = services()[1].publisher_builder()
        builder = builder.backpressure_strategy(iox2.BackpressureStrategy.RetryUntilDelivered)
        if work is SMALL:
            loan = builder.create().loan_uninit
        else:
            publisher = builder.initial_max_slice_len(work.most_bytes).create()
            loan = partial(publisher.loan_slice_uninit, work.most_bytes)
        # Until the subscriber has looked once, a full buffer drops samples.
        time.sleep(0.05)

        def send(item: Any) -> None:
            sample = loan()
            write(item, array_at(sample.payload_ptr))
            sample.assume_init().send()

        return send

    def receiver() -> Receive:
        subscriber, sample = services()[1].subscriber_builder().create(), None
        subscribed.set()

        def receive() -> Any:
            nonlocal sample
            sample = None
            while (sample := subscriber.receive()) is None:
                pass
            return view(array_at(sample.payload_ptr))

        return receive

    return sender, receiver


def shared_ring(work: Workload) -> Link:
    """What a user writes with the standard library: shared slots and two semaphores."""
    write, view = work.write, work.view
    memory = np.frombuffer(mmap.mmap(-1, work.depth * work.most_bytes), np.uint8)
    slots = itertools.cycle(memory.reshape(work.depth, -1))
    free, full = FORK.Semaphore(work.depth - 1), FORK.Semaphore(0)

    def send(item: Any) -> None:
        free.acquire()
        write(item, next(slots))
        full.release()

    def receive() -> Any:
        full.acquire()
        free.release()
        return view(next(slots))

    return lambda: send, lambda: receive


def pyzmq(work: Workload) -> Link:
    """PUSH and PULL over ipc. Small items have its default high-water mark, large ones no copy."""
    import zmq

    path, bound = "ipc://@" + new_name(), FORK.Event()
    copy, size, write, view = work.most_bytes < zmq.COPY_THRESHOLD, work.size, work.write, work.view

    def socket(kind: int) -> Any:
        made: Any = zmq.Context.instance().socket(kind)
        if work is not SMALL:
            made.hwm = work.depth
        if not copy:
            made.sndbuf = made.rcvbuf = 4 << 20
        return made

    def packed(item: Any) -> Bytes:
        memory = np.empty(size(item), np.uint8)
        write(item, memory)
        return memory

    def sender() -> Send:
        bound.wait()
        out = socket(zmq.PUSH)
        out.connect(path)
        if write is write_array:
            return lambda item: out.send(item, copy=copy)
        return lambda item: out.send(packed(item), copy=copy)

    def receiver() -> Receive:
        into = socket(zmq.PULL)
        into.bind(path)
        bound.set()
        if write is write_array:
            return lambda: np.frombuffer(into.recv(copy=copy), np.uint8)
        return lambda: view(np.frombuffer(into.recv(copy=copy), np.uint8))

    return sender, receiver
