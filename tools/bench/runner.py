"""Takes one sample of a side, and looks after the processes that it needs."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cases import Side

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "libstage"
PACKAGE = "libstage/python/libstage"
PATIENCE = 120  # seconds beyond a sample's own, which cover a first import of a framework

# The command of each server, and what it prints once clients may come. Redis listens only in the
# scratch folder.
SERVERS = {
    "redis": (
        ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""],
        "ready to accept connections",
    ),
}

Sample = dict[str, float]


class Missing(Exception):
    """Something that a side needs is not on this machine."""


class Failed(Exception):
    """A side ran and gave no figures."""


def find_tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(CACHE / "root/usr/bin" / name)
    if not path:
        raise Missing(f"{name} is not installed")
    return path


def find_python() -> str:
    chosen = os.environ.get("STAGE_PYTHON")
    return chosen or shutil.which(CACHE / "venv/bin/python3") or sys.executable


class Process:
    """A program in a process group of its own, which ends with it."""

    def __init__(self, command: list[str], folder: Path, env: dict[str, str]) -> None:
        self.errors = tempfile.TemporaryFile(dir=folder)
        self.popen = subprocess.Popen(
            command,
            cwd=folder,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            process_group=0,
        )

    def tell(self, line: str) -> None:
        assert self.popen.stdin
        with suppress(BrokenPipeError):  # the answer that does not come will say why
            self.popen.stdin.write(f"{line}\n".encode())

    def line_with(self, text: str, timeout: float) -> str:
        assert self.popen.stdout
        deadline = time.monotonic() + timeout
        while select.select([self.popen.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            line: str = self.popen.stdout.readline().decode(errors="replace")
            if not line:
                raise self.complaint()
            if text in line.lower():
                return line
        self.end()
        raise Failed(f"no answer in {timeout:.0f} s")

    def finish(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(PATIENCE)
        if self.popen.returncode != 0:
            raise self.complaint()

    def complaint(self) -> Exception:
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(5)
        self.errors.seek(0)
        lines = self.errors.read().decode(errors="replace").strip().splitlines()
        reason = lines[-1] if lines else f"it ended with status {self.popen.returncode}"
        absent = reason.startswith(("ModuleNotFoundError", "FileNotFoundError"))
        return Missing(reason) if absent else Failed(reason)

    def end(self) -> None:
        for how in signal.SIGTERM, signal.SIGKILL:
            if self.popen.poll() is None:
                os.killpg(self.popen.pid, how)
                with suppress(subprocess.TimeoutExpired):
                    self.popen.wait(10)


class Runner(ExitStack):
    """Servers and Python programs start when first needed, and last until this is closed."""

    def __init__(self, build: Path) -> None:
        super().__init__()
        self.build = build
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stage-bench-")))
        self.env = os.environ | {"PYTHONPATH": str(self.folder), "TF_CPP_MIN_LOG_LEVEL": "2"}
        self.lasting: dict[str, Process] = {}
        self.assemble_package()

    def assemble_package(self) -> None:
        """The modules are in the source tree, and the extension is in the build tree."""
        extension = self.build / PACKAGE / "_core.abi3.so"
        if extension.exists():
            shutil.copytree(HERE.parents[1] / PACKAGE, self.folder / "libstage")
            shutil.copy(extension, self.folder / "libstage")

    @contextmanager
    def running(self, command: list[str]) -> Iterator[Process]:
        process = Process(command, self.folder, self.env)
        try:
            yield process
        finally:
            process.end()
            process.errors.close()

    def serve(self, name: str) -> None:
        (tool, *args), ready = SERVERS[name]
        if name not in self.lasting:
            server = self.enter_context(self.running([find_tool(tool), *args]))
            try:
                server.line_with(ready, PATIENCE)
            except Failed as error:
                raise Failed(f"{tool} did not start: {error}") from None
            self.lasting[name] = server

    def ask_python(self, side: Side, seconds: float) -> str:
        if side.program not in self.lasting:
            command = [find_python(), str(HERE / side.program)]
            self.lasting[side.program] = self.enter_context(self.running(command))
        self.lasting[side.program].tell(f"{side.args[0]} {seconds}")
        try:
            return self.lasting[side.program].line_with('{"', seconds + PATIENCE)
        except (Missing, Failed):
            del self.lasting[side.program]
            raise

    def run_program(self, side: Side, seconds: float, wrapper: tuple[str, ...] = ()) -> str:
        program = self.build / "tools/bench" / side.program
        if not program.exists():
            raise Missing(f"tools/bench/{side.program} is not built")
        if side.server:
            self.serve(side.server)
        span = [f"{seconds:g}"] if side.program == "hosts" else ["--seconds", f"{seconds:g}"]
        with self.running([*wrapper, str(program), *side.args, *span]) as process:
            line = process.line_with('{"', seconds + PATIENCE)
            process.finish()
            return line

    def count_system_calls(self, side: Side, seconds: float) -> Sample:
        """Those of every thread and process, from start to end."""
        summary = self.folder / "strace"
        strace = find_tool("strace"), "-f", "-c", "-U", "calls,name", "-o", str(summary)
        items = json.loads(self.run_program(side, seconds, strace))["items"]
        calls = int(summary.read_text().split()[-2])
        return {"per_100_items": 100 * calls / items}

    def sample(self, side: Side, seconds: float) -> Sample:
        if side.name == "system_calls":
            return self.count_system_calls(side, seconds)
        run = self.ask_python if side.program.endswith(".py") else self.run_program
        return dict(json.loads(run(side, seconds)))
