"""Results and errors, in TensorFlow's terms."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

import libstage

_ERRORS = {
    libstage.InvalidArgument: tf.errors.InvalidArgumentError,
    libstage.DTypeError: tf.errors.InvalidArgumentError,
    libstage.AlreadyExists: tf.errors.InvalidArgumentError,
    libstage.AlreadyPopped: tf.errors.InvalidArgumentError,
    libstage.TooLarge: tf.errors.ResourceExhaustedError,
    libstage.OutOfMemory: tf.errors.ResourceExhaustedError,
    libstage.Finished: tf.errors.OutOfRangeError,
    libstage.Aborted: tf.errors.AbortedError,
}


@contextlib.contextmanager
def tensorflow_errors() -> Iterator[None]:
    try:
        yield
    except libstage.Error as error:
        if type(error) not in _ERRORS:
            raise
        raise _ERRORS[type(error)](None, None, str(error)) from error


def to_tensor(value: Any) -> tf.Tensor:
    """Convert a field that was read to the host."""
    if isinstance(value, libstage.Tensor):
        value = value.bits().view(tf.as_dtype(value.dtype).as_numpy_dtype)
    return tf.convert_to_tensor(value, tf.string if value.dtype == object else None)
