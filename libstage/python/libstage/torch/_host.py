"""The server that all of a process's loaders share."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import libstage

# A trainer may be stopped for long, as by Ctrl-Z or a debugger. Its death is seen at once.
PEER_TIMEOUT = 7 * 24 * 3600

# By process id, since a forked child starts a server of its own.
_sessions: dict[int, libstage.Session] = {}
_serials = itertools.count(1)


def connect(endpoint: str | None, **options: Any) -> libstage.Session:
    """Open a session that does not spin, since a spinning wait would take a CPU from a worker."""
    return libstage.open(endpoint, spin=False, peer_timeout=PEER_TIMEOUT, **options)


def host(endpoint: str | None = None) -> libstage.Session:
    """Give this process's server. The first call starts it, at `endpoint` if that is given."""
    pid = os.getpid()
    if pid not in _sessions:
        _sessions.setdefault(pid, connect(endpoint, listen=endpoint is not None))
    return _sessions[pid]


def unique_name(kind: str) -> str:
    return f"{kind}-{next(_serials)}"


def clean_up_after(owner: object, action: Callable[[], object]) -> Callable[[], object]:
    """Run `action` once, when `owner` is collected or the result is called, but not in a child."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: action() if os.getpid() == pid else None)
