"""Builds the wheel for any Linux with glibc 2.28 or later. `tools/bootstrap wheel` runs it.

usage: portable_wheel.py KIT OUTPUT-FOLDER

The kit has two conda prefixes: tools/ with the compiler, and root/usr/ with the libraries.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

PLATFORM = "manylinux_2_28_x86_64"
# What Python loads, as opposed to what only stagectl does.
IN_PROCESS = ["_core.abi3.so", "libstage-net.so"]
SYMBOL_PREFIX = "libstage_"
NOTICE = """\
libstage.libs/ holds these libraries as conda-forge built them, with new names for their files and
some symbols. The folder of each has its licence, and the recipe that built it, which says where its
source is. They are linked dynamically, and may be replaced.

"""


def build_environment(kit: Path) -> dict[str, str]:
    libraries = kit / "root/usr/lib"
    return {
        "PATH": f"{kit}/tools/bin:{os.defpath}",
        "CC": "x86_64-conda-linux-gnu-gcc",
        "CFLAGS": f"-Werror=implicit-function-declaration {os.environ.get('CFLAGS', '')}",
        "LDFLAGS": shlex.join(["-s", f"-Wl,-rpath,{libraries},-rpath-link,{libraries}"]),
        "CUDA_HOME": f"{kit}/root/usr/targets/x86_64-linux",
        "PKG_CONFIG": "pkg-config.bin",
        "PKG_CONFIG_LIBDIR": f"{libraries}/pkgconfig",
        "PKG_CONFIG_SYSROOT_DIR": f"{kit}/root",
        "PKG_CONFIG_ALLOW_SYSTEM_CFLAGS": "1",
        "PKG_CONFIG_ALLOW_SYSTEM_LIBS": "1",
    }


def run_module(*arguments: str | Path) -> None:
    subprocess.check_call([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL)


def only_file(folder: Path) -> Path:
    (file,) = folder.iterdir()
    return file


def bundled_for(file: Path, bundle: Path) -> set[Path]:
    """The bundled libraries that it loads, directly or not."""
    with file.open("rb") as stream:
        tags = ELFFile(stream).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        direct = {bundle / tag.needed for tag in tags if (bundle / tag.needed).exists()}
    return direct.union(*(bundled_for(library, bundle) for library in direct))


def exported_by(library: Path) -> set[str]:
    with library.open("rb") as stream:
        symbols = ELFFile(stream).get_section_by_name(".dynsym").iter_symbols()
        return {s.name for s in symbols if s.name and isinstance(s["st_shndx"], int)}


def rename_symbols(tree: Path, names: Path) -> None:
    """Gives the bundled libraries that Python loads symbols of their own.

    A new file name is not enough. The loader prefers a symbol that the program has made global, so
    our libssl could end up calling another OpenSSL's libcrypto, or TensorFlow's BoringSSL.
    """
    package, bundle = tree / "libstage", tree / "libstage.libs"
    loaded = set().union(*(bundled_for(package / name, bundle) for name in IN_PROCESS))
    symbols = set().union(*map(exported_by, loaded))
    names.write_text("".join(f"{name} {SYMBOL_PREFIX}{name}\n" for name in sorted(symbols)))
    for file in [*package.glob("*.so*"), package / "stagectl", *bundle.iterdir()]:
        if file in loaded or bundled_for(file, bundle) & loaded:
            subprocess.check_call(["patchelf", "--rename-dynamic-symbols", names, file])


def add_licences(tree: Path, kit: Path) -> None:
    (metadata,) = tree.glob("*.dist-info")
    folder = metadata / "licenses"
    records = [json.loads(file.read_text()) for file in kit.glob("root/usr/conda-meta/*.json")]
    owners = {file: record for record in records for file in record["files"]}
    lines = []
    for library in sorted((tree / "libstage.libs").iterdir()):
        record = owners["lib/" + re.sub(r"-[0-9a-f]{8}\.", ".", library.name)]
        info, own = Path(record["extracted_package_dir"], "info"), folder / record["name"]
        shutil.copytree(info / "licenses", own, dirs_exist_ok=True)
        for recipe in info.glob("recipe/**/*.yaml"):
            if recipe.name in ("meta.yaml", "recipe.yaml"):
                shutil.copy(recipe, own / "-".join(recipe.relative_to(info).parts))
        lines.append(f"{library.name}: {record['name']} {record['version']}, {record['license']}\n")
    (folder / "BUNDLED.txt").write_text(NOTICE + "".join(lines))


def main(kit: Path, output: Path) -> None:
    environment = build_environment(kit)
    os.environ.clear()
    os.environ.update(environment)
    with tempfile.TemporaryDirectory() as scratch:
        plain, repaired, unpacked, packed = (Path(scratch, name) for name in "1234")
        run_module("hatchling", "build", "--target=wheel", f"--directory={plain}")
        repair = ["repair", f"--plat={PLATFORM}", "--only-plat", f"--wheel-dir={repaired}"]
        run_module("auditwheel", *repair, only_file(plain))
        run_module("wheel", "unpack", f"--dest={unpacked}", only_file(repaired))
        tree = only_file(unpacked)
        rename_symbols(tree, Path(scratch, "names"))
        add_licences(tree, kit)
        packed.mkdir()
        run_module("wheel", "pack", f"--dest-dir={packed}", tree)
        output.mkdir(exist_ok=True)
        print(shutil.copy(only_file(packed), output))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
