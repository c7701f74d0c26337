"""The extension's short ways for usual calls give what the general path gives, or decline."""

import itertools
import math
import operator
import pickle
import sys
import weakref

import numpy as np
import pytest

import libstage
from libstage import _convert, _core, _dtypes

NUMERIC = [dtype for dtype in _dtypes.BY_NAME.values() if dtype.numpy is not None]
EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
         for sign in (1, -1) for step in (-1, 0, 1)]  # fmt: skip
FLOATS = [0.0, -0.0, 0.1, 2.0, 1e-50, 3.4028235e38, 3.4028236e38, 1e300, math.inf, math.nan]


def general(value, dtype):
    """What _convert.py makes of a value without the extension, or None if it refuses."""
    try:
        _, shape, memory = _convert._to_numbers(value, dtype)
    except libstage.InvalidArgument:
        return None
    return shape, memory.tobytes()


def count_taken(values, dtype):
    """Count the values that the extension converts, each as the general path does."""
    arrays = [(value, _core.as_array(value, dtype.code)) for value in values]
    taken = [(value, array) for value, array in arrays if array is not None]
    for value, array in taken:
        assert (array.shape, array.tobytes()) == general(value, dtype), value
    return len(taken)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("dtype", NUMERIC, ids=lambda dtype: dtype.name)
def test_numbers_convert_as_in_python(dtype):
    numbers = [*EDGES, *FLOATS, True, False, 1j, *(other.numpy.type(1) for other in NUMERIC)]
    assert count_taken(numbers, dtype) >= 1
    assert count_taken([[], b"ab", *([number, 1] for number in numbers), ([1], [1])], dtype) >= 1


def test_arrays_convert_as_in_python():
    plain = np.arange(6).reshape(2, 3)
    usual = [plain, plain[:0], plain[0, 0, ...], pickle.loads(pickle.dumps(plain)), plain.view("q")]
    others = [plain.T, plain[:, 1], plain.astype(">i8"), plain.view("u8"), plain.view("M8[s]")]
    int64 = _dtypes.BY_NAME["int64"]
    assert count_taken(usual, int64) == len(usual)
    assert count_taken([*others, np.ma.array(plain), np.zeros(2, [("x", "i8")])], int64) == 0


@pytest.mark.parametrize("name", ["float32", "bfloat16", "complex64", "bool", "uint8"])
def test_torch_tensors_convert_as_in_python(name):
    torch = pytest.importorskip("torch")
    dtype, plain = _dtypes.BY_NAME[name], torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    assert general(plain, dtype)
    usual = [plain, plain[1], plain[1, 2], plain[:1], torch.nn.Parameter(plain, False)]
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        assert count_taken(usual, dtype) == len(usual)
    others = [plain.T, plain[:, 1], plain[0, 0].expand(3), plain._neg_view(), plain.real.double()]
    assert count_taken([*others, plain.cfloat().conj()], dtype) == 0


def test_dictionaries(session):
    m = session.map("three", ["int64", "float32", "uint8"], names=["a", "b", None])
    m.put(0, {"b": 0.5})
    m.put(0, {2: b"xy", "a": [1, 2]})
    values = m.pop(0)
    assert (values["a"].tolist(), values["b"], bytes(values[2])) == ([1, 2], 0.5, b"xy")
    for wrong, reason in (({}, "at least one"), ({"a": 1, "c": 2}, "no field 'c'")):
        with pytest.raises(libstage.InvalidArgument, match=reason):
            m.put(1, wrong)
    with pytest.raises(libstage.DTypeError, match='"a"'):
        m.put(1, {"b": 1, "a": 0.5})
    with pytest.raises(KeyError, match="c"):
        values["c"]
    assert m.size() == m.incomplete_size() == 0


def test_usual_calls_keep_no_reference(session):
    m = session.map("two", ["int64", "int64"], names=["small", "large"])
    small, large = np.arange(2), session.empty(1000, "int64")
    before = sys.getrefcount(small), sys.getrefcount(large), sys.getrefcount(small.dtype)
    m.put(0, (small, large))
    m.put_many([(1, {"small": small, "large": large}), (2, [small, large])])
    with pytest.raises(libstage.DTypeError):
        m.put(3, (small, 0.5))
    assert len([m.get(0), m.pop(0), *m.pop_many([1, 2])]) == 4
    assert (sys.getrefcount(small), sys.getrefcount(large), sys.getrefcount(small.dtype)) == before


