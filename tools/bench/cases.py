"""What the benchmark measures, and the targets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Side:
    """One thing to measure. A peer that cannot run is missing; a side of ours has failed."""

    name: str
    program: str  # under tools/bench
    args: tuple[str, ...]
    peer: bool = False
    server: str | None = None
    length: float = 1  # times the usual span
    once: bool = False  # not a timing, so one sample will do
    needs: str | None = None  # a side without which this one cannot run either


@dataclass(frozen=True)
class Ratio:
    """How many times better `ours` is than the best of `others`."""

    name: str
    target: float
    ours: str
    others: tuple[str, ...]
    metric: str = "items_per_s"


@dataclass(frozen=True)
class Figure:
    name: str
    label: str
    side: str
    metric: str
    unit: str
    at_most: float | None = None


def ours(name: str) -> Side:
    return Side(name, "ours", (name,))


def limit(name: str) -> Side:
    return Side(name, "limits", (name,), peer=True)


def iceoryx(case: str) -> Side:
    return Side(f"iceoryx_{case}", "peers/iceoryx", (case,), peer=True, server="roudi")


def python(module: str, name: str, peer: bool = False, length: float = 1) -> Side:
    return Side(name, f"python/{module}.py", (name,), peer=peer, length=length)


# A round runs each once, in this order, which keeps ours close to those that it is held against.
SIDES = (
    ours("threads_blocking"),
    ours("threads_batched"),
    limit("condvar"),
    python("mapstage", "tensorflow_64", peer=True),
    ours("processes_batched"),
    Side("zeromq_64", "peers/zeromq", ("stream_64",), peer=True),
    iceoryx("polling_64"),
    ours("processes_blocking"),
    iceoryx("waitset_64"),
    ours("standalone_batched"),
    Side("redis_64", "peers/redis", ("stream_64",), peer=True, server="redis"),
    iceoryx("polling_64k"),
    ours("zero_copy_64k"),
    iceoryx("waitset_64k"),
    ours("zero_copy_64m"),
    ours("zero_copy_64k_depth_4"),
    ours("copy_in_64m"),
    limit("memcpy_64m"),
    ours("latency_busy"),
    iceoryx("latency"),
    ours("latency_blocking"),
    ours("latency_asleep"),
    limit("wake"),
    Side("one_cpu_batched", "ours", ("processes_batched", "--one-cpu")),
    Side("one_cpu_condvar", "limits", ("condvar", "--one-cpu"), peer=True),
    ours("eight_producers"),
    ours("one_producer"),
    ours("keys_1m"),
    ours("keys_100k"),
    ours("waiters_50k"),
    ours("waiters_5k"),
    python("arrays", "python_64"),
    python("arrays", "queue_64", peer=True),
    python("arrays", "python_4m"),
    python("arrays", "queue_4m", peer=True),
    python("loaders", "loader_images", length=2),
    python("loaders", "torch_images", peer=True, length=2),
    python("loaders", "loader_sliced", length=2),
    python("loaders", "torch_sliced", peer=True, length=2),
    python("loaders", "loader_samples", length=2),
    python("loaders", "torch_samples", peer=True, length=2),
    python("workloads", "loader_ready", length=2),
    python("workloads", "threads_ready", peer=True, length=2),
    python("workloads", "loader_short_epochs", length=2),
    python("workloads", "torch_short_epochs", peer=True, length=2),
    python("workloads", "loader_jpeg", length=4),
    python("workloads", "torch_jpeg", peer=True, length=4),
    python("workloads", "loader_cached", length=2),
    python("workloads", "torch_uncached", peer=True, length=2),
    python("workloads", "loader_stragglers", length=6),
    python("workloads", "torch_stragglers", peer=True, length=6),
    python("workloads", "loader_shared", length=2),
    python("workloads", "torch_unshared", peer=True, length=2),
    Side("ucx_1m", "hosts", ("ucx",), peer=True, length=2),
    Side("hosts_1m", "hosts", ("ours",), length=2, needs="ucx_1m"),
    Side("ucx_tuned_1m", "hosts", ("ucx-tuned",), peer=True, length=2),
    Side("openssl_1m", "hosts", ("openssl",), peer=True, length=2),
    Side("hosts_tls_1m", "hosts", ("ours-tls",), length=2, needs="openssl_1m"),
    Side("neighbour", "ours", ("neighbour",), once=True),
    Side("neighbour_ordered", "ours", ("neighbour_ordered",), once=True),
    Side("idle", "ours", ("idle",), length=10, once=True),
    Side("system_calls", "ours", ("processes_batched",), length=4, once=True),
)

ICEORYX_64 = "iceoryx_polling_64", "iceoryx_waitset_64"
ICEORYX_64K = "iceoryx_polling_64k", "iceoryx_waitset_64k"

RATIOS = (
    Ratio("threads_batched_vs_condvar", 2, "threads_batched", ("condvar",)),
    Ratio("threads_blocking_vs_condvar", 1, "threads_blocking", ("condvar",)),
    Ratio("processes_batched_vs_condvar", 2, "processes_batched", ("condvar",)),
    Ratio("processes_batched_vs_iceoryx", 10, "processes_batched", ICEORYX_64),
    Ratio("processes_batched_vs_zeromq", 3, "processes_batched", ("zeromq_64",)),
    Ratio("processes_batched_vs_tensorflow", 30, "processes_batched", ("tensorflow_64",)),
    Ratio("processes_blocking_vs_iceoryx", 1.5, "processes_blocking", ICEORYX_64),
    Ratio("standalone_batched_vs_redis", 15, "standalone_batched", ("redis_64",)),
    Ratio("zero_copy_64k_vs_iceoryx", 3, "zero_copy_64k", ICEORYX_64K),
    Ratio("zero_copy_64m_vs_64k", 0.5, "zero_copy_64m", ("zero_copy_64k_depth_4",)),
    Ratio("copy_in_64m_vs_memcpy", 0.9, "copy_in_64m", ("memcpy_64m",), "bytes_per_s"),
    Ratio("latency_busy_vs_iceoryx", 3, "latency_busy", ("iceoryx_latency",), "p50_us"),
    Ratio("latency_asleep_vs_wake", 0.67, "latency_asleep", ("wake",), "p50_us"),
    Ratio("one_cpu_batched_vs_condvar", 1, "one_cpu_batched", ("one_cpu_condvar",)),
    Ratio("eight_producers_vs_one", 0.5, "eight_producers", ("one_producer",)),
    Ratio("keys_1m_vs_100k", 0.5, "keys_1m", ("keys_100k",)),
    Ratio("waiters_50k_vs_5k", 0.5, "waiters_50k", ("waiters_5k",)),
    Ratio("python_64_vs_queue", 10, "python_64", ("queue_64",)),
    Ratio("python_4m_vs_queue", 30, "python_4m", ("queue_4m",)),
    Ratio("loader_images_vs_torch", 4, "loader_images", ("torch_images",)),
    Ratio("loader_sliced_vs_torch", 8, "loader_sliced", ("torch_sliced",)),
    Ratio("loader_samples_vs_torch", 1.5, "loader_samples", ("torch_samples",)),
    Ratio("loader_ready_vs_threads", 1.5, "loader_ready", ("threads_ready",)),
    Ratio("loader_short_epochs_vs_torch", 3.5, "loader_short_epochs", ("torch_short_epochs",)),
    Ratio("loader_jpeg_vs_torch", 1.1, "loader_jpeg", ("torch_jpeg",)),
    Ratio("loader_cached_vs_torch", 1.6, "loader_cached", ("torch_uncached",)),
    Ratio("loader_stragglers_vs_torch", 1.7, "loader_stragglers", ("torch_stragglers",)),
    Ratio("loader_shared_vs_torch", 3, "loader_shared", ("torch_unshared",)),
    Ratio("hosts_1m_vs_ucx", 0.8, "hosts_1m", ("ucx_1m", "ucx_tuned_1m"), "bytes_per_s"),
    Ratio("hosts_tls_1m_vs_openssl", 0.8, "hosts_tls_1m", ("openssl_1m",), "bytes_per_s"),
)

FIGURES = (
    Figure("memory_per_key", "Bookkeeping per stored key", "keys_1m", "bytes_each", "B", 256),
    Figure("memory_per_parked", "Memory per parked pop", "waiters_50k", "bytes_each", "B"),
    Figure("idle_resident", "Idle server, resident", "idle", "resident_mib", "MiB", 4),
    Figure("idle_cpu", "Idle server and waiting client, CPU", "idle", "cpu_percent", "%"),
    Figure("system_calls", "System calls per 100 items", "system_calls", "per_100_items", ""),
    Figure("late", "Worst lateness beside 10 million keys", "neighbour", "worst_late_ms", "ms", 20),
    Figure("late_ordered", "The same, ordered", "neighbour_ordered", "worst_late_ms", "ms", 20),
    Figure("blocking_p50", "Latency of blocking calls, p50", "latency_blocking", "p50_us", "µs"),
    Figure("blocking_p99", "Latency of blocking calls, p99", "latency_blocking", "p99_us", "µs"),
)


def select(words: list[str]) -> list[Side]:
    """The sides that are named, and those of each ratio or figure whose name contains a word."""
    wanted = set()
    for word in words or [""]:
        names = {side.name for side in SIDES if side.name == word}
        if not names:
            names = {n for r in RATIOS if word in r.name for n in (r.ours, *r.others)}
            names |= {figure.side for figure in FIGURES if word in figure.name}
        if not names:
            raise ValueError(f'no ratio, figure or side is called "{word}"')
        wanted |= names
    return [side for side in SIDES if side.name in wanted]
