"""Posted puts: their window, and their flush when their handle closes or their process ends."""

import contextlib
import operator
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import _core
from ._errors import Closed, Disconnected, Error, InvalidArgument, Timeout, Unanswered

if TYPE_CHECKING:
    from ._connection import OpenHandle

_SILENT = "the server does not answer: posted puts are not yet stored"


def _late_errors(opened: "OpenHandle") -> Iterator[Error]:
    while True:
        try:
            opened.handle.flush(0, _core.PAST_BOUNDS)
            return
        except Error as error:
            if error.late:
                yield error
            elif isinstance(error, Timeout):
                raise Unanswered(_SILENT) from None
            if not error.late or isinstance(error, Disconnected):
                return


def window_of(posted: int) -> int:
    """Give how many puts the `posted` argument of `Session.map` lets be in flight."""
    window = _core.MAX_POSTED if posted is True else operator.index(posted or 0)
    if not 0 <= window <= _core.MAX_POSTED:
        raise InvalidArgument(f"posted is True, or a window of up to {_core.MAX_POSTED} puts")
    return window


def flush_for_good(posting: list["OpenHandle"]) -> None:
    """Store posted puts past their maps' bounds. The first error has a note for each other."""
    errors: list[Error] = []
    for opened in posting:
        opened.handle.stop_posting()
    try:
        for opened in posting:
            with contextlib.suppress(Closed):
                errors.extend(_late_errors(opened))
    except Unanswered as silence:
        errors.insert(0, silence)
    while len(errors) > 1:
        errors[0].add_note(f"Also, {errors.pop(1)}")
    if errors:
        raise errors.pop()


def _at_exit(reference: "weakref.ref[OpenHandle]") -> None:
    opened = reference()
    if opened and opened.connection.is_current():
        # All of its session's at once, so that a silent server is waited for only once.
        posting = list(opened.connection.posting)
        opened.connection.posting.clear()
        flush_for_good(posting)


def flush_at_exit(opened: "OpenHandle") -> None:
    """Flush when the process ends. Puts that come later wait for their answers."""
    reference = weakref.ref(opened)
    weakref.finalize(opened, _at_exit, reference)
    # A child of multiprocessing leaves by os._exit(), having run only these finalizers.
    util = sys.modules.get("multiprocessing.util")
    if util and util.is_exiting():
        opened.handle.stop_posting()
    elif util:
        util.Finalize(opened, _at_exit, (reference,), exitpriority=0)
