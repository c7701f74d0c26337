"""Compiles what a wheel holds: the extension with the library inside it, the network module, and
stagectl with a shared library of its own.

The sources and the tuning flags are those of the Autotools build. CC, CPPFLAGS, CFLAGS, LDFLAGS,
PKG_CONFIG and CUDA_HOME have their usual meanings.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parents[2]
SOURCE_LISTS = [
    "libstage/sources.inc",
    "libstage/python/Makefile.inc",
    "tools/stagectl/Makefile.inc",
]
INCLUDES = ["-Iuapi", "-Ilibstage/include"]
FLAGS = ["-std=gnu11", "-pthread", "-fPIC", "-fvisibility=hidden", "-O2"]
DEFINES = ["-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64"]
NET_PACKAGES = ["jansson", "liburing"]
# Each carrier's macro, its sources, the packages to link, and those of which only headers are used.
CARRIERS = [
    ("HAVE_OPENSSL", "NET_TLS_SOURCES", ["libssl >= 3.0", "libcrypto"], []),
    ("HAVE_UCX", "NET_UCX_SOURCES", ["libsodium"], ["ucx >= 1.13"]),
]
# The character device is left to `make install`, which also installs its udev rule.
STAGECTL_FEATURES = {
    "HAVE_JANSSON": "jansson",
    "HAVE_LIBZIP": "libzip",
    "HAVE_MICROHTTPD": "libmicrohttpd >= 0.9.71",
    "HAVE_NCURSES": "ncursesw",
}


def read_version() -> str:
    header = (ROOT / "libstage/include/stage/version.h").read_text()
    return ".".join(re.findall(r"^#define STAGE_VERSION_[A-Z]+ (\d+)$", header, re.MULTILINE))


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


CC = words("CC") or ["cc"]
PKG_CONFIG = words("PKG_CONFIG") or ["pkg-config"]


def find_cuda() -> Path | None:
    for home in filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/usr"]):
        header = Path(home, "include/cudaTypedefs.h")
        if header.is_file() and b"PFN_cuGetProcAddress_v12000" in header.read_bytes():
            return header.parent
    return None


def list_sources(*variables: str) -> list[str]:
    text = "".join((ROOT / name).read_text() for name in SOURCE_LISTS).replace("\\\n", " ")
    lists = dict(re.findall(r"^(\w+) = (.*)", text, re.MULTILINE))
    return [file for name in variables for file in lists[name].split() if file.endswith(".c")]


def pkg_config(option: str, *packages: str) -> list[str]:
    command = [*PKG_CONFIG, option, *packages]
    return shlex.split(subprocess.check_output(command, text=True)) if packages else []


def is_installed(*packages: str) -> bool:
    return not subprocess.call([*PKG_CONFIG, "--exists", *packages])


def find_obstacle() -> str | None:
    """Says why the package cannot be built here."""
    if sys.platform != "linux":
        return f"runs on Linux only, and this is {sys.platform}"
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "needs CPython with the GIL: a free-threaded build or another Python will not do"
    for (program, *_), package in [(CC, "gcc"), (PKG_CONFIG, "pkg-config")]:
        if not shutil.which(program):
            return f"is being built from source, which needs {program}: install {package}"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "is being built from source, which needs Python's headers: install python3-dev"
    if not is_installed("liburing >= 2.1"):
        return "is being built from source, which needs liburing 2.1 or later: install liburing-dev"
    return None


class Compiler:
    """Leaves its objects and programs in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.command = [*CC, *FLAGS]
        wanted = r"STAGE_TRY_CFLAG\(\[(\S+)\], \[(?:TUNING|TLS)_CFLAGS\]\)"
        tuning = filter(self.accepts, re.findall(wanted, (ROOT / "configure.ac").read_text()))
        self.command = [*self.command, *tuning, *words("CFLAGS")]

    def accepts(self, flag: str) -> bool:
        command = [*self.command, "-Werror", flag, "-S", "-o-", "-xc", "-"]
        return not subprocess.run(command, input=b"extern int x;", capture_output=True).returncode

    def compile(self, sources: list[str], options: list[str]) -> list[str]:
        command = [*self.command, *DEFINES, *INCLUDES, *options, *words("CPPFLAGS")]

        def compile_one(source: str) -> str:
            result = str(self.folder / f"{source.replace('/', '-')}.o")
            # The network module shares some of the library's objects.
            if not os.path.exists(result):
                subprocess.check_call([*command, "-c", source, "-o", result], cwd=ROOT)
            return result

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(compile_one, sources))

    def link(self, name: str, inputs: list[str], packages: list[str]) -> Path:
        libraries = [*pkg_config("--libs", *packages), "-ldl"]
        command = [*self.command, *words("LDFLAGS"), *inputs, *libraries]
        subprocess.check_call([*command, "-o", self.folder / name], cwd=ROOT)
        return self.folder / name

    def link_shared(self, name: str, exports: str, objects: list[str], packages: list[str]) -> Path:
        options = ["-shared", f"-Wl,-soname,{name},--version-script={exports}"]
        return self.link(name, options + objects, packages)


