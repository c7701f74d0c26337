"""Reading a map as a tf.data.Dataset."""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

import libstage

from ._convert import tensorflow_errors, to_tensor


def dataset(source: libstage.Map, start: int | None = None) -> tf.data.Dataset:
    """Pop a map's tuples as pairs of a key and fields, until the map is finished.

    The fields are a dictionary if they all have names, and otherwise a tuple. Keys are taken as
    they come, or with `start` consecutively from that one.
    """

    def arrange(fields: Iterable[Any]) -> Any:
        return dict(zip(source.names, fields, strict=True)) if all(source.names) else tuple(fields)

    def elements() -> Iterator[tuple[int, Any]]:
        with tensorflow_errors():
            for key, fields in source.items(start, to_host=True):
                yield key, arrange(map(to_tensor, fields))

    specs = arrange(map(tf.TensorSpec, source.shapes, source.dtypes))
    made = tf.data.Dataset.from_generator(
        elements, output_signature=(tf.TensorSpec((), tf.int64), specs)
    )
    # A tuple that was read ahead would be lost when the iterator is dropped.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return made.with_options(options)
