"""The life of a map's handle: opening it in each process, its groups' handles, and closing it."""

from typing import TYPE_CHECKING, Any, Self

from . import _core
from ._args import Description
from ._connection import Connection, OpenHandle, Process, is_failure
from ._errors import Closed, InvalidArgument, Removed
from ._options import decode_options
from ._posted import flush_at_exit, window_of
from ._schema import Schema, from_old_pickle

if TYPE_CHECKING:
    from ._session import Session

# The view of the keys that were set aside. No group can have this name.
_DEAD = ""


class _NoDeadKeys(InvalidArgument, AttributeError):
    """Lets `hasattr` and `inspect` pass over `Map.dead`."""


class MapHandle:
    """All of a `Map` but its requests, each of which begins with `_open`."""

    ordered: bool
    capacity: int
    memory_limit: int
    writers: int
    ttl: float | None
    join_timeout: float | None
    lease_timeout: float | None
    max_deliveries: int
    overflow: str

    def __init__(
        self,
        session: "Session",
        name: str,
        description: Description,
        view: str | None = None,
        posted: int = False,
    ) -> None:
        if not isinstance(description, Description):
            description = from_old_pickle(*description)
        self.posted = posted
        self.session = session
        self.name = name
        self._description = description
        self._schema = schema = Schema(name, description)
        options = decode_options(description.options)
        del options["soft_placement"]  # It applies to the open, and the map does not keep it.
        for option, value in options.items():
            setattr(self, option, value)
        self.device = description.device
        self.names = schema.names
        self.shapes = schema.shapes
        self.dtypes = tuple(dtype.name for dtype in schema.dtypes)
        self.groups = {group: schema.fields_in(mask) for group, mask in description.groups}
        self._opened: OpenHandle | None = None
        self._closed = False
        self._view = view
        self._views: dict[str, Self] = {}

    def _attach(self, connection: Connection, handle: _core.Handle, watched: bool) -> Self:
        handle.adopt(self.name, watched)
        if self._view is not None:
            handle = handle.view(self._view or None)
        self._schema.teach(handle, dict(self._description.groups).get(self._view or "", 0))
        if watched:
            connection.watched.add(handle)
        opened = OpenHandle(connection, handle)
        if self.posted:
            connection.posting.add(opened)
            flush_at_exit(opened)
        self._opened = opened
        return self

    def _open(self, deadline: int = 0) -> OpenHandle:
        opened = self._opened
        if opened is not None and opened.connection.process is Process.current:
            if opened.connection.undrained:
                opened.connection.drain()
            return opened
        if self._closed:
            raise Closed("the map handle is closed")
        if deadline == _core.AT_ONCE:
            # A call that does not wait for the map must still wait for the server's answers.
            deadline = 0
        connection = self.session._connection(deadline)
        handle = connection.context.open_map(self.name, None, 0, deadline)
        if Description.of(handle) != self._description:
            raise Removed(f'map "{self.name}" was removed, and another has its name')
        if self.posted:
            handle.post_puts(window_of(self.posted), deadline)
        if self._opened is opened and not self._closed:
            self._attach(connection, handle, False)
        return self._open(deadline)

    def group(self, name: str) -> Self:
        """Give the handle through which a group reads. Every read on it gives the group's fields.

        This asks nothing of the server. The handle closes with this one.
        """
        if name not in self.groups:
            has = f"only {', '.join(map(repr, self.groups))}" if self.groups else "none"
            raise InvalidArgument(f'map "{self.name}" has no group {name!r}: it has {has}')
        return self._part(name)

    @property
    def dead(self) -> Self:
        """The handle that reads the keys that `max_deliveries` has set aside."""
        if not self.max_deliveries:
            raise _NoDeadKeys(f'map "{self.name}" has no max_deliveries, so sets no key aside')
        return self._part(_DEAD)

    def _part(self, view: str) -> Self:
        part, opened = self._views.get(view), self._opened
        if self._closed:
            raise Closed("the map handle is closed")
        if part is None or part._closed:
            part = type(self)(self.session, self.name, self._description, view)
            if opened is not None and opened.connection.process is Process.current:
                part._attach(opened.connection, opened.handle, False)
            self._views[view] = part
        return part

    def close(self) -> None:
        """Close the handle. The map stays, and other threads' waits end with `Closed`.

        Posted puts are stored first, even in a full map, and a late error is raised.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        opened, self._opened, self._closed = self._opened, None, True
        while self._views:
            self._views.popitem()[1].close()
        if opened is not None and opened.connection.process is Process.current:
            opened.connection.close_handle(opened, is_failure(error))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.session, self.name, self._description, self._view, self.posted)

    def __repr__(self) -> str:
        part = {None: "", _DEAD: ", set aside,"}.get(self._view, f", group {self._view!r},")
        return f"<libstage.Map {self.name!r}{part} at {self.session.endpoint!r}>"
