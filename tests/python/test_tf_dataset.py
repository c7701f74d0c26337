"""Reading a map as a tf.data.Dataset."""

import concurrent.futures
import os
import signal

import numpy as np
import pytest

pytest.importorskip("tensorflow")

import tensorflow as tf

import libstage.tf
from waiting import until_parked


def fill(numbers, keys):
    numbers.put_many((key, [key * 10]) for key in keys)


def pairs(dataset):
    return [(int(key), int(value)) for key, (value,) in dataset]


def test_names_dtypes_and_shapes(session):
    source = session.map(
        "m", ["float32", "bfloat16", "string"], names=["x", "h", "s"], shapes=[[None, 2], [], None]
    )
    source.put(4, [np.ones((3, 2), "float32"), tf.constant(1.5, tf.bfloat16), [b"a\0", b""]])
    source.finish()
    dataset = libstage.tf.dataset(source)
    assert dataset.element_spec[1] == {
        "x": tf.TensorSpec([None, 2], tf.float32),
        "h": tf.TensorSpec([], tf.bfloat16),
        "s": tf.TensorSpec(None, tf.string),
    }
    ((key, fields),) = dataset.as_numpy_iterator()
    assert key == 4
    assert {name: value.tolist() for name, value in fields.items()} == {
        "x": [[1, 1]] * 3,
        "h": 1.5,
        "s": [b"a\0", b""],
    }


@pytest.mark.parametrize(("start", "keys"), [(None, [3, 1, 2]), (1, [1, 2, 3])])
def test_order(numbers, start, keys):
    fill(numbers, [3, 1, 2])
    numbers.finish()
    assert pairs(libstage.tf.dataset(numbers, start)) == [(key, key * 10) for key in keys]


def test_a_graph_waits_for_the_producer(numbers):
    def produce():
        until_parked(numbers)
        fill(numbers, range(5))
        numbers.finish()

    @tf.function(autograph=False)
    def total(dataset):
        return dataset.reduce(np.int64(0), lambda so_far, item: so_far + tf.reshape(item[1][0], ()))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        producer = pool.submit(produce)
        assert int(total(libstage.tf.dataset(numbers))) == 100
        producer.result()


def test_nothing_is_read_ahead(numbers):
    fill(numbers, range(3))
    dataset = libstage.tf.dataset(numbers).map(lambda *item: item)
    for key in range(3):
        assert pairs(dataset.take(1)) == [(key, key * 10)]
        assert numbers.size() == 2 - key


def test_an_abort_reaches_the_reader(numbers):
    numbers.abort("the disk is on fire")
    with pytest.raises(tf.errors.OpError, match="the disk is on fire"):
        pairs(libstage.tf.dataset(numbers))


@pytest.mark.parametrize("batch", [None, 2])
def test_no_rewrite_reads_ahead(session, batch):
    source = session.map("m", ["int64"], shapes=[()])
    fill(source, range(20))
    dataset = libstage.tf.dataset(source).map(lambda key, values: key + 1).filter(lambda n: n > 0)
    iterator = iter(dataset.map(lambda n: n - 1).batch(batch) if batch else dataset)
    for _ in range(3):
        next(iterator)
    del iterator
    assert source.stats()["pops"] == 3 * (batch or 1)


def test_an_iterator_that_prefetches_can_be_dropped_while_it_waits(numbers):
    fill(numbers, [0])
    iterator = iter(libstage.tf.dataset(numbers).prefetch(2))
    assert next(iterator)[0] == 0
    until_parked(numbers)
    del iterator
    assert numbers.stats()["parked_reads"] == 0


@pytest.mark.parametrize("in_graph", [False, True])
def test_ctrl_c_ends_the_wait(numbers, in_graph):
    def interrupt():
        until_parked(numbers)
        os.kill(os.getpid(), signal.SIGINT)

    iterator = iter(libstage.tf.dataset(numbers))
    step = tf.function(lambda: next(iterator), autograph=False) if in_graph else iterator.get_next
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            step()
    finally:
        signal.signal(signal.SIGINT, before)
    fill(numbers, [4])
    assert pairs(libstage.tf.dataset(numbers).take(1)) == [(4, 40)]
