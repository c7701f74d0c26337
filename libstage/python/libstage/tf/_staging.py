"""MapStagingArea, for eager mode."""

import contextlib
import functools
import os
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

import libstage

from ._convert import tensorflow_errors, to_tensor

Indices = Sequence[int] | Sequence[str] | None

_default_session_lock = threading.Lock()


@functools.cache
def _default_session() -> libstage.Session:
    """Where areas meet when they are given no session, as they do in TensorFlow's runtime."""
    return libstage.open()


def _remove(session: libstage.Session, name: str, owner: int) -> None:
    # The map is not a forked child's to remove, and has gone already if the session is closed.
    if os.getpid() == owner:
        with contextlib.suppress(libstage.Error):
            session.remove(name)


@contextlib.contextmanager
def _operation() -> Iterator[None]:
    if not tf.executing_eagerly():
        raise RuntimeError(
            "libstage.tf.MapStagingArea works only in eager mode: "
            "in a graph, use tf.py_function or libstage.tf.dataset"
        )
    with tensorflow_errors():
        yield


def _increasing(fields: list[int]) -> list[int]:
    """A map takes fields in any order, but TensorFlow does not."""
    if fields != sorted(set(fields)):
        raise tf.errors.InvalidArgumentError(None, None, f"indices {fields} must increase")
    return fields


def _key_value(key: Any) -> int:
    return int(tf.convert_to_tensor(key, tf.int64).numpy().item())


class MapStagingArea:
    """A bounded table from int64 keys to tuples of tensors, with TensorFlow's interface.

    As in TensorFlow, get() removes and peek() does not. The `name` of a method would name a
    graph's node, and has no effect in eager mode.

    Args:
        dtypes: The dtype of each field.
        shapes: The shape of each field, which may be partly unknown.
        names: The name of each field. With them, tuples are dictionaries.
        shared_name: The map's name, under which other areas and processes find it. Without one
            the map is private, and is removed with the area.
        ordered: Whether get() without a key takes the smallest, and not the oldest.
        capacity: Most complete keys, or 0 for no bound.
        memory_limit: Most bytes, or 0 for no bound.
        session: The server that holds the map. By default, one that this process hosts.
    """

    def __init__(
        self,
        dtypes: Sequence[Any],
        shapes: Sequence[Any] | None = None,
        names: Sequence[str] | None = None,
        shared_name: str | None = None,
        ordered: bool = False,
        capacity: int = 0,
        memory_limit: int = 0,
        *,
        session: libstage.Session | None = None,
    ) -> None:
        if not isinstance(shared_name, str | None):
            raise ValueError(f"shared_name must be a string, not {shared_name!r}")
        for argument, values in (("shapes", shapes), ("names", names)):
            if values is not None and len(values) != len(dtypes):
                raise ValueError(f"{argument} must be as long as dtypes")
        if session is None:
            with _default_session_lock:
                session = _default_session()
        self.name = shared_name or f"MapStagingArea_{uuid.uuid4().hex}"
        self.dtypes = dtypes
        self.shapes = [tf.TensorShape(shape) for shape in shapes or [None] * len(dtypes)]
        self.names = names
        self.capacity = capacity
        self.memory_limit = memory_limit
        with tensorflow_errors():
            self.map = session.map(
                self.name,
                dtypes=[tf.as_dtype(dtype).name for dtype in dtypes],
                names=names,
                shapes=[None if shape.rank is None else shape.as_list() for shape in self.shapes],
                ordered=ordered,
                capacity=capacity,
                memory_limit=memory_limit,
            )
        if not shared_name:
            weakref.finalize(self, _remove, session, self.name, os.getpid())

    def put(
        self, key: Any, vals: Any, indices: Sequence[int] | None = None, name: str | None = None
    ) -> None:
        """Store some or all fields of a key, waiting for room.

        `vals` is a dictionary if the area has names, and otherwise a list that needs `indices`.
        """
        with _operation():
            values, fields = self._fields_to_put(vals, indices)
            arrays = [self._checked(*each) for each in zip(values, fields, strict=True)]
            self.map.put(_key_value(key), arrays, _increasing(fields))

    def _fields_to_put(
        self, vals: Any, indices: Sequence[int] | None
    ) -> tuple[Sequence[Any], list[int]]:
        if isinstance(vals, dict) != bool(self.names):
            raise ValueError("vals must be a dictionary if, and only if, the area has names")
        if self.names:
            fields = sorted(self._named(list(vals)))
            return [vals[self.names[field]] for field in fields], fields
        values = vals if isinstance(vals, list | tuple) else [vals]
        if indices is None or len(indices) != len(values):
            raise ValueError(f"indices must give a field for each of the {len(values)} values")
        return values, list(indices)

    def _checked(self, value: Any, field: int) -> Any:
        dtype = tf.as_dtype(self.dtypes[field])
        tensor = tf.convert_to_tensor(value)
        if tensor.dtype != dtype:
            raise ValueError(f"field {field} holds {dtype.name}, not {tensor.dtype.name}")
        tensor.shape.assert_is_compatible_with(self.shapes[field])
        return tensor

    def _fields(self, indices: Indices) -> list[int]:
        if indices is None:
            return list(range(len(self.dtypes)))
        if not isinstance(indices, list | tuple):
            raise TypeError(f"indices must be a list or a tuple, not {type(indices).__name__}")
        if not indices:
            raise ValueError("indices must not be empty")
        if all(isinstance(index, int) for index in indices):
            if max(indices) >= len(self.dtypes):
                raise IndexError(f"indices {indices} go past the {len(self.dtypes)} fields")
            return _increasing(list(indices))
        if not all(isinstance(index, str) for index in indices):
            raise TypeError(f"indices must be all numbers or all names, not {indices}")
        return _increasing(self._named(indices))

    def _named(self, names: Sequence[Any]) -> list[int]:
        if not self.names or not set(names) <= set(self.names):
            raise ValueError(f"{names} are not all among the area's names, {self.names}")
        return [self.names.index(name) for name in names]

    def _result(self, arrays: Any, fields: list[int]) -> Any:
        tensors = [to_tensor(array) for array in arrays]
        if not self.names:
            return tensors
        return {self.names[field]: tensor for field, tensor in zip(fields, tensors, strict=True)}

    def peek(self, key: Any, indices: Indices = None, name: str | None = None) -> Any:
        """Wait for a key and return fields of it, which stay in the area."""
        fields = self._fields(indices)
        with _operation():
            return self._result(self.map.get(_key_value(key), indices=fields), fields)

    def get(
        self, key: Any = None, indices: Indices = None, name: str | None = None
    ) -> tuple[Any, Any]:
        """Wait for a key, or for the next one, and remove fields of it. Return key and fields."""
        fields = self._fields(indices)
        with _operation():
            if key is not None:
                return key, self._result(self.map.pop(_key_value(key), indices=fields), fields)
            key, arrays = self.map.popitem(indices=fields)
            return tf.constant(key, tf.int64), self._result(arrays, fields)

    def size(self, name: str | None = None) -> tf.Tensor:
        """Count the complete keys."""
        with _operation():
            return tf.constant(self.map.size(), tf.int32)

    def incomplete_size(self, name: str | None = None) -> tf.Tensor:
        """Count the keys that still lack a field."""
        with _operation():
            return tf.constant(self.map.incomplete_size(), tf.int32)

    def clear(self, name: str | None = None) -> None:
        """Drop all keys."""
        with _operation():
            self.map.clear()
