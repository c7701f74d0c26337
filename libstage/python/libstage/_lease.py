"""Leases, and the blocking calls that end them."""

import errno
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from . import _core
from ._args import Value
from ._connection import nanoseconds
from ._errors import InvalidArgument, LeaseEnded, from_errno

if TYPE_CHECKING:
    from ._schema import Schema

Added: TypeAlias = Mapping[str, Any] | Mapping[int, Any] | None


def require_pipelines(handle: _core.Handle, what: str) -> None:
    """Refuse what a server of 0.1.0 cannot do."""
    if not handle.has_pipelines():
        raise from_errno(errno.EOPNOTSUPP, f"the server is too old for {what}", 0)


class Lease(_core.LeaseBlock):
    """A borrowed key, which unpacks as `key, values`.

    A `with` block acknowledges it on a clean exit. If the block raises, or the lease is dropped
    before it has ended, the key is offered again.
    """

    def ack(self, fields: Added = None) -> None:
        """End the lease and remove the key, or in a map with groups take it for this group.

        There, `fields` is a dictionary of values that are added to the key in the same step. If
        they are refused, the lease stays open.
        """
        self._check_open()
        if fields is None:
            return self._result.end_lease(True)
        mask, tensors = self._pack(fields, self._origin)
        try:
            self._handle().put(self._result, tensors, _core.AT_ONCE, mask, 0)
        except LeaseEnded:
            self._result.forget()
            raise
        self._result.forget()

    def nack(self, delay: float = 0) -> None:
        """End the lease, and offer the key again in its old position after `delay` seconds."""
        self._hold_back(delay)
        self._result.end_lease(False)

    def renew(self) -> None:
        """Start the map's `lease_timeout` anew, or raise `LeaseEnded` if it is too late."""
        self._check_open()
        try:
            self._result.renew()
        except LeaseEnded:
            self._result.forget()
            raise

    def _check_open(self) -> None:
        if not self._result.owns():
            raise self._ended()

    def _ended(self) -> LeaseEnded:
        return LeaseEnded(f"the lease of key {self.key} has ended")

    def _handle(self) -> _core.Handle:
        handle = self._result.handle()
        if handle is None:
            raise self._ended()
        return handle

    def _hold_back(self, delay: float) -> None:
        self._check_open()
        if delay:
            # Ask first: a nack that the server refuses would leave the lease with no owner.
            require_pipelines(self._handle(), "a nack with a delay")
            self._result.delay = nanoseconds("delay", delay)

    @staticmethod
    def _pack(fields: Added, schema: "Schema") -> tuple[int, list[Value]]:
        if not isinstance(fields, Mapping):
            raise InvalidArgument("an ack takes a dictionary of the fields that it adds")
        return schema.pack(fields, None)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.key, self.values))

    def __repr__(self) -> str:
        return f"<libstage.Lease of key {self.key}, delivery {self.deliveries}>"


L = TypeVar("L", bound=Lease)


class Leases(_core.LeasesBlock[L]):
    """The leases of a `Map.lease_many`, each of which may end by itself.

    A `with` block acknowledges those that are still open on a clean exit, and if it raises offers
    them again.
    """

    __slots__ = ()
