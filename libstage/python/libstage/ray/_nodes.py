"""A server on one of Ray's nodes, and how any process of the cluster reaches it."""

import dataclasses
import os
import secrets
import weakref
from typing import Any

import ray

import libstage
from libstage._args import ClientOptions
from libstage._connection import Connection, nanoseconds
from libstage._core import OPEN_NO_SPIN


def new_secret() -> str:
    return secrets.token_hex(32)


def _secret_file(secret: str) -> tuple[int, str]:
    """Give the descriptor and the path of a file that holds a secret, and is on no disk."""
    descriptor = os.memfd_create("libstage-secret")
    os.write(descriptor, secret.encode())
    return descriptor, f"/proc/self/fd/{descriptor}"


def this_node() -> str | None:
    """Give the id of this process's node. Outside Ray there is none, and asking would start Ray."""
    return str(ray.get_runtime_context().get_node_id()) if ray.is_initialized() else None


@dataclasses.dataclass(frozen=True)
class Site:
    """All that it takes to reach a server."""

    node: str
    host: str
    local_endpoint: str
    address: str
    peer_timeout: float | None
    secret: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return f"Ray node {self.node} at {self.host}"


def serve(secret: str, port: int = 0, **options: Any) -> tuple[libstage.Session, Site]:
    """Host a server that listens on this node's address, with the options of `libstage.open`."""
    node, host = this_node(), ray.util.get_node_ip_address()
    assert node is not None
    listen = f"tls://[{host}]:{port}" if ":" in host else f"tls://{host}:{port}"
    descriptor, path = _secret_file(secret)
    try:
        session = libstage.open(listen=listen, secret_file=path, **options)
    finally:
        os.close(descriptor)
    assert session.listening is not None
    timeout = options.get("peer_timeout")
    return session, Site(node, host, session.endpoint, session.listening, timeout, secret)


class NodeSession(libstage.Session):
    """A session that uses shared memory on its server's node, and TLS on any other."""

    def __init__(self, site: Site, spin: bool = True) -> None:
        self.site = site
        descriptor, path = _secret_file(site.secret)
        weakref.finalize(self, os.close, descriptor).atexit = False
        endpoint = site.local_endpoint if site.node == this_node() else site.address
        timeout = nanoseconds("peer_timeout", site.peer_timeout)
        super().__init__(endpoint, ClientOptions(0 if spin else OPEN_NO_SPIN, path, None, timeout))

    def _connection(self, deadline: int = 0) -> Connection:
        try:
            return super()._connection(deadline)
        except (libstage.Disconnected, libstage.Timeout) as error:
            error.args = (f"{self.site}: {error}",)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return session_at, (self.site,)

    def __repr__(self) -> str:
        return f"<libstage.Session of {self.site}>"


_in_use: weakref.WeakValueDictionary[Site, NodeSession] = weakref.WeakValueDictionary()


def session_at(site: Site) -> NodeSession:
    """Give the session that all of this process's handles on a server share. It connects later."""
    session = _in_use.get(site)
    if session is None or session._closed:
        session = _in_use[site] = NodeSession(site)
    return session
