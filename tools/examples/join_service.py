#!/usr/bin/env python3
"""An asyncio service that joins two producers' fields by request id.

One process works out each request's features and another its weight, in orders of their own. A
handler awaits its id, and wakes when both have arrived.
"""

import argparse
import asyncio
import multiprocessing
import random

import numpy as np

import libstage
import libstage.aio


def features(request):
    return np.full(256, request, "float32")


def weight(request):
    return request % 7


def produce(joined, field, compute, count):
    for request in random.sample(range(count), count):
        joined.put(request, {field: compute(request)})
    joined.finish()


async def handle(joined, request):
    values = await joined.pop(request, timeout=60)
    return int(values["features"].mean()) * int(values["weight"])


async def serve(joined, count):
    return await asyncio.gather(*(handle(joined, request) for request in range(count)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    count = parser.parse_args().requests

    with libstage.open() as session:
        joined = session.map(
            "requests", ["float32", "int64"], names=["features", "weight"], writers=2
        )
        producers = [
            multiprocessing.Process(target=produce, args=(joined, field, compute, count))
            for field, compute in (("features", features), ("weight", weight))
        ]
        for producer in producers:
            producer.start()
        scores = asyncio.run(serve(libstage.aio.Map(joined), count))
        for producer in producers:
            producer.join()
    print(f"joined {len(scores)} requests, whose scores add up to {sum(scores)}")


if __name__ == "__main__":
    main()
