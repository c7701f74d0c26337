#!/usr/bin/env python3
"""Post-training by reinforcement learning, with a toy policy that learns to repeat its prompt.

A sample is one key, to which each worker adds a field. The trainer puts the prompts, takes the
samples that are complete, drops those that have grown stale, and sends its weights back.
"""

import argparse
import contextlib
import multiprocessing

import numpy as np

import libstage

VOCABULARY = 4
BATCH = 32
PROMPTS = 40  # for each step: more than a batch, so that no step waits for its slowest samples
MAX_LAG = 1  # how many steps old a sample may be
FIELDS = {"prompt": "int64", "response": "int64", "reward": "float64", "reference": "float64"}
GROUPS = {
    "rollout": ["prompt"],
    "reward": ["prompt", "response"],
    "reference": ["prompt", "response"],
    "train": None,
}


def first_policy():
    return {"logits": np.zeros((VOCABULARY, VOCABULARY))}


def log_probabilities(policy, prompt):
    logits = policy["logits"][prompt]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def rollout(weights, prompt):
    _, (packed,) = weights.latest()
    scores = log_probabilities(libstage.unpack(packed), prompt)
    return {"response": (scores + np.random.default_rng().gumbel(size=scores.shape)).argmax(1)}


def reward(weights, prompt, response):
    return {"reward": np.mean(response == prompt)}


def reference(weights, prompt, response):
    scores = log_probabilities(first_policy(), prompt)
    return {"reference": scores[np.arange(len(prompt)), response]}


WORK = {"rollout": rollout, "reward": reward, "reference": reference}


def worker(role, samples, weights):
    """Serve a group until the stream ends. If this dies, its sample goes to another worker."""
    with contextlib.suppress(libstage.Finished):
        while True:
            # The lease ends early if the trainer drops the sample meanwhile.
            with contextlib.suppress(libstage.LeaseEnded), samples.group(role).lease() as lease:
                lease.ack(WORK[role](weights, *lease.values))


def learn(policy, batch):
    """Take a step of REINFORCE, with a penalty for straying from the reference."""
    prompt, response = batch["prompt"].values, batch["response"].values
    scores, chosen = log_probabilities(policy, prompt), np.eye(VOCABULARY)[response]
    advantage = np.repeat(batch["reward"] - batch["reward"].mean(), batch["prompt"].lengths)
    advantage -= 0.01 * ((scores * chosen).sum(1) - batch["reference"].values)
    np.add.at(policy["logits"], prompt, 0.3 * advantage[:, None] * (chosen - np.exp(scores)))


def train(samples, weights, steps):
    """Give the keys that were trained on, and how many were dropped."""
    policy, dice, trained, dropped = first_policy(), np.random.default_rng(0), [], 0
    for step in range(steps):
        weights.put(step, weights.session.pack(policy))
        prompts = [dice.integers(VOCABULARY, size=dice.integers(2, 9)) for _ in range(PROMPTS)]
        samples.put_batch(range(step * PROMPTS, (step + 1) * PROMPTS), {"prompt": prompts})
        dropped += samples.drop(below=(step - MAX_LAG) * PROMPTS)
        keys, batch = samples.group("train").pop_batch(
            BATCH, min_count=BATCH, ragged=["prompt", "response", "reference"], timeout=60
        )
        learn(policy, batch)
        trained += keys.tolist()
        print(f"step {step}: reward {batch['reward'].mean():.2f}")
    dropped += samples.drop(below=steps * PROMPTS)
    samples.finish()
    return trained, dropped


def make_maps(session, **weights_place):
    dtypes, names = list(FIELDS.values()), list(FIELDS)
    samples = session.map("samples", dtypes, names=names, groups=GROUPS, ordered=True)
    weights = session.map("weights", ["uint8"], capacity=1, overflow="drop_oldest", **weights_place)
    return samples, weights


@contextlib.contextmanager
def in_processes(roles):
    """Give the maps, with a worker running for each of `roles`."""
    with libstage.open() as session:
        maps = make_maps(session)
        workers = [multiprocessing.Process(target=worker, args=(role, *maps)) for role in roles]
        for process in workers:
            process.start()
        yield maps
        for process in workers:
            process.join()


class Worker:
    def run(self, role, samples, weights):
        worker(role, samples, weights)


@contextlib.contextmanager
def on_ray(roles):
    """The same on a Ray cluster: the samples are sharded over its nodes, and workers are actors."""
    import ray

    import libstage.ray

    ray.init(ignore_reinit_error=True)
    actor = ray.remote(max_restarts=-1, max_task_retries=-1, scheduling_strategy="SPREAD")(Worker)
    with libstage.ray.start() as session:
        maps = make_maps(session, node=ray.get_runtime_context().get_node_id())
        workers = [actor.options(name=f"{role}-{i}").remote() for i, role in enumerate(roles)]
        runs = [each.run.remote(role, *maps) for each, role in zip(workers, roles, strict=True)]
        yield maps
        ray.get(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ray", action="store_true", help="run the workers as Ray's actors")
    args = parser.parse_args()
    steps, running = args.steps, on_ray if args.ray else in_processes

    with running(["rollout", "rollout", "reward", "reference"]) as (samples, weights):
        trained, dropped = train(samples, weights, steps)
    print(f"of {steps * PROMPTS} samples, {len(trained)} were trained on and {dropped} dropped")


if __name__ == "__main__":
    main()
