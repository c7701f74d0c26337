"""Running PyTorch's own loaders on our workers."""

import functools
import warnings
from typing import Any

from torch.utils import data

from ._iterators import WorkerIterator
from ._loader import DataLoader, make_iterator
from ._options import Carrier, Options
from ._private import BaseIterator
from ._share import SharedIterator
from ._state import options_of

_Stock: Any = data.DataLoader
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


def _state_dict(loader: Any) -> dict[str, Any]:
    """Give the state of a rebuilt loader. accelerate asks for it ahead of every step."""
    try:
        saved = DataLoader.state_dict(loader)
    except RuntimeError as error:
        # The program may never want the state, and must be able to train.
        warnings.warn(str(error), stacklevel=2)
        return {"error": str(error)}
    # The step will move the process's random streams on, and accelerate saves those itself.
    saved["now"] = {"generators": saved["now"]["generators"]}
    # accelerate lowers this count if it has read further ahead than it tells us.
    return saved | {"_num_yielded": saved["done"]}


def _load_state_dict(loader: Any, state_dict: dict[str, Any]) -> None:
    if "error" in state_dict:
        raise ValueError(state_dict["error"])
    if state_dict.get("_num_yielded", state_dict.get("done")) != state_dict.get("done"):
        if not state_dict.get("finished", True):
            raise ValueError(
                "with dispatch_batches and several processes, the state is ahead of the trainer: "
                "resume with accelerate's skip_first_batches()"
            )
    DataLoader.load_state_dict(loader, state_dict)


_OF_REBUILT: dict[str, Any] = {"state_dict": _state_dict, "load_state_dict": _load_state_dict}


def _getattr(loader: Any, name: str) -> Any:
    """Let only a loader that was rebuilt from ours resume.

    A framework that found state_dict() on the class would resume every loader in another way.
    """
    if name in _OF_REBUILT and isinstance(vars(loader).get("timeout"), Carrier):
        return functools.partial(_OF_REBUILT[name], loader)
    # Leave the name to a later base class, or raise the error of the first look-up.
    return getattr(super(_Stock, loader), "__getattr__", loader.__getattribute__)(name)


def _get_timeout(loader: Any) -> Carrier:
    """Mark what is rebuilt from one of our loaders, even if that has no option set."""
    if "timeout" not in vars(loader):
        raise AttributeError("timeout")
    return Carrier(vars(loader)["timeout"], options_of(loader) or Options())


def _set_timeout(loader: Any, seconds: float) -> None:
    vars(loader)["timeout"] = seconds


def install() -> None:
    """Make every torch.utils.data.DataLoader run on our workers, from its next iterator on."""
    if _originals:
        return
    changes: dict[tuple[type, str], Any] = {
        (kind, name): functools.partialmethod(method, original=vars(kind)[name])
        for kind, name, method in [
            (_Stock, "_get_iterator", _get_iterator),
            (BaseIterator, "__init__", _init_iterator),
        ]
    }
    changes[_Stock, "__getattr__"] = _getattr
    changes[DataLoader, "timeout"] = property(_get_timeout, _set_timeout)
    for name in (*Options.__dataclass_fields__, "stats", "close"):
        changes[_Stock, name] = vars(DataLoader)[name]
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
