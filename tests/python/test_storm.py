"""Producers and consumers in C, Python and asyncio, with short deadlines, while the server is
stopped and continued and they are interrupted and cancelled.

STAGE_TEST_SEED sets the choices, and STAGE_STORM_SECONDS the length. With a length it is also a
benchmark: some stops then last half a second, which a call that waited for the server would show,
and every other round has the default grace in place of one of 10 ms.
"""

import collections
import contextlib
import itertools
import os
import random
import subprocess
import sys
import time

import libstage
from trees import BUILD, SOURCE
from waiting import PATIENCE, until

PYTHON_WORKER = [sys.executable, SOURCE / "tests/python/storm_worker.py"]
WORKERS = {
    "C": [BUILD / "tests/server/storm-worker"],
    "Python": [*PYTHON_WORKER, "blocking"],
    "asyncio": [*PYTHON_WORKER, "asyncio"],
}
SHORT_STOP = 0.04
KEYS_EACH = 1500
WIDTH = 200  # of the values that need a buffer
SECONDS = float(os.environ.get("STAGE_STORM_SECONDS", "0"))
GRACES_MS = (10, 250) if SECONDS else (10,)


def sleep(seconds, worst):
    """Note how late this ends, since the machine's own delays are in every figure."""
    end = time.monotonic_ns() + int(seconds * 1e9)
    time.sleep(seconds)
    worst["a bare sleep"] = max(worst["a bare sleep"], time.monotonic_ns() - end)


def run_round(server, m, dice, folder, worst):
    """Give the lines that each kind of worker printed."""

    def start(kind, role, *numbers):
        command = [*WORKERS[kind], role, server.endpoint, m.name, *numbers]
        with open(folder / f"{kind}.{role}", "w") as log:
            worker = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=log))
        stack.callback(worker.kill)
        return worker

    with contextlib.ExitStack() as stack:
        consumers = [start(kind, "consume", dice.getrandbits(32)) for kind in WORKERS]
        producers = [
            start(kind, "produce", n * KEYS_EACH, KEYS_EACH, dice.getrandbits(32), WIDTH)
            for n, kind in enumerate(WORKERS)
        ]
        deadline = time.monotonic() + 2 * PATIENCE
        while any(producer.poll() is None for producer in producers):
            assert time.monotonic() < deadline and not any(each.poll() for each in consumers)
            with server.stopped():
                long = SECONDS and not dice.randrange(50)
                sleep(0.5 if long else dice.uniform(0, SHORT_STOP), worst)
            sleep(dice.uniform(0, SHORT_STOP), worst)
        m.finish()
        assert [worker.wait(PATIENCE) for worker in producers + consumers] == [0] * 6
    return [(log.stem, *line.split()) for log in folder.iterdir() for line in log.open()]


def test_every_key_arrives_exactly_once(server, tmp_path, capsys, monkeypatch):
    dice = random.Random(int(os.environ.get("STAGE_TEST_SEED", "1"), 0))
    end = time.monotonic() + SECONDS
    totals = collections.Counter()
    worst_by_grace = {grace: dict.fromkeys([*WORKERS, "a bare sleep"], 0) for grace in GRACES_MS}
    with libstage.open(server.endpoint) as session:
        for number, grace in enumerate(itertools.cycle(GRACES_MS)):
            worst = worst_by_grace[grace]
            monkeypatch.setenv("STAGE_STORM_GRACE_MS", str(grace))
            m = session.map(f"storm-{number}", ["int64"], capacity=8)
            keys = collections.defaultdict(list)
            for kind, word, value in run_round(server, m, dice, tmp_path, worst):
                keys[word].append(int(value))
                if word == "late":
                    worst[kind] = max(worst[kind], int(value))
                elif word in ("timeouts", "interrupts"):
                    totals[kind, word] += int(value)
            # A tuple that was on its way back at the end of the stream is in the map by now.
            until(lambda: session.stats()["clients"] == 2)
            assert m.stats()["leased_keys"] == 0
            got = collections.Counter(keys["got"] + [key for key, _ in m])
            assert sorted(keys["put"] + keys["exists"]) == sorted(got) == list(range(3 * KEYS_EACH))
            # A put with no answer was made again, perhaps after a consumer had taken its key.
            assert not got - collections.Counter(keys["put"] + keys["unanswered"])
            totals.update(
                arrived=len(got),
                unanswered=len(keys["unanswered"]),
                exists=len(keys["exists"]),
            )
            session.remove(m.name)
            if time.monotonic() >= end:
                break
    assert all(totals[kind, word] for kind in WORKERS for word in ("timeouts", "interrupts"))
    with capsys.disabled():
        print(f"\n{totals['arrived']} keys arrived, and {totals['unanswered']} puts had no answer.")
        print(f"{totals['exists']} keys were there when they were put again.")
        for kind in WORKERS:
            timeouts, interrupts = totals[kind, "timeouts"], totals[kind, "interrupts"]
            print(f"{kind}: {timeouts} calls timed out, and {interrupts} were interrupted.")
        for grace, worst in worst_by_grace.items():
            lateness = ", ".join(f"{kind} {ns / 1e6:.1f} ms" for kind, ns in worst.items())
            print(f"The worst lateness past a deadline, with a grace of {grace} ms: {lateness}.")
