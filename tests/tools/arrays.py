"""NumPy's side of test-npy.sh. The argument names a case, and a server is running."""

import io
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128", "S7"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SHAPES = [(), (0,), (5,), (3, 0, 2), (4, 1), (3, 5), (2, 3, 4, 5), (2,) + (1,) * 30 + (3,)]
VERSIONS = [(1, 0), (2, 0), (3, 0)]
MAX_FIELDS = 64

rng = np.random.default_rng(1)


def stagectl(*args, status=0, stdin=b""):
    done = subprocess.run(["stagectl", *args], input=stdin, capture_output=True, check=False)
    assert done.returncode == status, (args, done.returncode, done.stderr)
    return done


def random_array(dtype, shape):
    """Random bits, so that NaNs of every kind are among the floats."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    top = {"b": 2, "S": 3}.get(dtype.kind, 256)
    return rng.integers(0, top, size, dtype=np.uint8).view(dtype).reshape(shape)


def encode(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def assert_same(saved, loaded):
    assert saved.shape == loaded.shape, (saved.shape, loaded.shape)
    if saved.dtype.kind == "S":
        assert loaded.dtype.kind == "S" and saved.tolist() == loaded.tolist()
        return
    native = saved.dtype.newbyteorder("=")
    assert loaded.dtype == native, (saved.dtype, loaded.dtype)
    expected = saved if saved.dtype.isnative else saved.byteswap()
    assert expected.tobytes() == loaded.tobytes(), (saved.dtype, saved.shape)


def create(name, arrays):
    dtypes = ("string" if a.dtype.kind == "S" else a.dtype.name for a in arrays)
    stagectl("create", name, *(f"--field={dtype}" for dtype in dtypes))


def round_trip(name, cases):
    """Each array is a field of one key, which keeps the number of processes small."""
    create(name, [array for array, _ in cases])
    for i, (array, version) in enumerate(cases):
        Path(f"in{i}.npy").write_bytes(encode(array, version))
    stagectl("put", name, "1", *(f"in{i}.npy" for i in range(len(cases))))
    stream = io.BytesIO(stagectl("get", name, "1", *["-"] * len(cases)).stdout)
    for array, _ in cases:
        assert_same(array, np.load(stream))
    assert not stream.read()


def round_trips():
    cases = [
        (np.asarray(random_array(np.dtype(dtype).newbyteorder(end), shape), order=order), version)
        for dtype, shape, end, order, version in itertools.product(
            DTYPES, SHAPES, "<>", "CF", VERSIONS
        )
    ]
    for start in range(0, len(cases), MAX_FIELDS):
        round_trip(f"m{start}", cases[start : start + MAX_FIELDS])

    arrays = [random_array(dtype, (3, 5)).T for dtype in DTYPES]
    files = [f"{dtype}.npy" for dtype in DTYPES]
    create("files", arrays)
    for file, array in zip(files, arrays, strict=True):
        np.save(file, array)
    stagectl("put", "files", "1", *files)
    stagectl("pop", "files", "1", *(f"out-{file}" for file in files))
    for file, array in zip(files, arrays, strict=True):
        assert_same(array, np.load(f"out-{file}"))
    print(len(cases), "arrays")


def large():
    arrays = [random_array(">c16", (301, 7, 43)).T, random_array("S33", (211, 199)).T]
    round_trip("m", [(array, None) for array in arrays])


def pipes():
    x, y = random_array("uint8", (300, 400)), random_array(">f8", (2, 3))
    stagectl("create", "m", "--field=x:uint8", "--field=y:float64")
    stagectl("put", "m", "-3", "y=-", "x=-", stdin=encode(y) + encode(x))
    done = stagectl("popitem", "m", "y=-", "x=-")
    stream = io.BytesIO(done.stdout)
    assert_same(y, np.load(stream))
    assert_same(x, np.load(stream))
    assert not stream.read() and done.stderr == b"-3\n"


def refusals():
    good = encode(np.ones((2, 3), "float32"))
    archive = io.BytesIO()
    np.savez(archive, x=np.ones(3))
    causes = [
        (encode(np.array([{}, None], object)), "object array"),
        (encode(np.ones((2, 3), "float64")), 'dtype is float64, but field "x" takes float32'),
        (encode(np.ones((2, 3), "int32")), "dtype is int32"),
        (encode(np.ones((3, 2), "float32")), 'shape is (3,2), but field "x" takes (?,3)'),
        (encode(np.zeros(2, "f4,i4")), "structured"),
        (encode(np.zeros(2, "V2")), "'|V2' is none of libstage's"),
        (encode(np.zeros(2, "<M8[s]")), "'<M8[s]' is none of libstage's"),
        (encode(np.array(["text"])), "encode the text as bytes"),
        (archive.getvalue(), ".npz archive"),
        (b"1,2,3\n4,5,6\n", "not a .npy file"),
        (b"", "empty"),
        (good[:6] + b"\x04" + good[7:], "version 4.0"),
        (good.replace(b"False", b"Maybe"), "damaged"),
        (encode(np.ones((2, 3), "float32", order="F"))[:-1], "cut off"),
    ]
    causes += [(good[:length], "cut off") for length in (3, 9, 60, 128, len(good) - 1)]
    stagectl("create", "m", "--field=first:uint8", "--field=x:float32:?,3")
    for content, cause in causes:
        Path("bad.npy").write_bytes(content)
        for path, name in (("bad.npy", "bad.npy"), ("-", "standard input")):
            files = ("first=/dev/null", f"x={path}")
            said = stagectl("put", "m", "1", *files, status=1, stdin=content).stderr.decode()
            assert said.startswith(f"stagectl: {name}: ") and cause in said, (cause, said)
    Path("bad.npy").write_bytes(good + good)
    assert b"more than one array" in stagectl("put", "m", "1", "x=bad.npy", status=1).stderr
    # No refusal left a field behind, or this would put it twice.
    stagectl("put", "m", "1", "first=/dev/null", "x=-", stdin=good)


def assert_key(name, key, arrays):
    stream = io.BytesIO(stagectl("pop", name, key, *(f"{field}=-" for field in arrays)).stdout)
    for array in arrays.values():
        assert_same(array, np.load(stream))


def assert_refused(name, path, cause):
    said = stagectl("put", name, "9", path, status=1).stderr.decode()
    assert said.startswith(f"stagectl: {path}: ") and cause in said, (cause, said)


def npz():
    arrays = {
        "image": random_array("uint8", (4, 4)),
        "größe.x": random_array(">f8", (300, 500)).T,
        "text": random_array("S5", (3,)),
    }
    stagectl("create", "m", "-f", "image:uint8", "-f", "größe.x:float64", "-f", "text:string")
    for save in np.savez, np.savez_compressed:
        save("all.npz", **dict(reversed(arrays.items())))
        assert not stagectl("put", "m", "1", "all.npz").stderr
        assert_key("m", "1", arrays)
    np.savez("first=two.npz", *list(arrays.values())[:2])
    np.save("text.npy", arrays["text"])
    stagectl("put", "m", "1", "text=text.npy", "first=two.npz")
    assert_key("m", "1", arrays)
    assert b"given twice" in stagectl("put", "m", "1", "all.npz", "all.npz", status=2).stderr

    stagectl("create", "blobs", "-f", "blob:uint8")
    for operands, says in (["blob=all.npz"], 1), (["all.npz"], 1), (["all.npz", "--raw"], 0):
        assert stagectl("put", "blobs", "1", *operands).stderr.count(b"file's bytes") == says
        assert_key("blobs", "1", {"blob": np.fromfile("all.npz", "uint8")})

    for wrong, cause in (
        ({"image": arrays["image"], "label": 3}, 'array "label" matches no field'),
        ({"image": np.ones(2)}, 'array "image": its dtype is float64'),
        ({"image": arrays["image"], **{f"a{i}": i for i in range(64)}}, "holds 65 arrays"),
    ):
        np.savez("bad.npz", **wrong)
        assert_refused("m", "bad.npz", cause)
    np.savez("bad.npz", image=np.full(64, 7, "uint8"))
    good = Path("bad.npz").read_bytes()
    for content, cause in (good.replace(b"\7" * 64, b"\6" * 64), "CRC"), (good[:-9], "cut off"):
        Path("bad.npz").write_bytes(content)
        assert_refused("m", "bad.npz", cause)
    assert_refused("m", "absent.npz", "No such file")
    assert b"takes the file's bytes" in stagectl("put", "blobs", "77", "bad.npz").stderr
    assert stagectl("pop", "blobs", "77", "-", "--raw").stdout == good[:-9]
    stagectl("put", "m", "9", "all.npz")
    assert b"in the .npy format" in stagectl("get", "m", "9", "text=text.npz").stderr


def write_safetensors(path, header, data):
    text = json.dumps(header).encode() + b"  "
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def safetensors():
    x, y = random_array("<f4", (2, 3)), random_array("<i8", ())
    header = {
        "__metadata__": {"format": "pt", "note": "any\0text"},
        "x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [8, 32]},
        "y": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]},
        "w": {"dtype": "BF16", "shape": [2], "data_offsets": [32, 36]},
    }
    data = y.tobytes() + x.tobytes() + b"abcd"
    stagectl("create", "m", "-f", "w:bfloat16", "-f", "x:float32", "-f", "y:int64")
    write_safetensors("a.safetensors", header, data)
    stagectl("put", "m", "1", "a.safetensors")
    assert_key("m", "1", {"x": x, "y": y})
    assert stagectl("pop", "m", "1", "w=-", "--raw").stdout == b"abcd"

    for change, cause in (
        ({"dtype": "F4"}, "F4, is none of libstage's"),
        ({"dtype": "I32"}, "its dtype is int32"),
        ({"shape": [3, 3]}, "does not fit"),
        ({"shape": [-2, -3]}, "does not fit"),
        ({"shape": [2**62, 2**62]}, "does not fit"),
        ({"data_offsets": [-8, 16]}, "does not fit"),
        ({"data_offsets": [16, 40]}, "cut off"),
        ({"data_offsets": [8]}, "lacks"),
    ):
        write_safetensors("bad.safetensors", {**header, "x": {**header["x"], **change}}, data)
        assert_refused("m", "bad.safetensors", cause)
    good = Path("a.safetensors").read_bytes()
    for content, cause in (
        (b"<!DOCTYPE html>", "not a .safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (good.replace(b"{", b"[", 1), "damaged"),
        *((good[:length], "cut off") for length in (0, 5, 50, len(good) - 1)),
    ):
        Path("bad.safetensors").write_bytes(content)
        assert_refused("m", "bad.safetensors", cause)
    stagectl("put", "m", "9", "a.safetensors")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
