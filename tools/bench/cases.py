"""What the benchmark measures, and the targets."""

from dataclasses import dataclass, replace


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


def peer(program: str, name: str, server: str | None = None) -> Side:
    return Side(name, f"peers/{program}", (name,), peer=True, server=server)


def under(side: Side, condition: str) -> Side:
    """The same side with the option `--condition`."""
    name = f"{side.name}_{condition.replace('-', '_')}"
    return replace(side, name=name, args=(*side.args, f"--{condition}"))


def python(module: str, name: str, peer: bool = False, length: float = 1) -> Side:
    return Side(name, f"python/{module}.py", (name,), peer=peer, length=length)


def handoff(work: str, *peers: str) -> list[Side]:
    ways = "python", *peers
    return [python("handoff", f"{way}_{work}", peer=way in peers) for way in ways]


PYTHON_PEERS = "shared_ring", "iceoryx2", "pyzmq"
HANDOFFS = {"64": 1.5, "4m": 1, "dict": 1.2, "ragged": 1.2}  # with their targets
# 4 GiB each, so one sample has to do.
DISK_SIDES = "disk_write", "save", "disk_read", "restore"

# A round runs each once, in this order, which keeps ours close to those that it is held against.
SIDES = (
    peer("zeromq", "zeromq"),
    peer("boost", "spsc"),
    ours("rings"),
    ours("rings_taking"),
    ours("standalone"),
    peer("redis", "redis", server="redis"),
    ours("blocking"),
    ours("posted"),
    peer("boost", "boost_queue"),
    under(ours("posted"), "one-cpu"),
    under(peer("boost", "boost_queue"), "one-cpu"),
    under(ours("posted"), "crowded"),
    under(peer("boost", "boost_queue"), "crowded"),
    ours("batches"),
    peer("boost", "boost_queue_batches"),
    ours("threads_posted"),
    limit("condvar"),
    ours("copied_32m"),
    ours("whole_32m"),
    ours("copied_64k"),
    ours("whole_64k"),
    limit("bare_ring"),
    ours("low_rate"),
    ours("low_rate_no_spin"),
    ours("latency_blocking"),
    ours("latency_busy"),
    peer("boost", "spsc_latency"),
    ours("latency_asleep"),
    limit("wake"),
    ours("eight_producers"),
    ours("one_producer"),
    ours("keys_1m"),
    ours("keys_100k"),
    ours("three_groups"),
    ours("no_groups"),
    ours("ttl_1m"),
    ours("no_ttl_1m"),
    ours("waiters_50k"),
    ours("waiters_5k"),
    *(side for work in HANDOFFS for side in handoff(work, *PYTHON_PEERS)),
    *handoff("latency", "iceoryx2"),
    *(python("costs", f"put_{how}") for how in ("torch", "numpy", "many", "tuple", "dict")),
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
    Side("ucx_fitted_1m", "hosts", ("ucx-fitted",), peer=True, length=2),
    Side("openssl_1m", "hosts", ("openssl",), peer=True, length=2),
    Side("hosts_tls_1m", "hosts", ("ours-tls",), length=2, needs="openssl_1m"),
    *(Side(name, "ours", (name,), once=True) for name in DISK_SIDES),
    Side("neighbour", "ours", ("neighbour",), once=True),
    Side("neighbour_ordered", "ours", ("neighbour_ordered",), once=True),
    Side("idle", "ours", ("idle",), length=10, once=True),
    Side("system_calls", "ours", ("rings",), length=4, once=True),
)

