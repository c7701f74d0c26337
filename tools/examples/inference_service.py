#!/usr/bin/env python3
"""An inference service: asyncio front ends, and a model that takes requests in dynamic batches.

A request is one key, to which the model adds its output. Some clients go away before their answer,
and one sends a request that kills the model.
"""

import argparse
import asyncio
import collections
import contextlib
import multiprocessing
import os
import signal
import time

import numpy as np

import libstage
import libstage.aio

FRONT_ENDS = 2
PATIENCE = 30
POISON = np.full(8, np.nan, "float32")


def predict(inputs):
    if np.isnan(inputs).any():
        os.kill(os.getpid(), signal.SIGKILL)  # as a fault in native code would
    time.sleep(0.002)  # a batch costs about as much as one request
    return 2 * inputs


def model(requests):
    with contextlib.suppress(libstage.Finished):
        while True:
            with requests.group("model").lease_many(32, linger=0.005) as leases:
                outputs = predict(np.stack([lease.values["input"] for lease in leases]))
                for lease, output in zip(leases, outputs, strict=True):
                    with contextlib.suppress(libstage.LeaseEnded):  # its client has gone
                        lease.ack({"output": output})


async def infer(requests, value, timeout):
    """Give the model's output. Raise ValueError if `value` kills the model, or TimeoutError."""
    key = await requests.put(None, {"input": value})
    reply = asyncio.create_task(requests.group("reply").pop(key))
    set_aside = asyncio.create_task(requests.dead.get(key))
    try:
        await asyncio.wait([reply, set_aside], timeout=timeout, return_when="FIRST_COMPLETED")
        if reply.done():
            return reply.result()["output"]
        if set_aside.done():
            raise ValueError(f"the model cannot take {set_aside.result()['input']}")
        raise TimeoutError
    finally:
        set_aside.cancel()
        if reply.cancel():  # the client has gone without its answer
            await requests.drop(key)


async def client(requests, number):
    """Request 7 is poisonous, and every tenth client is gone in a millisecond."""
    value = POISON if number == 7 else np.full(8, number, "float32")
    try:
        output = await infer(requests, value, PATIENCE if number % 10 else 0.001)
    except ValueError:
        return "refused"
    except TimeoutError:
        return "failed" if number % 10 else "gone"
    return "answered" if (output == 2 * value).all() else "failed"


def front_end(requests, numbers):
    async def serve(requests):
        return await asyncio.gather(*(client(requests, number) for number in numbers))

    try:
        outcomes = collections.Counter(asyncio.run(serve(libstage.aio.Map(requests))))
        print(f"front end {numbers.start}: {dict(outcomes)}", flush=True)
    finally:
        requests.finish()


def start(target, *args):
    process = multiprocessing.Process(target=target, args=args)
    process.start()
    return process


def supervise(requests):
    """Keep the model running until the front ends have finished."""
    while True:
        process = start(model, requests)
        process.join()
        if process.exitcode == 0:
            return
        print("the model died, and starts again", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=400)
    count = parser.parse_args().requests

    with libstage.open() as session:
        requests = session.map(
            "requests",
            ["float32", "float32"],
            names=["input", "output"],
            groups={"model": ["input"], "reply": ["output"]},
            writers=FRONT_ENDS,
            ttl=PATIENCE,  # for the requests of a front end that dies
            lease_timeout=10,  # for those of a model that hangs
            max_deliveries=3,
        )
        shares = [range(first, count, FRONT_ENDS) for first in range(FRONT_ENDS)]
        front_ends = [start(front_end, requests, numbers) for numbers in shares]
        supervise(requests)
        for process in front_ends:
            process.join()
        print(f"left behind: {len(requests.entries())} keys of {requests.stats()['bytes']} bytes")
        print("set aside:", [values["input"].tolist() for _, values in requests.dead])


if __name__ == "__main__":
    main()