@pytest.mark.parametrize("shape", [3, (2, 3), [1], (), (0, 2), np.int8(2)])
@pytest.mark.parametrize("dtype", ["int16", np.int16, np.dtype("int16")])
def test_empty(session, shape, dtype):
    array = session.empty(shape, dtype)
    array[...] = 7
    assert (array.shape, array.dtype) == (np.empty(shape).shape, np.int16)


@pytest.fixture(params=["hosted", "connected"])
def anywhere(request):
    if request.param == "hosted":
        yield request.getfixturevalue("session")
        return
    with libstage.open(request.getfixturevalue("server").endpoint) as connected:
        yield connected
        connected.remove("many")


@pytest.mark.parametrize("kind", [list, iter])
def test_put_many_mixes_usual_items_with_others(anywhere, kind):
    m = anywhere.map("many", ["int64"])
    values = [np.full(key % 7 * 20, key) for key in range(700)]
    items = [(None, value[::-1] if key % 290 == 5 else value) for key, value in enumerate(values)]
    assert m.put_many(kind(items)) == list(range(700))
    for size in 100, 600:
        keys = range(700 - m.size(), 700)[:size]
        popped = m.pop_many(keys)
        assert [(key, t[0].tolist()) for key, t in popped] == [
            (k, values[k].tolist()) for k in keys
        ]


def test_put_many_tells_what_its_earlier_windows_stored(anywhere):
    m = anywhere.map("many", ["int64"])

    def items(error):
        yield from zip(range(300), itertools.repeat(1))
        raise error

    every = [(key, key) for key in range(300)]
    with pytest.raises(KeyboardInterrupt) as raised:
        m.put_many(items(KeyboardInterrupt()))
    # Ctrl-C waits only a moment for the last window, and withdraws what has not begun.
    partial = raised.value.partial
    assert partial == every[: len(partial)]
    assert 256 <= len(partial) <= m.size() <= len(partial) + len(raised.value.unanswered)
    m.clear()
    with pytest.raises(ValueError, match="from the iterator") as raised:
        m.put_many(items(ValueError("from the iterator")))
    assert raised.value.partial == every
    with pytest.raises(libstage.AlreadyExists) as raised:
        m.put_many([(key, 1) for key in range(500, 298, -1)])
    assert raised.value.partial == list(enumerate(range(500, 299, -1)))


def test_a_generator_may_use_the_map_and_close_it(session, numbers):
    def items():
        yield 0, 0
        numbers.put_many([(1, numbers.get(0)[0] + 5)])
        yield 2, numbers.pop(1)[0]
        numbers.close()
        yield 3, 3

    with pytest.raises(libstage.Closed) as raised:
        numbers.put_many(items())
    assert raised.value.partial == [(0, 0), (1, 2)]
    assert session.map("numbers").pop(2)[0] == 5


def loop_over(m, values):
    m.put_many(enumerate(values))
    return map(operator.itemgetter(1), itertools.islice(m.items(), len(values)))


def test_a_loop_changes_no_array_that_can_still_be_seen(numbers):
    values = [np.arange(3) + key for key in range(12)]
    for hold in (lambda t: t), (lambda t: t[0]), (lambda t: t[0].data), (lambda t: t[0][:]):
        held = [hold(t) for t in loop_over(numbers, values)]
        assert [np.ravel(each).tolist() for each in held] == [value.tolist() for value in values]
    weak = [weakref.ref(t[0]) for t in loop_over(numbers, values)]
    assert len({*map(id, weak)}) == len(values)


def test_a_loop_inherits_nothing_from_the_arrays_that_it_gave(numbers):
    values = [np.arange(4).reshape([4, (2, 2), (1, 4)][key // 5 % 3]) + key for key in range(20)]
    changes = [
        lambda array: array.setflags(write=False),
        lambda array: array.resize(2, refcheck=False),
        lambda array: array.__setstate__(np.asfortranarray(array).__reduce__()[2]),
        lambda array: array.__setstate__(array.astype(np.float64).__reduce__()[2]),
    ]
    for change in changes:
        for t, value in zip(loop_over(numbers, values), values, strict=True):
            np.testing.assert_array_equal(t[0], value, strict=True)
            assert t[0].flags.writeable
            change(t[0])


def test_a_loop_keeps_no_pool_memory(numbers):
    for t in loop_over(numbers, [np.zeros(size, np.int64) for size in (1, 1, 1, 9999, 1, 9999)]):
        array = weakref.ref(t[0]) if t[0].size > 1 else None
        del t
        assert not array or array() is None
