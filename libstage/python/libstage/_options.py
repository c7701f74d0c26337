"""A map's options, as the library's table lists them."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import _core
from ._connection import nanoseconds, unsigned
from ._errors import InvalidArgument

_KINDS = {name: kind for name, kind, _ in _core.map_options()}
_CHOICES = {name: choices for name, _, choices in _core.map_options()}


def encode_options(given: Mapping[str, Any]) -> tuple[int, ...]:
    """Turn keyword arguments into the library's number for each option, with 0 for its default."""
    for name in given:
        if name not in _KINDS:
            raise TypeError(f"map() got an unexpected keyword argument {name!r}")
    return tuple(_encode(name, kind, given.get(name)) for name, kind in _KINDS.items())


def _encode(name: str, kind: int, value: Any) -> int:
    if kind == _core.OPTION_FLAG:
        return int(bool(value))
    if value is None:
        return 0
    if kind == _core.OPTION_CHOICE:
        if value not in _CHOICES[name]:
            raise InvalidArgument(f"{name} is one of {_CHOICES[name]}, not {value!r}")
        return _CHOICES[name].index(value)
    if kind != _core.OPTION_TIME:
        return unsigned(name, value, 64)
    if value == 0:  # To the library that means never, which is the opposite of at once.
        raise InvalidArgument(f"{name} is above 0, or None for never")
    return nanoseconds(name, value)


def decode_options(numbers: Sequence[int]) -> dict[str, Any]:
    """Give each option by name. A time is in seconds, or None if it is not set."""
    options: dict[str, Any] = dict(zip(_KINDS, numbers, strict=True))
    for name, kind in _KINDS.items():
        if kind == _core.OPTION_FLAG:
            options[name] = bool(options[name])
        elif kind == _core.OPTION_TIME:
            options[name] = options[name] / 1e9 or None
        elif kind == _core.OPTION_CHOICE:
            options[name] = _CHOICES[name][options[name]]
        elif kind == _core.OPTION_GROUPS:
            del options[name]  # only their number: the description has them
    return options
