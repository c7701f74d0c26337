"""NumPy arrays from a producer process to a consumer that reads every byte."""

import glob
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, contextmanager
from functools import partial
from time import perf_counter as now

import links
from items import DICTS, LARGE, RAGGED, SMALL, Workload
from links import FORK, Link
from sampling import WARM_SHARE, Sample, main, require

LEAST_WARM_ITEMS = 24


@contextmanager
def beside(endless: Callable[[], None]) -> Iterator[None]:
    child = FORK.Process(target=endless)
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


def throughput(connect: Callable[[Workload], Link], work: Workload, seconds: float) -> Sample:
    sender, receiver = connect(work)
    read, stride = work.read, 64 if work is SMALL else 1
    expected = itertools.cycle([read(item) for item in work.items])

    def produce() -> None:
        send = sender()
        for item in itertools.cycle(work.items):
            send(item)

    with beside(produce):
        receive = receiver()
        for span, least in (0, 1), (WARM_SHARE * seconds, LEAST_WARM_ITEMS), (seconds, 1):
            start, count = now(), 0
            while now() - start < span or count < least:
                for _ in range(stride):
                    if read(receive()) != next(expected):
                        raise RuntimeError("an item is damaged or out of order")
                count += stride
        return {"items_per_s": count / (now() - start)}


def latency(connect: Callable[[Workload], Link], seconds: float) -> Sample:
    """Half of a round trip."""
    there, back = connect(SMALL), connect(SMALL)

    def echo() -> None:
        receive, send = there[1](), back[0]()
        while True:
            send(receive())

    with beside(echo):
        receive, send = back[1](), there[0]()
        times, end = [], now() + (1 + WARM_SHARE) * seconds
        for item in itertools.cycle(SMALL.items):
            start = now()
            send(item)
            answer = receive().tobytes()
            times.append(now() - start)
            require(answer == item.tobytes(), "an item came back damaged")
            if start > end and len(times) > 4:
                break
    percentiles = statistics.quantiles(times[len(times) // 4 :], n=100)
    return {"p50_us": percentiles[49] * 1e6 / 2, "p99_us": percentiles[98] * 1e6 / 2}


def run(name: str, seconds: float) -> Sample:
    return CASES[name](seconds)


def in_child(name: str, seconds: float) -> Sample:
    """Take a sample in a process of its own, so that no side inherits another's threads."""
    try:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            with ProcessPoolExecutor(1, FORK) as child:
                return child.submit(run, name, seconds).result()
    finally:
        for left in glob.glob(f"/dev/shm/{links.PREFIX}*"):
            os.unlink(left)


LINKS = {
    "python": links.ours,
    "iceoryx2": links.iceoryx2,
    "pyzmq": links.pyzmq,
    "shared_ring": links.shared_ring,
}
WORKLOADS = {"64": SMALL, "4m": LARGE, "dict": DICTS, "ragged": RAGGED}
CASES = {
    **{
        f"{side}_{name}": partial(throughput, connect, work)
        for side, connect in LINKS.items()
        for name, work in WORKLOADS.items()
    },
    **{f"{side}_latency": partial(latency, LINKS[side]) for side in ("python", "iceoryx2")},
}

if __name__ == "__main__":
    main({name: partial(in_child, name) for name in CASES})
