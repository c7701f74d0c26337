"""The same scripts on libstage.tf.MapStagingArea and on TensorFlow's.

TensorFlow's class cannot read in eager mode, so its side runs each step in a graph.
"""

import concurrent.futures
import gc

import numpy as np
import pytest

pytest.importorskip("tensorflow")

import tensorflow as tf
from tensorflow.python.ops import data_flow_ops

import libstage
from libstage.tf import MapStagingArea


def plain(result):
    """A step's result as lists and numbers, with each tensor's dtype and shape."""

    def describe(value):
        if value is None:
            return None
        value = value.numpy() if tf.is_tensor(value) else value
        array = np.asarray(value, object if isinstance(value, bytes) else None)
        if array.dtype == object:
            return "string", array.shape, array.tolist()
        return array.dtype.name, array.shape, array.tobytes()

    return tf.nest.map_structure(describe, result)


def play(area, steps, evaluate):
    outcomes = []
    for step in steps:
        try:
            outcomes.append(plain(evaluate(step(area))))
        except (ValueError, TypeError, IndexError, tf.errors.OpError) as error:
            outcomes.append(type(error))
    return outcomes


def on_tensorflow(steps, *args, **options):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return play(data_flow_ops.MapStagingArea(*args, **options), steps, session.run)


def on_libstage(steps, *args, **options):
    return play(MapStagingArea(*args, **options), steps, lambda result: result)


def compare(steps, *args, **options):
    ours = on_libstage(steps, *args, **options)
    assert ours == on_tensorflow(steps, *args, **options)
    return [each for each in ours if isinstance(each, type)]


def key(number):
    return tf.constant(number, tf.int64)


def put(number, values, indices=None):
    return lambda area: area.put(key(number), tf.nest.map_structure(tf.constant, values), indices)


def get(number=None, indices=None):
    return lambda area: area.get(None if number is None else key(number), indices)


def peek(number, indices=None):
    return lambda area: area.peek(key(number), indices)


def sizes(area):
    return area.size(), area.incomplete_size()


def clear(area):
    return area.clear()


@pytest.mark.parametrize("ordered", [False, True])
def test_partial_puts_and_gets(ordered):
    steps = [
        put(5, [1.5], [0]),
        put(-(2**63), [2.5, 7, "x"], [0, 1, 2]),
        put(5, [3, "a\0b\0"], [1, 2]),
        peek(5),
        peek(5, [1]),
        get(5, [0, 2]),
        get(-(2**63)),
        get(None, [1]),
        put(5, [np.ones((2, 0, 3), "float32"), np.int32([1, 2]), np.array([b"", b"y"])], [0, 1, 2]),
        get(),
        put(1, [1.0], [0]),
        put(2, [2.5, 7, "x"], [0, 1, 2]),
        clear,
    ]
    script = [each for step in steps for each in (step, sizes)]
    assert compare(script, [tf.float32, tf.int32, tf.string], ordered=ordered) == []


def test_ordered_takes_the_smallest_key():
    keys = [3, 2**63 - 1, -4, 0, 9]
    steps = [put(number, [index], [0]) for index, number in enumerate(keys)] + [get()] * len(keys)
    assert compare(steps, [tf.int32], ordered=True) == []


def test_names():
    steps = [
        put(1, {"y": 4, "z": True}),
        put(1, {"x": np.float32([1, 2])}),
        peek(1, ["x", "z"]),
        get(1, [1]),
        get(None, ["x", "z"]),
        sizes,
    ]
    description = [tf.float32, tf.int32, tf.bool], [[None], [], None], ["x", "y", "z"]
    assert compare(steps, *description) == []


@pytest.mark.parametrize(
    "dtype",
    "bool int8 uint8 int16 uint16 uint32 int64 uint64 float16 bfloat16 float64 complex128".split(),
)
def test_dtype(dtype):
    values = np.arange(600).reshape(20, 30).astype(tf.as_dtype(dtype).as_numpy_dtype)
    steps = [put(0, [values], [0]), peek(0), get(0), put(0, [values[0, 1]], [0]), get()]
    assert compare(steps, [tf.as_dtype(dtype)]) == []


