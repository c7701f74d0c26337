"""Hand-offs between Ray's actors, with every byte read: `make bench-ray`.

It is apart from the other cases, which an idle cluster would disturb. It runs under
tests/python/two-nodes, and prints each ratio's median over rounds in which the sides take turns.
"""

import argparse
import collections
import contextlib
import importlib.util
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter as now
from typing import Any

import items
import ray
from items import ROWS, Workload
from sampling import require

import libstage.ray
from ray_cluster import HEAD, SECOND, Cluster

# The workload, the consumer's node, the peer's method of `Producer`, and the target.
RATIOS = {
    "node_4m_vs_ray": ("LARGE", HEAD, "through_ray", 5),
    "nodes_4m_vs_ray": ("LARGE", SECOND, "through_ray", 1.5),
    "ragged_vs_transfer_queue": ("RAGGED", HEAD, "through_transfer_queue", 20),
}


def transfer_queue() -> Any:
    """Give a client. The first call starts its storage, on the head, where our map is too."""
    tq = importlib.import_module("transfer_queue")
    tq.init({"backend": {"SimpleStorage": {"required_node_resource": f"node:{HEAD}"}}})
    return tq.get_client()


class Consumer:
    def __init__(self, name: str) -> None:
        self._work = getattr(items, name)
        self._expected = [self._work.read(item) for item in self._work.items]
        self._client: Any = None

    def take(self, item: Any) -> None:
        require(self._work.read(item) in self._expected, "an item is damaged")

    def take_from_map(self, m: Any) -> None:
        with contextlib.suppress(libstage.Finished):
            while self._work is items.LARGE:
                self.take(m.popitem()[1][0])
            while True:
                self.take(m.pop_batch(ROWS, min_count=ROWS, ragged=[0])[1][0])

    def take_from_transfer_queue(self, meta: Any) -> None:
        self._client = self._client or transfer_queue()
        self.take([row.numpy() for row in self._client.get_data(meta)["tokens"].unbind()])
        self._client.clear_samples(meta)


class Producer:
    """Each method sends for some seconds, and gives the items a second until the last was read."""

    def __init__(self, name: str, consumer: Any) -> None:
        self._work: Workload = getattr(items, name)
        self._consumer = consumer
        self._client: Any = None

    def _rate(self, seconds: float, send: Callable[[int], Any], end: Callable[[], Any]) -> float:
        start = now()
        for count in itertools.count(1):
            send(count % len(self._work.items))
            if now() - start > seconds:
                break
        end()
        return count / (now() - start)

    def _rate_of_calls(self, seconds: float, call: Callable[[int], Any]) -> float:
        """With as many of the consumer's calls in flight as a map would hold items."""
        window: collections.deque[Any] = collections.deque()

        def send(variant: int) -> None:
            window.append(call(variant))
            if len(window) >= self._work.depth:
                ray.get(window.popleft())

        return self._rate(seconds, send, lambda: ray.get(list(window)))

    def through_map(self, m: Any, seconds: float) -> float:
        m.reset()
        each, taking = self._work.items, self._consumer.take_from_map.remote(m)

        def send(i: int) -> None:
            m.put(None, each[i]) if self._work is items.LARGE else m.put_batch(None, [each[i]])

        return self._rate(seconds, send, lambda: (m.finish(), ray.get(taking)))

    def through_ray(self, seconds: float) -> float:
        each, take = self._work.items, self._consumer.take
        return self._rate_of_calls(seconds, lambda i: take.remote(ray.put(each[i])))

    def through_transfer_queue(self, seconds: float) -> float:
        torch, tensordict = map(importlib.import_module, ("torch", "tensordict"))
        self._client = self._client or transfer_queue()
        # The peer's batches are made ahead in its own form, while ours go as lists of rows.
        nest = partial(torch.nested.nested_tensor, layout=torch.jagged)
        batches = [tensordict.TensorDict({"tokens": nest(x)}, [ROWS]) for x in self._work.items]
        put, take = self._client.put, self._consumer.take_from_transfer_queue
        return self._rate_of_calls(seconds, lambda i: take.remote(put(batches[i], None, "bench")))


def compare(name: str, target: float, ours: Any, peer: Any, args: argparse.Namespace) -> None:
    for side in ours, peer:
        ray.get(side(args.seconds))
    rounds = [[ray.get(side(args.seconds)) for side in (ours, peer)] for _ in range(args.rounds)]
    ratios = sorted(a / b for a, b in rounds)
    rates = " against ".join(f"{statistics.median(side):.0f}" for side in zip(*rounds, strict=True))
    print(
        f"{name}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
        f"target {target}: {rates} a second",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("word", nargs="?", default="", help="only ratios with this in their names")
    args = parser.parse_args()
    chosen = {name: ratio for name, ratio in RATIOS.items() if args.word in name}
    if not chosen:
        parser.error(f"the ratios are {', '.join(RATIOS)}")
    # TransferQueue reserves a CPU for its controller and for each of its two storage units.
    with contextlib.closing(Cluster(cpus=3)) as cluster, libstage.ray.start() as stage:
        for name, (work, host, peer, target) in chosen.items():
            if peer == "through_transfer_queue":
                if not importlib.util.find_spec("transfer_queue"):
                    print(f"{name}: TransferQueue is missing: run tools/bootstrap bench-ray")
                    continue
                transfer_queue()
            consumer = cluster.on(host, Consumer, num_cpus=0).remote(work)
            producer = cluster.on(HEAD, Producer, num_cpus=0).remote(work, consumer)
            dtype, keys = ("uint8", 1) if work == "LARGE" else ("int32", ROWS)
            capacity = getattr(items, work).depth * keys
            m = stage.map(name, [dtype], node=host, capacity=capacity, posted=True)
            ours = partial(producer.through_map.remote, m)
            compare(name, target, ours, getattr(producer, peer).remote, args)


if __name__ == "__main__":
    main()
