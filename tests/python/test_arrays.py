"""What a put accepts and refuses, and what a read returns."""

import array
import pickle
import random
import sys

import numpy as np
import pytest

import libstage

NUMPY_DTYPES = [np.dtype(code).name for code in "?bhilBHILefdFD"]
GRID = np.arange(600, dtype="int32").reshape(20, 30)


@pytest.fixture
def through(session):
    def put_and_pop(dtype, value):
        handle = session.map(dtype, [dtype])
        return handle.pop(handle.put(None, [value]))[0]

    return put_and_pop


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return GRID


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = source.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, source):
        super().__init__(source)
        self.__dlpack__ = lambda stream=None: source.__dlpack__()


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_dtype_and_size(through, dtype):
    for shape in [(), (0, 3), (5,), (40, 50)]:
        value = np.random.default_rng(0).integers(100, size=shape).astype(dtype)
        for given in (value, OnlyDLPack(value)):
            result = through(dtype, given)
            assert (result.dtype, result.shape) == (dtype, shape)
            assert result.tobytes() == value.tobytes()


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, OldDLPack])
def test_every_layout(through, wrap):
    for value in (GRID.T, GRID[::-1, 1::3], GRID[3:], np.asfortranarray(GRID), GRID[:, :1]):
        assert np.array_equal(through("int32", wrap(value)), value)


def test_other_forms(through):
    unaligned = np.frombuffer(b"-" + GRID.tobytes(), "int32", offset=1).reshape(GRID.shape)
    swapped = GRID.astype(GRID.dtype.newbyteorder())
    for value in (swapped, OnlyArray(), GRID.tolist(), list(GRID), unaligned):
        assert np.array_equal(through("int32", value), GRID)
    assert through("int32", np.broadcast_to(np.int32(7), (3,))).tolist() == [7, 7, 7]
    assert through("int16", array.array("h", [1, -2])).tolist() == [1, -2]
    assert through("uint8", b"\1\2").tolist() == through("uint8", bytearray([1, 2])).tolist()
    assert through("uint64", [2**64 - 1, 0]).tolist() == [2**64 - 1, 0]
    assert through("float32", [0.1, 3, float("inf")]).tolist() == [np.float32(0.1), 3, np.inf]
    assert np.isnan(through("float16", float("nan")))
    assert through("int8", []).shape == (0,)


@pytest.mark.parametrize(
    "dtype, value",
    [
        ("float32", np.float64(1)),
        ("float32", [np.zeros(2)]),
        ("float32", OnlyDLPack(GRID)),
        ("float32", 2**24 + 1),
        ("float32", 1e300),
        ("float32", 1j),
        ("float32", None),
        ("float32", [None]),
        ("float32", "1"),
        ("float64", [0.5, 2**53 + 1]),
        ("complex64", complex(float("inf"), 1e300)),
        ("int8", 128),
        ("int8", b"ab"),
        ("uint8", -1),
        ("int64", 1.5),
        ("int64", float("nan")),
        ("int64", [[1], [2, 3]]),
        ("int32", np.ma.masked_equal(GRID, 3)),
        ("bool", 2),
        ("bool", [[1], [2, 3]]),
        ("bfloat16", np.zeros(2, "uint16")),
        ("bfloat16", 1.0),
        ("string", 1),
        ("string", GRID),
        ("string", [[b"a"], b"b"]),
        ("string", np.ma.masked_equal([b"a", b"b"], b"a")),
    ],
)
def test_no_value_changes_in_silence(through, dtype, value):
    with pytest.raises(libstage.InvalidArgument, match=f"field 0 .* is {dtype}, but"):
        through(dtype, value)


def test_the_error_names_the_field_and_both_dtypes(session):
    with pytest.raises(TypeError, match='field "x" of map "m" is float32, but .* float64'):
        session.map("m", ["float32"], names=["x"]).put(0, np.zeros(3))


