"""Reading a map as a tf.data.Dataset."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

import libstage

from ._convert import tensorflow_errors, to_tensor


def _items(source: libstage.Map, start: int | None) -> Iterator[tuple[int, libstage.Tuple]]:
    with tensorflow_errors(), contextlib.suppress(libstage.Finished):
        if start is None:
            while True:
                yield source.popitem(to_host=True)
        for key in itertools.count(start):
            yield key, source.pop(key, to_host=True)


def dataset(source: libstage.Map, start: int | None = None) -> tf.data.Dataset:
    """Pop a map's tuples as pairs of a key and fields, until the map is finished.

    The fields are a dictionary if they all have names, and otherwise a tuple. Keys are taken as
    they come, or with `start` consecutively from that one.
    """

    def arrange(fields: Iterable[Any]) -> Any:
        return dict(zip(source.names, fields, strict=True)) if all(source.names) else tuple(fields)

    def elements() -> Iterator[tuple[int, Any]]:
        for key, fields in _items(source, start):
            yield key, arrange(map(to_tensor, fields))

    specs = arrange(map(tf.TensorSpec, source.shapes, source.dtypes))
    made = tf.data.Dataset.from_generator(
        elements, output_signature=(tf.TensorSpec((), tf.int64), specs)
    )
    # A tuple that was read ahead would be lost when the iterator is dropped.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return made.with_options(options)
