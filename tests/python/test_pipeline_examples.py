"""The examples of docs/pipelines.md, with workers that die."""

import ast
import collections
import itertools
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
import tracemalloc
from multiprocessing.connection import wait

import numpy as np

import libstage
from trees import SOURCE
from waiting import PATIENCE, until

FORK = multiprocessing.get_context("fork")
EXAMPLES = SOURCE / "tools/examples"


def run(name):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def start(target, *args):
    process = FORK.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def test_the_policy_learns():
    output = run("rl_pipeline.py")
    rewards = list(map(float, re.findall(r"reward (.*)", output)))
    assert rewards[0] < 0.5 and rewards[-1] > 0.7
    assert output.endswith("of 800 samples, 640 were trained on and 160 dropped\n")


def test_each_sample_is_trained_on_once_or_dropped_though_workers_die_at_every_step(session):
    example, steps = runpy.run_path(str(EXAMPLES / "rl_pipeline.py")), 8
    samples, weights = example["make_maps"](session)

    def mortal(role):
        """Dies holding a sample, before it has done a batch's worth."""
        work, calls = example["WORK"][role], itertools.count()

        def work_or_die(*args):
            if next(calls) == example["BATCH"] - 5:
                os.kill(os.getpid(), signal.SIGKILL)
            return work(*args)

        example["WORK"][role] = work_or_die
        example["worker"](role, samples, weights)

    (outcome, sender), deaths = FORK.Pipe(), collections.Counter()
    trainer = start(lambda: sender.send(example["train"](samples, weights, steps)))
    workers = {role: start(mortal, role) for role in example["WORK"]}
    while workers:
        ended = wait([process.sentinel for process in workers.values()], PATIENCE)
        role = next(role for role in workers if workers[role].sentinel == ended[0])
        process = workers.pop(role)
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        if process.exitcode:
            deaths[role] += 1
            workers[role] = start(mortal, role)
    trained, dropped = outcome.recv()
    trainer.join()
    assert min(deaths[role] for role in example["WORK"]) >= steps
    assert len(set(trained)) == len(trained) == steps * example["BATCH"]
    assert len(trained) + dropped == steps * example["PROMPTS"]
    assert (samples.entries(), samples.stats()["bytes"]) == ([], 0)


def test_only_the_poisonous_request_fails_and_nothing_is_left_behind():
    output = run("inference_service.py")
    tallies = map(ast.literal_eval, re.findall(r"front end \d: (\{.*?\})", output))
    outcomes = sum(map(collections.Counter, tallies), collections.Counter())
    assert (outcomes["refused"], outcomes["failed"], outcomes.total()) == (1, 0, 400)
    assert outcomes["gone"] > 0 and output.count("the model died") == 3
    assert output.endswith(f"left behind: 0 keys of 0 bytes\nset aside: {[[np.nan] * 8]}\n")


def test_weights_reach_eight_readers_with_one_copy_in_all(session):
    size, weights = 200 << 20, session.map("w", ["uint8"], capacity=1, overflow="drop_oldest")
    reports = session.map("reports", ["int64"])

    def read(after):
        tracemalloc.start()
        version, (packed,) = weights.latest(after=after, timeout=PATIENCE)
        layer = libstage.unpack(packed)["layer"]
        reports.put(None, [[version, int(layer[::4096].sum()), tracemalloc.get_traced_memory()[1]]])

    weights.put(1, session.pack({"layer": np.zeros(1)}))
    readers = [start(read, 1) for _ in range(7)]
    until(lambda: weights.stats()["parked_reads"] == 7)
    weights.put(2, session.pack({"layer": np.ones(size, "uint8")}))
    readers.append(start(read, None))
    for _, ((version, total, allocated),) in reports.pop_many(8, min_count=8, timeout=PATIENCE):
        assert (version, total) == (2, size // 4096) and allocated < size / 100
    for reader in readers:
        reader.join()
    assert size < session.pools()[0]["peak"] < 1.3 * size and weights.size() == 1
