"""pip builds a package that works away from the checkout, and the documented example runs on it."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from trees import BUILD, SOURCE

BORROWED = [pytest.importorskip(name) for name in ("numpy", "hatchling", "pip")]

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is missing")

# Unoptimised, to be quick. Nothing is fetched, so the build's tools come from this Python.
ENVIRONMENT = {**os.environ, "PYTHONPATH": "", "CFLAGS": "-O0"}
ENVIRONMENT.update(STAGE_NET_MODULE="", UCX_TLS="tcp", UCX_NET_DEVICES="lo")
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
OVER_THE_NETWORK = """
import libstage
with libstage.open(listen="tls://127.0.0.1:0,ucx://127.0.0.1:0", secret_file="secret") as host:
    tls, ucx = host.listening.split(",")
    with libstage.open(tls, secret_file="secret") as guest:
        print(guest.stats()["clients"])
    libstage.open(ucx, secret_file="secret").close()
"""


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, env=ENVIRONMENT, text=True, timeout=600)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The sources as a repository, which a tarball's are not."""
    folder = tmp_path_factory.mktemp("checkout")
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={SOURCE}"]
    run("git", "init", "-q", cwd=folder)
    paths = ["configure.ac", "pyproject.toml", "docs", "libstage", "tools/stagectl", "uapi"]
    run(*git, "add", *paths, cwd=SOURCE)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "test", cwd=SOURCE)
    run("git", "reset", "-q", "--hard", cwd=folder)
    return folder


def fresh_python(folder):
    venv.create(folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    homes = {str(Path(module.__file__).parents[1]) for module in BORROWED}
    (packages / "borrowed.pth").write_text("\n".join(homes))
    return folder / "bin/python", packages / "libstage"


def test_the_example_runs_on_a_wheel_built_from_a_git_url(checkout, tmp_path):
    python, package = fresh_python(tmp_path / "venv")
    run(python, "-m", "pip", "wheel", *OFFLINE, f"git+file://{checkout}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("libstage-*-cp311-abi3-linux_*.whl")
    run(python, "-m", "pip", "install", *OFFLINE, wheel, cwd=tmp_path)

    example = re.search(r"```python\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example[1])
    assert run(python, "example.py", cwd=tmp_path) == "4950\n"
    where = run(python, "-c", "import libstage; print(*libstage.__path__)", cwd=tmp_path)
    assert where == f"{package}\n"
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    exported = run("nm", "-Dj", "--defined-only", "_core.abi3.so", cwd=package)
    assert exported.split() == ["PyInit__core"]
    version = wheel.name.split("-")[1]
    assert run(python.with_name("stagectl"), "--version", cwd=tmp_path).split()[1] == version

    # The module beside the extension is found, if the build had what it needs.
    (tmp_path / "secret").write_text(os.urandom(16).hex())
    if (BUILD / "libstage/.libs/libstage-net.so").exists():
        assert run(python, "-c", OVER_THE_NETWORK, cwd=tmp_path) == "2\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.platform = 'darwin'", "runs on Linux only, and this is darwin"),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "a free-threaded build"),
        ("hook.CC[0] = 'absent-cc'", "needs absent-cc: install gcc"),
        ("os.environ['PKG_CONFIG_LIBDIR'] = '/absent'", "install liburing-dev"),
    ],
)
def test_a_build_that_cannot_work_says_why(change, message):
    code = f"import os, sys, sysconfig, hatch_build as hook; {change}; print(hook.find_obstacle())"
    assert message in run(sys.executable, "-B", "-c", code, cwd=SOURCE / "libstage/python")
