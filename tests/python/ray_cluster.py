"""Ray on the two nodes that the script two-nodes has made. It is never started anywhere else."""

import contextlib
import os
import pathlib
import subprocess
import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from waiting import PATIENCE

HEAD, SECOND = "10.78.0.1", "10.78.0.2"
ADDRESS = f"{HEAD}:6379"
# In a PID namespace of its own, so that ending one process ends the whole node.
ENTER_SECOND = "ip netns exec second unshare --pid --fork --kill-child --mount-proc".split()
# `ray start` joins a head only with the setting that two-nodes turns off. Its children do without.
JOIN = "from ray.scripts import scripts as s; s.ray_constants.ENABLE_RAY_CLUSTER = True; s.main()"
START = [
    *("start", "--block", "--disable-usage-stats"),
    *("--num-gpus=0", f"--object-store-memory={400 << 20}"),
]


def _check_that_nothing_can_leave():
    routes = subprocess.check_output(["ip", "route"], text=True).splitlines()
    assert [route.split()[0] for route in routes] == ["10.78.0.0/24"], "run this under two-nodes"
    assert pathlib.Path("~/ray_bootstrap_config.yaml").expanduser().is_file()
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


class Cluster:
    def __init__(self, cpus=2):
        _check_that_nothing_can_leave()
        self._nodes, self._cpus = {}, f"--num-cpus={cpus}"
        try:
            head = [sys.executable, "-m", "ray.scripts.scripts"]
            self._start(HEAD, head, ["--head", "--include-dashboard=false"])
            self._start(
                SECOND, [*ENTER_SECOND, sys.executable, "-c", JOIN], [f"--address={ADDRESS}"]
            )
            ray.init(ADDRESS, _node_ip_address=HEAD)
        except BaseException:
            self.close()
            raise
        self.ids = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes()}
        assert sorted(self.ids) == [HEAD, SECOND]

    def _start(self, host, program, arguments):
        command = [*program, *START, self._cpus, f"--node-ip-address={host}", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        node = subprocess.Popen(command, env={**os.environ, "PYTHONUNBUFFERED": "1"}, **pipes)
        self._nodes[host], said = node, ""
        while "block forever" not in said:
            line = node.stdout.readline()
            assert line, f"Ray did not start on {host}:\n{said}"
            said += line

    def on(self, host, work, **options):
        """Make a function a task, or a class an actor, of one node."""
        there = NodeAffinitySchedulingStrategy(self.ids[host], soft=False)
        return ray.remote(work).options(scheduling_strategy=there, **options)

    def run(self, host, function, *args):
        return ray.get(self.on(host, function).remote(*args), timeout=PATIENCE)

    def lose_second(self):
        """As in a power cut: the link goes first, so no peer is told."""
        subprocess.run(["ip", "-n", "second", "address", "flush", "dev", "wire"], check=True)
        self._nodes[SECOND].kill()

    def close(self):
        ray.shutdown()
        for host, node in self._nodes.items():
            node.terminate() if host == HEAD else node.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.wait(1)
