"""The tuples that the extension takes. It reads their members by position."""

from typing import Any, NamedTuple, Self

from . import _core

# For hot paths: this takes half the time of a named tuple's constructor, which is Python code.
new_tuple = tuple.__new__


class ClientOptions(NamedTuple):
    """The members of `struct stage_open_opts` that it takes to connect."""

    flags: int
    secret_file: str | None
    cluster_file: str | None
    peer_timeout: int
    grace: int = 0


class Field(NamedTuple):
    name: str | None
    dtype: int
    shape: tuple[int, ...] | None


class Description(NamedTuple):
    fields: tuple[Field, ...]
    options: tuple[int, ...]
    """A value for each of `_core.map_options()`."""
    device: str | None
    groups: tuple[tuple[str, int], ...] = ()
    """The name of each, and the mask of its fields."""

    @classmethod
    def of(cls, handle: _core.Handle) -> Self:
        """Give the description of a live map."""
        fields, options, device, groups = handle.describe()
        return cls(tuple(map(Field._make, fields)), tuple(options), device, tuple(groups))


class DeviceMemory(NamedTuple):
    address: int
    nbytes: int
    ordinal: int
    stream: int
    """What the put waits for. -1 is the streams that `owner`, a `Buffer`, was recorded on."""
    owner: object


class Value(NamedTuple):
    """One tensor of a put."""

    dtype: int
    shape: tuple[int, ...]
    memory: Any
    """Contiguous bytes, or a `DeviceMemory`."""


class ReadParams(NamedTuple):
    """For a batch, the members of a `struct stage_batch_terms` follow these."""

    mask: int = 0
    """The fields to read. 0 is all."""
    deadline: int = 0
    flags: int = 0
    max_bytes: int = 0
