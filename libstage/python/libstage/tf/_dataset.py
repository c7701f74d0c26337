"""Reading a map as a tf.data.Dataset."""

import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

import libstage
from libstage import _core

from ._convert import tensorflow_errors, to_tensor

_SLICE_SECONDS = 0.05


def _restore_interrupt() -> None:
    """Ctrl-C strikes while TensorFlow builds the op's error, which turns it into a RuntimeError."""
    error = sys.exception()
    if isinstance(error, RuntimeError) and "KeyboardInterrupt" in str(error):
        raise KeyboardInterrupt from None


def _check_ctrl_c() -> None:
    """Fail the op that holds the main thread, so that Python can run the handler of SIGINT."""
    # A program's own handler may mean to carry on, so there it takes a second Ctrl-C.
    needed = 1 if signal.getsignal(signal.SIGINT) is signal.default_int_handler else 2
    if _core.unheard_sigints() >= needed:
        _core.call_on_main_thread(_restore_interrupt)
        raise tf.errors.CancelledError(None, None, "the wait for the map was interrupted")


def _no_read_ahead() -> tf.data.Options:
    """Turn off the rewrites that add a buffer, whose tuples would be lost with the iterator."""
    options = tf.data.Options()
    rewrites = options.experimental_optimization
    rewrites.inject_prefetch = False
    rewrites.map_parallelization = False
    rewrites.map_and_batch_fusion = False
    rewrites.filter_parallelization = False
    return options


def dataset(source: libstage.Map, start: int | None = None) -> tf.data.Dataset:
    """Pop a map's tuples as pairs of a key and fields, until the map is finished.

    The fields are a dictionary if they all have names, and otherwise a tuple. Keys are taken as
    they come, or with `start` consecutively from that one.
    """

    def arrange(fields: Iterable[Any]) -> Any:
        return dict(zip(source.names, fields, strict=True)) if all(source.names) else tuple(fields)

    def blank(shape: tuple[int | None, ...] | None, dtype: str) -> tf.Tensor:
        return tf.zeros([length or 0 for length in shape or ()], dtype)

    def elements() -> Iterator[tuple[bool, tuple[int, Any]]]:
        # A wait yields a blank at each slice: only between elements can TensorFlow cancel it.
        items = source.items(start, to_host=True, timeout=_SLICE_SECONDS)
        with tensorflow_errors():
            while True:
                _check_ctrl_c()
                try:
                    key, fields = next(items)
                except StopIteration:
                    return
                except libstage.Timeout:
                    yield False, (0, arrange(map(blank, source.shapes, source.dtypes)))
                else:
                    yield True, (key, arrange(map(to_tensor, fields)))

    item = tf.TensorSpec((), tf.int64), arrange(map(tf.TensorSpec, source.shapes, source.dtypes))
    made = tf.data.Dataset.from_generator(
        elements, output_signature=(tf.TensorSpec((), tf.bool), item)
    )
    unchanged = tf.autograph.experimental.do_not_convert
    made = made.filter(unchanged(lambda real, _: real)).map(unchanged(lambda _, item: item))
    return made.with_options(_no_read_ahead())