def test_mistakes_in_a_plain_area():
    mistakes = [
        put(1, [1.0, 2]),
        put(1, [1.0, 2], [0]),
        put(1, [1, 2], [0, 1]),
        put(1, [np.float32([1, 2]), 2], [0, 1]),
        put(1, [2, 1.0], [1, 0]),
        put(1, [2], [2]),
        put(1, {"x": 1.0}),
        put(7, [2.0], [0]),
        peek(8, []),
        peek(8, 0),
        peek(8, [2]),
        peek(8, [0, "x"]),
        peek(8, ["x"]),
        peek(8, [1, 0]),
        get(8, [0]),
    ]
    setup = [put(7, [1.0], [0]), put(8, [1.0, 2], [0, 1]), get(8, [0])]
    errors = compare([*setup, *mistakes, sizes], [tf.float32, tf.int32], [[], None])
    assert len(errors) == len(mistakes)


def test_mistakes_in_a_named_and_bounded_area():
    steps = [put(1, [1.0], [0]), put(1, {"w": 1.0}), get(1, ["w"]), put(1, {"x": np.ones(9, "f4")})]
    errors = compare(steps, [tf.float32], names=["x"], memory_limit=32)
    assert errors == [ValueError] * 3 + [tf.errors.ResourceExhaustedError]


@pytest.mark.parametrize("options", [{"shapes": []}, {"names": ["x", "y"]}, {"shared_name": 1}])
def test_mistakes_in_the_constructor(options):
    for area_type in (data_flow_ops.MapStagingArea, MapStagingArea):
        with pytest.raises(ValueError, match=next(iter(options))):
            area_type([tf.float32], **options)


def test_a_key_must_be_int64():
    for area_type in (data_flow_ops.MapStagingArea, MapStagingArea):
        with pytest.raises(ValueError, match="int64"):
            area_type([tf.float32]).put(tf.constant(1, tf.int32), [tf.constant(1.0)], [0])


def test_properties():
    args = [tf.float32, tf.int32], [[None, 2], None], ["x", "y"], "properties", True, 3, 100
    ours, theirs = MapStagingArea(*args), data_flow_ops.MapStagingArea(*args)
    for name in ("name", "dtypes", "shapes", "names", "capacity", "memory_limit"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_a_duplicate_put_is_an_error_and_not_dropped():
    steps = [put(1, [1], [0]), put(1, [2], [0]), get(1)]
    theirs = on_tensorflow(steps, [tf.int32])
    assert theirs[1] is None
    assert on_libstage(steps, [tf.int32]) == [None, tf.errors.InvalidArgumentError, theirs[2]]


def test_capacity_holds_a_writer_back():
    area = MapStagingArea([tf.int32], capacity=2, ordered=True)
    for number in range(2):
        put(number, [number], [0])(area)
    with pytest.raises(libstage.Timeout):
        area.map.put(2, [np.int32(2)], timeout=0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: [put(number, [number], [0])(area) for number in range(2, 9)])
        assert [int(area.get()[1][0]) for _ in range(9)] == list(range(9))
        writer.result()


def test_areas_share_by_name_alone():
    first, second = (MapStagingArea([tf.int32], shared_name="shared") for _ in range(2))
    private, other = (MapStagingArea([tf.int32]) for _ in range(2))
    for area in (first, private):
        area.put(1, [tf.constant(4)], [0])
    assert (int(second.size()), int(other.size())) == (1, 0)


def test_another_connection_feeds_an_area():
    with libstage.open() as host, libstage.open(host.endpoint) as producer:
        area = MapStagingArea([tf.float32], names=["x"], shared_name="fed", session=host)
        feed = producer.map("fed")
        feed.put(3, {"x": np.ones(2, "float32")})
        feed.finish()
        assert area.get(3)[1]["x"].numpy().tolist() == [1, 1]
        with pytest.raises(tf.errors.OutOfRangeError):
            area.get()


def test_a_result_is_a_copy(session):
    area = MapStagingArea([tf.float32], session=session)
    pooled = session.empty(4096, "float32")
    pooled[:] = 1
    area.map.put(0, pooled)
    (peeked,) = area.peek(0)
    pooled[:] = 2
    assert set(peeked.numpy()) == {1}


def test_a_private_map_goes_with_its_area():
    area = MapStagingArea([tf.int32])
    handle = area.map
    del area
    gc.collect()
    with pytest.raises(libstage.Error, match="removed"):
        handle.size()


def test_a_graph_is_refused():
    area = MapStagingArea([tf.int32])
    with pytest.raises(RuntimeError, match="only in eager mode"):
        tf.function(area.size, autograph=False)()