def test_strings(through):
    assert through("string", "é").item() == "é".encode()
    rows = [[b"a\0", b""], [b"\0b", b"c" * 1000]]
    assert through("string", rows).tolist() == rows
    assert through("string", np.array(["x", "yz"])).tolist() == [b"x", b"yz"]
    assert through("string", []).shape == (0,)
    assert through("string", np.empty((0, 2), "S1")).shape == (0, 2)
    assert through("string", np.bytes_(b"a\0")).item() == b"a\0"
    assert through("string", [bytearray(), np.str_("b\0")]).tolist() == [b"", b"b\0"]


@pytest.mark.parametrize("size", [3, 3000])
def test_what_others_may_hold_is_read_only(numbers, size):
    numbers.put(0, np.arange(size))
    (got,) = numbers.get(0)
    with pytest.raises(ValueError):
        got.flags.writeable = True
    numbers.put(1, np.arange(size))
    assert not numbers.lease(1).values[0].flags.writeable


def test_a_popped_array_that_nobody_else_holds_is_writable(numbers):
    numbers.put(0, np.arange(3000))
    assert numbers.pop(0)[0].flags.writeable


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack])
def test_pool_memory_is_put_without_a_copy(session, numbers, wrap):
    others = [session.empty(n, "int64") for n in range(1, 200)]
    whole = session.empty((4, 1000), "int64")
    for part in (whole, whole[1:3], whole[3, -2:], others[77]):
        (popped,) = numbers.pop(numbers.put(None, [wrap(part)]))
        (again,) = numbers.pop(numbers.put(None, [wrap(popped[1:])]))
        assert popped.ctypes.data == part.ctypes.data
        assert again.ctypes.data == part[1:].ctypes.data
    whole[:] = np.arange(1000)
    assert np.array_equal(numbers.pop(numbers.put(None, whole[:, ::2]))[0], whole[:, ::2])


def test_pool_memory_is_found_among_parts_that_nest_and_overlap(session, numbers):
    dice, whole, parts = random.Random(1), session.empty(10_000, "int64"), []
    for turn in range(2000):
        if turn == 1000:
            whole = None  # Only the parts are left, and none need cover another.
        source = dice.choice(parts) if whole is None or parts and turn % 2 else whole
        start = dice.randrange(len(source))
        part = source[start : dice.randint(start + 1, len(source))]
        parts += numbers.pop(numbers.put(None, [part]))
        assert parts[-1].ctypes.data == part.ctypes.data
        if len(parts) > 50:
            del parts[dice.randrange(50)]


def test_a_plain_array_in_any_layout(session):
    handle = session.map("m", ["int32"])
    for value in (GRID, GRID.T, GRID[::2], GRID.astype(">i4"), np.array(7, "int32")):
        assert np.array_equal(handle.pop(handle.put(None, value))[0], value)
    with pytest.raises(libstage.DTypeError):
        handle.put(None, GRID.view("uint32"))


def test_an_array_outlives_its_session():
    with libstage.open() as session:
        handle = session.map("m", ["int32"])
        view = handle.pop(handle.put(None, GRID))[0][5:]
    del session, handle
    assert np.array_equal(view, GRID[5:])


@pytest.mark.parametrize("known_by", ["name", "endpoint", "pickle", "nobody"])
def test_an_array_keeps_a_dropped_server_that_others_may_use(tmp_path, known_by):
    session = libstage.open(tmp_path / "s", listen=True) if known_by == "name" else libstage.open()
    endpoint = session.endpoint if known_by == "endpoint" else session._endpoint
    session.map("m", ["int32"]).put(0, GRID)
    array = session.empty(1000, "uint8")
    if known_by == "pickle":
        pickle.dumps(session)
    del session
    if known_by != "nobody":
        with libstage.open(endpoint) as client:
            assert np.array_equal(client.map("m").pop(0)[0], GRID)
        del array
    with pytest.raises(libstage.Disconnected):
        libstage.open(endpoint)


def test_a_failed_put_keeps_no_reference(session):
    full = session.map("full", ["int32"], capacity=1)
    full.put(0, GRID)
    before = sys.getrefcount(GRID)
    try:
        full.put(1, GRID, timeout=0)
    except libstage.Timeout:
        pass
    assert (full.size(), sys.getrefcount(GRID)) == (1, before)
