"""What a put costs in one thread that hosts the server, with nothing to wait for."""

import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter as now
from typing import Any

from items import DICTS, DTYPES, NAMES, SMALL
from sampling import Sample, main, require

import libstage

KEYS = range(64)


def in_a_loop(m: libstage.Map, value: Any) -> object:
    return [m.put(key, value) for key in KEYS]


def in_one_call(m: libstage.Map, value: Any) -> object:
    return m.put_many([(key, value) for key in KEYS])


def cost(
    put: Callable[[libstage.Map, Any], object], make: Callable[[], Any], seconds: float
) -> Sample:
    value = make()
    times: list[float] = []
    with libstage.open() as session:
        if isinstance(value, tuple | dict):
            m = session.map("ten", DTYPES, names=NAMES)
        else:
            m = session.map("one", ["uint8"])
        end = now() + seconds
        while now() < end or len(times) < 3:
            start = now()
            put(m, value)
            times.append(now() - start)
            require(m.size() == len(KEYS), "a put was lost")
            m.clear()
    return {"each_us": statistics.median(times) * 1e6 / len(KEYS)}


def torch_tensor() -> Any:
    import torch

    return torch.from_numpy(SMALL.items[0])


if __name__ == "__main__":
    array, record = SMALL.items[0], DICTS.items[0]
    main(
        {
            "put_numpy": partial(cost, in_a_loop, lambda: array),
            "put_torch": partial(cost, in_a_loop, torch_tensor),
            "put_many": partial(cost, in_one_call, lambda: array),
            "put_tuple": partial(cost, in_a_loop, lambda: tuple(record.values())),
            "put_dict": partial(cost, in_a_loop, lambda: record | {"step": 7}),
        }
    )