RATIOS = (
    Ratio("ring_vs_spsc", 1, "rings", ("spsc",)),
    Ratio("ring_vs_zeromq", 4, "rings", ("zeromq",)),
    Ratio("standalone_vs_redis", 4, "standalone", ("redis",)),
    Ratio("calls_vs_boost_queue", 1.5, "posted", ("boost_queue",)),
    Ratio("calls_one_cpu_vs_boost_queue", 0.5, "posted_one_cpu", ("boost_queue_one_cpu",)),
    Ratio("calls_crowded_vs_boost_queue", 1, "posted_crowded", ("boost_queue_crowded",)),
    Ratio("batch_vs_boost_queue", 0.6, "batches", ("boost_queue_batches",)),
    Ratio("threads_blocking_vs_condvar", 1, "threads_posted", ("condvar",)),
    Ratio("latency_vs_spsc", 0.6, "latency_busy", ("spsc_latency",), "p50_us"),
    Ratio("whole_64k_vs_bare_ring", 0.95, "whole_64k", ("bare_ring",)),
    Ratio("low_rate_cpu_vs_no_spin", 0.8, "low_rate", ("low_rate_no_spin",), "cpu_us"),
    Ratio("eight_producers_vs_one", 0.8, "eight_producers", ("one_producer",)),
    Ratio("keys_1m_vs_100k", 0.7, "keys_1m", ("keys_100k",)),
    Ratio("three_groups_vs_plain", 0.33, "three_groups", ("no_groups",)),
    Ratio("ttl_1m_vs_plain", 0.67, "ttl_1m", ("no_ttl_1m",)),
    Ratio("waiters_50k_vs_5k", 0.7, "waiters_50k", ("waiters_5k",)),
    Ratio("latency_asleep_vs_wake", 0.8, "latency_asleep", ("wake",), "p50_us"),
    *(
        Ratio(f"python_{w}_vs_best", target, f"python_{w}", tuple(f"{p}_{w}" for p in PYTHON_PEERS))
        for w, target in HANDOFFS.items()
    ),
    Ratio("python_latency_vs_iceoryx2", 2, "python_latency", ("iceoryx2_latency",), "p50_us"),
    Ratio("python_torch_put_vs_numpy", 0.25, "put_torch", ("put_numpy",), "each_us"),
    Ratio("python_dict_put_vs_tuple", 0.8, "put_dict", ("put_tuple",), "each_us"),
    Ratio("python_put_many_vs_loop", 1.5, "put_many", ("put_numpy",), "each_us"),
    Ratio("loader_images_vs_torch", 4, "loader_images", ("torch_images",)),
    Ratio("loader_sliced_vs_torch", 8, "loader_sliced", ("torch_sliced",)),
    Ratio("loader_samples_vs_torch", 1.5, "loader_samples", ("torch_samples",)),
    Ratio("loader_ready_vs_threads", 1.5, "loader_ready", ("threads_ready",)),
    Ratio("loader_short_epochs_vs_torch", 3.5, "loader_short_epochs", ("torch_short_epochs",)),
    Ratio("loader_jpeg_vs_torch", 1.1, "loader_jpeg", ("torch_jpeg",)),
    Ratio("loader_cached_vs_torch", 1.6, "loader_cached", ("torch_uncached",)),
    Ratio("loader_stragglers_vs_torch", 1.7, "loader_stragglers", ("torch_stragglers",)),
    Ratio("loader_shared_vs_torch", 3, "loader_shared", ("torch_unshared",)),
    Ratio("hosts_1m_vs_ucx", 0.9, "hosts_1m", ("ucx_1m", "ucx_tuned_1m"), "bytes_per_s"),
    Ratio("hosts_1m_vs_fitted_ucx", 0.9, "hosts_1m", ("ucx_fitted_1m",), "bytes_per_s"),
    Ratio("hosts_tls_1m_vs_openssl", 0.8, "hosts_tls_1m", ("openssl_1m",), "bytes_per_s"),
    Ratio("snapshot_save_vs_disk", 0.8, "save", ("disk_write",), "bytes_per_s"),
    Ratio("snapshot_restore_vs_disk", 0.8, "restore", ("disk_read",), "bytes_per_s"),
    # Each piece of the manual's advice, over going without.
    Ratio("advice_hosting", 1.1, "rings", ("standalone",)),
    Ratio("advice_posting", 1.1, "posted", ("blocking",)),
    Ratio("advice_batches", 1.1, "batches", ("posted",)),
    Ratio("advice_buffers", 1.1, "whole_32m", ("copied_32m",)),
    Ratio("advice_views", 1.1, "rings", ("rings_taking",)),
)

FIGURES = (
    Figure("memory_per_key", "Bookkeeping per stored key", "keys_1m", "bytes_each", "B", 256),
    Figure("memory_per_parked", "Memory per parked pop", "waiters_50k", "bytes_each", "B"),
    Figure("idle_resident", "Idle server, resident", "idle", "resident_mib", "MiB", 4),
    Figure("idle_cpu", "Idle server and waiting client, CPU", "idle", "cpu_percent", "%"),
    Figure("system_calls", "System calls per 100 items", "system_calls", "per_100_items", ""),
    Figure("late", "Worst lateness beside 10 million keys", "neighbour", "worst_late_ms", "ms", 20),
    Figure("late_ordered", "The same, ordered", "neighbour_ordered", "worst_late_ms", "ms", 20),
    Figure("snapshot_save_late", "The same, beside a save", "save", "worst_late_ms", "ms", 20),
    Figure("snapshot_restore_late", "And beside a restore", "restore", "worst_late_ms", "ms", 20),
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
