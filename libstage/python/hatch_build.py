"""Compiles the extension for a wheel, with the library inside it and the network module beside it.

The sources are those that the Autotools build lists. CC, CPPFLAGS, CFLAGS, LDFLAGS and CUDA_HOME
have their usual meanings.
"""

import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE_LISTS = ["libstage/sources.inc", "libstage/python/Makefile.inc"]
INCLUDES = ["uapi", "libstage/include", "libstage"]
FLAGS = ["-std=gnu11", "-pthread", "-fPIC", "-fvisibility=hidden", "-O2"]
DEFINES = ["-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64"]
NET_PACKAGES = ["jansson", "liburing"]
# Each carrier's macro, its sources, the packages to link, and those of which only headers are used.
CARRIERS = [
    ("HAVE_OPENSSL", "NET_TLS_SOURCES", ["libssl >= 3.0", "libcrypto"], []),
    ("HAVE_UCX", "NET_UCX_SOURCES", ["libsodium"], ["ucx >= 1.13"]),
]


def read_version():
    header = (Path(__file__).parents[1] / "include/stage/version.h").read_text()
    return ".".join(re.findall(r"^#define STAGE_VERSION_[A-Z]+ (\d+)$", header, re.MULTILINE))


def words(variable, default=""):
    return shlex.split(os.environ.get(variable, default))


def find_cuda():
    for home in filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/usr"]):
        header = Path(home, "include/cudaTypedefs.h")
        if header.is_file() and b"PFN_cuGetProcAddress_v12000" in header.read_bytes():
            return header.parent
    return None


def list_sources(root, *variables):
    text = "".join((root / name).read_text() for name in SOURCE_LISTS).replace("\\\n", " ")
    lists = dict(re.findall(r"^(\w+) = (.*)", text, re.MULTILINE))
    return [file for name in variables for file in lists[name].split() if file.endswith(".c")]


def pkg_config(option, *packages):
    """None if one of them is missing."""
    found = subprocess.run(["pkg-config", option, *packages], capture_output=True, text=True)
    return None if found.returncode else shlex.split(found.stdout)


def link_shared(root, output, sources, options, libraries):
    compiler = [*words("CC", "cc"), *FLAGS, *words("CFLAGS")]
    options = [*DEFINES, *(f"-I{i}" for i in INCLUDES), *options, *words("CPPFLAGS")]

    def compile_one(source):
        result = output.with_name(f"{source.replace('/', '-')}.o")
        subprocess.run([*compiler, *options, "-c", source, "-o", result], cwd=root, check=True)
        return result

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sources))
    link = ["-shared", *words("LDFLAGS"), *objects, *libraries, "-ldl"]
    subprocess.run([*compiler, *link, "-o", output], cwd=root, check=True)
    return output


def build_extension(root, folder):
    uring = pkg_config("--cflags", "liburing >= 2.1")
    if uring is None:
        raise RuntimeError("libstage needs liburing 2.1 or later: install liburing-dev")
    cuda = find_cuda()
    driver = "LIBSTAGE_CUDA_SOURCES" if cuda else "LIBSTAGE_NO_CUDA_SOURCES"
    sources = list_sources(root, "LIBSTAGE_SOURCES", driver, "PYTHON_EXT_SOURCES")
    includes = [f"-I{i}" for i in (sysconfig.get_path("include"), cuda) if i]
    exports = "-Wl,--version-script=libstage/python/ext/exports.map"
    libraries = [exports, *pkg_config("--libs", "liburing")]
    return link_shared(root, folder / "_core.abi3.so", sources, includes + uring, libraries)


def build_net_module(root, folder):
    """Has the carriers whose dependencies are found. None if there is none."""
    options, lists, packages = [], [], [*NET_PACKAGES]
    for macro, variable, linked, included in CARRIERS:
        flags = pkg_config("--cflags", *NET_PACKAGES, *linked, *included)
        if flags is not None:
            options += [f"-D{macro}", *flags]
            lists.append(variable)
            packages += linked
    if not lists:
        return None
    sources = list_sources(root, "NET_SOURCES", "NET_HELPER_SOURCES", *lists)
    exports = "-Wl,--version-script=libstage/net/exports.map"
    libraries = [exports, *pkg_config("--libs", *packages)]
    return link_shared(root, folder / "libstage-net.so", sources, options, libraries)


class ExtensionHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":
            raise RuntimeError("there is no editable install: see Developing in docs/python.md")
        self.folder = tempfile.TemporaryDirectory()
        for build in (build_extension, build_net_module):
            if built := build(Path(self.root), Path(self.folder.name)):
                build_data["force_include"][str(built)] = f"libstage/{built.name}"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
