"""Compiles the extension for a wheel, with the library inside it.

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


def liburing(option):
    found = subprocess.run(["pkg-config", option, "liburing >= 2.1"], stdout=subprocess.PIPE)
    if found.returncode:
        raise RuntimeError("libstage needs liburing 2.1 or later: install liburing-dev")
    return shlex.split(found.stdout.decode())


def build(root, folder):
    cuda = find_cuda()
    compiler = [*words("CC", "cc"), *FLAGS, *words("CFLAGS")]
    includes = [*INCLUDES, sysconfig.get_path("include"), *([cuda] if cuda else [])]
    options = [*DEFINES, *(f"-I{i}" for i in includes), *liburing("--cflags"), *words("CPPFLAGS")]

    def compile_one(source):
        output = folder / f"{source.replace('/', '-')}.o"
        subprocess.run([*compiler, *options, "-c", source, "-o", output], cwd=root, check=True)
        return output

    driver = "LIBSTAGE_CUDA_SOURCES" if cuda else "LIBSTAGE_NO_CUDA_SOURCES"
    sources = list_sources(root, "LIBSTAGE_SOURCES", driver, "PYTHON_EXT_SOURCES")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sources))
    extension = folder / "_core.abi3.so"
    link = ["-shared", "-Wl,--version-script=libstage/python/ext/exports.map", *words("LDFLAGS")]
    libraries = [*liburing("--libs"), "-ldl"]
    subprocess.run([*compiler, *link, *objects, *libraries, "-o", extension], cwd=root, check=True)
    return extension


class ExtensionHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":
            raise RuntimeError("there is no editable install: see Developing in docs/python.md")
        self.folder = tempfile.TemporaryDirectory()
        extension = build(Path(self.root), Path(self.folder.name))
        build_data["force_include"][str(extension)] = f"libstage/{extension.name}"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
