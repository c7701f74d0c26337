"""The hardware and the versions that figures belong to. What cannot be found is left out."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from runner import Missing, find_python, find_tool

VERSION_COMMANDS = {
    "liburing": "pkg-config --modversion liburing",
    "ZeroMQ": "pkg-config --modversion libzmq",
    "Redis": "redis-server --version",
    "hiredis": "pkg-config --modversion hiredis",
    "OpenSSL": "pkg-config --modversion libssl",
    "UCX": "pkg-config --modversion ucx",
}
PYTHON_PACKAGES = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "tensorflow": "TensorFlow",
    "tensorflow-cpu": "TensorFlow",
}


def version_from(tool: str, *args: str) -> str | None:
    with suppress(Missing):
        done = subprocess.run([find_tool(tool), *args], capture_output=True, text=True)
        if not done.returncode and (found := re.search(r"\d+(\.\d+)+", done.stdout)):
            return found[0]
    return None


def hardware() -> str:
    cpus = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpus, re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} {'virtual ' if ' hypervisor' in cpus else ''}CPUs "
        f"({model[1] if model else platform.machine()}), {memory:.0f} GiB"
    )


def versions() -> dict[str, str]:
    found: dict[str, str | None] = {"Linux": platform.release().split("-")[0]}
    with suppress(OSError):
        system = platform.freedesktop_os_release()
        found[system["NAME"]] = system.get("VERSION_ID")
    compiler = (os.environ.get("CC") or "cc").split()
    found[Path(compiler[0]).name] = version_from(*compiler, "--version")
    found |= {name: version_from(*command.split()) for name, command in VERSION_COMMANDS.items()}
    with suppress(OSError):
        header = Path("/usr/include/boost/version.hpp").read_text()
        found["Boost"] = ".".join(re.findall(r'LIB_VERSION "(\d+)_(\d+)', header)[0])
    found["Python"] = version_from(find_python(), "--version")
    for package, name in PYTHON_PACKAGES.items():
        code = f"import importlib.metadata as m; print(m.version('{package}'))"
        found[name] = found.get(name) or version_from(find_python(), "-c", code)
    return {name: version for name, version in found.items() if version}
