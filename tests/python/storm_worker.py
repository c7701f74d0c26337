"""A producer or a consumer for test_storm.py, blocking or on asyncio.

It takes the arguments of tests/server/storm-worker.c after its kind, and prints the same lines. A
put that was interrupted or cancelled counts as unanswered.
"""

import asyncio
import collections
import contextlib
import os
import random
import signal
import sys
import time

import numpy as np

import libstage
from libstage import aio

GRACE = int(os.environ["STAGE_STORM_GRACE_MS"]) / 1000
ENDINGS = libstage.Timeout, libstage.Finished, libstage.AlreadyExists

kind, role, endpoint, name, *numbers = sys.argv[1:]
dice = random.Random(numbers[2 if role == "produce" else 0])
lines, received, leased = [], [], []
worst = 0.0
returned = None  # when a lease came, since the ack that follows has no deadline
endings = collections.Counter()
armed = False


def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt


@contextlib.contextmanager
def soon():
    global worst, returned
    returned = None
    timeout = dice.uniform(1e-4, 3e-3)
    deadline = time.monotonic() + timeout
    try:
        yield timeout
    finally:
        worst = max(worst, (returned or time.monotonic()) - deadline)


def time_to_interrupt():
    """Some calls are left to give up by themselves."""
    return dice.uniform(1e-5, 4e-3) if dice.randrange(4) else 1000


def value_of(key):
    """An odd width needs a buffer that the server has not laid out ahead."""
    width = int(numbers[3])
    return np.full(dice.choice([1, 1, 1, 1, width, dice.randrange(width, 50 * width)]), key)


def put(m, keys, timeout):
    if len(keys) == 1:
        return m.put(keys[0], value_of(keys[0]), timeout=timeout)
    return m.put_many([(key, value_of(key)) for key in keys], timeout=timeout)


def note_puts(keys, error):
    """Give the keys to put again. If one was stored after all, it will come once too often."""
    if isinstance(error, libstage.AlreadyExists):
        (key,) = keys
        lines.append(f"exists {key}")
        return []
    stored = [key for _, key in getattr(error, "partial", [])] if error else keys
    if type(error) is libstage.Timeout:
        unknown = []
    elif isinstance(error, libstage.Unanswered) and len(keys) > 1:
        unknown = [keys[position] for position in error.unanswered]
    else:
        unknown = [key for key in keys if key not in stored]
    lines.extend([f"put {key}" for key in stored] + [f"unanswered {key}" for key in unknown])
    return [key for key in keys if key not in stored]


def batches(keys):
    while keys:
        count = dice.choice([1, 1, 1, 4])
        yield list(keys[:count])
        keys = keys[count:]


def interruptibly(call, *args):
    """Give the error that ends a call, or None."""
    global armed
    with soon() as timeout:
        try:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, time_to_interrupt())
                call(*args, timeout)
            finally:
                armed = False
        except (KeyboardInterrupt, *ENDINGS) as error:
            return error


def read(m, timeout):
    # Python looks for signals after a call, so each result is stored without one.
    global received, leased, returned, armed
    choice = dice.randrange(4)
    if choice == 0:
        with m.lease(timeout=timeout) as lease:
            leased += [lease]
            # Reading the clock is a call, after which an interrupt would nack the lease.
            was_armed, armed = armed, False
            returned = time.monotonic()
            armed = was_armed
    elif choice == 1:
        received += m.pop_many(4, timeout=timeout)
    else:
        received += [m.popitem(timeout=timeout)]


async def cancellably(call, *args):
    with soon() as timeout:
        task = asyncio.ensure_future(call(*args, timeout))
        asyncio.get_running_loop().call_later(time_to_interrupt(), task.cancel)
        try:
            await task
        except (asyncio.CancelledError, *ENDINGS) as error:
            return error


async def await_read(m, timeout):
    choice = dice.randrange(4)
    if choice == 0:
        with await m.lease(timeout=timeout) as lease:
            leased.append(lease)
    elif choice == 1:
        received.extend(await m.pop_many(4, timeout=timeout))
    else:
        received.append(await m.popitem(timeout=timeout))


async def work(m, keys):
    async def attempt(call, *args):
        error = await cancellably(call, *args) if kind == "asyncio" else interruptibly(call, *args)
        endings["timeouts"] += isinstance(error, libstage.Timeout)
        endings["interrupts"] += isinstance(error, (KeyboardInterrupt, asyncio.CancelledError))
        return error

    for batch in batches(keys):
        for key in note_puts(batch, await attempt(put, m, batch)):
            while note_puts([key], await attempt(put, m, [key])):
                pass
    while role == "consume":
        error = await attempt(await_read if kind == "asyncio" else read, m)
        if isinstance(error, libstage.Finished):
            return


async def three_tasks(m, keys):
    await asyncio.gather(*(work(aio.Map(m), keys[i::3]) for i in range(3)))


signal.signal(signal.SIGALRM, interrupt)
with libstage.open(endpoint, grace=GRACE) as session:
    first, count = map(int, numbers[:2]) if role == "produce" else (0, 0)
    arguments = session.map(name), range(first, first + count)
    asyncio.run((three_tasks if kind == "asyncio" else work)(*arguments))
signal.setitimer(signal.ITIMER_REAL, 0)
assert all(lease.deliveries == 1 for lease in leased), "a lease that reached nobody was counted"
for key, (value,) in received + leased:
    assert (value == key).all()
    lines.append(f"got {key}")
lines += [f"{word} {count}" for word, count in endings.items()]
print(*lines, f"late {int(worst * 1e9)}", sep="\n")
