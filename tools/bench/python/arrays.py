"""NumPy arrays from a producer process to a consumer, through libstage or multiprocessing.Queue."""

import itertools
import multiprocessing
from collections.abc import Callable
from functools import partial
from time import perf_counter as now

import numpy as np
from numpy.typing import NDArray
from sampling import WARM_SHARE, main, require

import libstage

Array = NDArray[np.uint8]

FORK = multiprocessing.get_context("fork")
DEPTH = {64: 256, 4 << 20: 8}
WARM, TIMED, LAST = range(3)


def produce(send: Callable[[Array], object], size: int, seconds: float) -> None:
    arrays = [np.full(size, tag, np.uint8) for tag in (WARM, TIMED, LAST)]
    for tag, span in (WARM, seconds * WARM_SHARE), (TIMED, seconds):
        end = now() + span
        while now() < end:
            send(arrays[tag])
    send(arrays[LAST])


def touch(array: Array) -> int:
    tag = int(array[0])
    if array[-1] != tag:
        raise RuntimeError("an item arrived damaged")
    return tag


def stream(
    send: Callable[[Array], object], receive: Callable[[], Array], size: int, seconds: float
) -> float:
    producer = FORK.Process(target=produce, args=(send, size, seconds), daemon=True)
    producer.start()
    while touch(receive()) == WARM:
        pass
    start, items = now(), 1
    while touch(receive()) != LAST:
        items += 1
    rate = items / (now() - start)
    producer.join()
    require(producer.exitcode == 0, "the producer failed")
    return rate


def through_libstage(size: int, seconds: float) -> float:
    """The consumer pops each key in turn, so it cannot reach the last item past a lost one."""
    with libstage.open() as session:
        items = session.map("items", ["uint8"], capacity=DEPTH[size])
        puts, pops = itertools.count(), itertools.count()
        rate = stream(
            lambda array: items.put(next(puts), array),
            lambda: items.pop(next(pops))[0],
            size,
            seconds,
        )
        require(items.size() == 0, "an item was left behind")
        return rate


def through_queue(size: int, seconds: float) -> float:
    queue: multiprocessing.Queue[Array] = FORK.Queue(DEPTH[size])
    return stream(queue.put, queue.get, size, seconds)


if __name__ == "__main__":
    main(
        {
            "python_64": partial(through_libstage, 64),
            "python_4m": partial(through_libstage, 4 << 20),
            "queue_64": partial(through_queue, 64),
            "queue_4m": partial(through_queue, 4 << 20),
        }
    )