def compile_library(compiler: Compiler) -> list[str]:
    cuda = find_cuda()
    driver = "LIBSTAGE_CUDA_SOURCES" if cuda else "LIBSTAGE_NO_CUDA_SOURCES"
    options = ["-Ilibstage", *pkg_config("--cflags", "liburing"), *([f"-I{cuda}"] if cuda else [])]
    return compiler.compile(list_sources("LIBSTAGE_SOURCES", driver), options)


def build_extension(compiler: Compiler, library: list[str]) -> Path:
    options = [f"-I{sysconfig.get_path('include')}"]
    objects = compiler.compile(list_sources("PYTHON_EXT_SOURCES"), options)
    exports = "libstage/python/ext/exports.map"
    return compiler.link_shared("_core.abi3.so", exports, library + objects, ["liburing"])


def build_net_module(compiler: Compiler) -> list[Path]:
    """Has the carriers whose dependencies are found. Without one there is no module."""
    options, lists, packages = ["-Ilibstage"], [], [*NET_PACKAGES]
    for macro, variable, linked, included in CARRIERS:
        if is_installed(*NET_PACKAGES, *linked, *included):
            options += [f"-D{macro}", *pkg_config("--cflags", *NET_PACKAGES, *linked, *included)]
            lists.append(variable)
            packages += linked
    if not lists:
        return []
    objects = compiler.compile(list_sources("NET_SOURCES", "NET_HELPER_SOURCES", *lists), options)
    return [compiler.link_shared("libstage-net.so", "libstage/net/exports.map", objects, packages)]


def build_stagectl(compiler: Compiler, library: list[str]) -> list[Path]:
    """With an RPATH, unlike a RUNPATH, it prefers its own library to one in LD_LIBRARY_PATH."""
    shared = compiler.link_shared("libstage.so.0", "libstage/libstage.map", library, ["liburing"])
    found = {macro: name for macro, name in STAGECTL_FEATURES.items() if is_installed(name)}
    options = [f'-DPACKAGE_VERSION="{read_version()}"', *(f"-D{macro}" for macro in found)]
    options += pkg_config("--cflags", "liburing", *found.values())
    # These are linked and not loaded late, since auditwheel bundles only what is linked.
    options += ["-DLIBZIP_SONAME=NULL", "-DMICROHTTPD_SONAME=NULL"]
    objects = compiler.compile(list_sources("tools_stagectl_stagectl_SOURCES"), options)
    inputs = [*objects, str(shared), "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN"]
    return [shared, compiler.link("stagectl", inputs, [*found.values()])]


class ExtensionHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":
            sys.exit("libstage has no editable install: see Developing in docs/python.md")
        if obstacle := find_obstacle():
            sys.exit(f"libstage {obstacle}")
        self.folder = tempfile.TemporaryDirectory()
        compiler = Compiler(Path(self.folder.name))
        library = compile_library(compiler)
        built = [build_extension(compiler, library), *build_net_module(compiler)]
        for file in built + build_stagectl(compiler, library):
            build_data["force_include"][str(file)] = f"libstage/{file.name}"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
