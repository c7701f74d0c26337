"""Running PyTorch's own loaders on our workers."""

import functools
import warnings
from typing import Any

from torch.utils import data

from ._iterators import WorkerIterator
from ._loader import DataLoader, make_iterator
from ._options import Options
from ._private import BaseIterator
from ._share import SharedIterator
from ._state import options_of

_ABSENT = object()
# What each replaced attribute was, by its class and name.
_originals: dict[tuple[type, str], Any] = {}
_warned_of: set[type] = set()


def _get_iterator(loader: Any, original: Any) -> Any:
    if loader.num_workers == 0 and options_of(loader) is None:
        return original(loader)
    return make_iterator(loader)


def _init_iterator(iterator: Any, loader: Any, original: Any) -> None:
    """Notice a loader that has built an iterator of its own, which install() cannot replace."""
    kind = type(loader)
    ours = isinstance(iterator, WorkerIterator | SharedIterator)
    if loader.num_workers > 0 and not ours and kind not in _warned_of:
        _warned_of.add(kind)
        message = f"{kind.__name__} starts its own workers, so it runs without libstage"
        warnings.warn(message, stacklevel=2)
    original(iterator, loader)


def install() -> None:
    """Make every torch.utils.data.DataLoader run on our workers, from its next iterator on."""
    if _originals:
        return
    stock = data.DataLoader
    changes: dict[tuple[type, str], Any] = {
        (kind, name): functools.partialmethod(method, original=vars(kind)[name])
        for kind, name, method in [
            (stock, "_get_iterator", _get_iterator),
            (BaseIterator, "__init__", _init_iterator),
        ]
    }
    # Not state_dict(): frameworks that find one would begin to resume in another way.
    for name in (*Options.__dataclass_fields__, "stats", "close"):
        changes[stock, name] = vars(DataLoader)[name]
    for (kind, name), value in changes.items():
        _originals[kind, name] = vars(kind).get(name, _ABSENT)
        setattr(kind, name, value)


def uninstall() -> None:
    """Undo `install`. Workers that have started carry on."""
    while _originals:
        (kind, name), value = _originals.popitem()
        if value is _ABSENT:
            delattr(kind, name)
        else:
            setattr(kind, name, value)
    _warned_of.clear()
