"""Starting a server on each node, making maps on them, and stopping them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import libstage

from ._nodes import NodeSession, Site, new_secret, serve, session_at, this_node

T = TypeVar("T")

# How long servers have to close by themselves, before Ray kills them.
_STOP_SECONDS = 5

# Ray ends an actor when its last handle goes, and maps may outlive the variable of their session.
_running: set["Session"] = set()


class Server:
    """The actor that hosts a node's server, whose threads need nothing of Python."""

    def start(self, secret: str, options: dict[str, Any]) -> Site:
        """Not the constructor, whose arguments Ray keeps in its table of actors."""
        self._session, site = serve(secret, **options)
        return site

    def stop(self) -> None:
        self._session.close()


def _find(node: str, known: dict[str, str]) -> str:
    """Give the id of the node that has this id or address, among `known` addresses by id."""
    found = [each for each, host in known.items() if node in (each, host)]
    if len(found) != 1:
        problem = "several nodes have the address" if found else "there is no node"
        choices = ", ".join(f"{each} at {host}" for each, host in known.items())
        raise libstage.InvalidArgument(f"{problem} {node!r}: there are {choices}")
    return found[0]


def start(
    nodes: str | Iterable[str] | None = None,
    *,
    pool_limit: int = 0,
    port: int = 0,
    peer_timeout: float | None = None,
    timeout: float | None = 120,
) -> "Session":
    """Start a server on each live node of the cluster that `ray.init` has joined.

    `nodes` chooses some, by id or address. Each server listens on its node's address, at `port` or
    a free one. `pool_limit` and `peer_timeout` are as for `libstage.open`. The servers end when the
    session closes or this process ends.
    """
    if not ray.is_initialized():
        raise libstage.InvalidArgument("call ray.init() before libstage.ray.start()")
    live = {each["NodeID"]: each["NodeManagerAddress"] for each in ray.nodes() if each["Alive"]}
    nodes = [nodes] if isinstance(nodes, str) else nodes
    chosen = sorted(live if nodes is None else {_find(node, live) for node in nodes})
    if not chosen:
        raise libstage.InvalidArgument("start needs at least one node")
    options = {"pool_limit": pool_limit, "port": port, "peer_timeout": peer_timeout}
    actor, secret, actors = ray.remote(Server), new_secret(), []
    try:
        for node in chosen:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            actors.append(actor.options(num_cpus=0, scheduling_strategy=there).remote())
        starts = [each.start.remote(secret, options) for each in actors]
        _, late = ray.wait(starts, num_returns=len(starts), timeout=timeout)
        if late:
            names = ", ".join(live[chosen[starts.index(each)]] for each in late)
            raise libstage.Timeout(f"timed out: no server has started on {names}")
        return Session(ray.get(starts), actors)
    except BaseException:
        for each in actors:
            ray.kill(each)
        raise


class Session:
    """The servers that `start` has started. It and its maps can be passed to any task or actor."""

    def __init__(self, sites: Sequence[Site], actors: Sequence[Any] = ()) -> None:
        self.nodes = {site.node: site.host for site in sites}
        """The address of each node by its id, in the order of a map's shards."""
        self._sessions = {site.node: session_at(site) for site in sites}
        self._actors = list(actors)
        if actors:
            _running.add(self)

    def on(self, node: str | None = None) -> libstage.Session:
        """Give the session of one node's server. By default that is this process's own node."""
        return self._on(node)

    def _on(self, node: str | None) -> NodeSession:
        return self._sessions[_find(node or this_node() or "", self.nodes)]

    def _ask(self, node: str, work: Callable[[libstage.Session], T]) -> T:
        session = self._on(node)
        try:
            return work(session)
        except (libstage.Disconnected, libstage.NotFound) as error:
            if str(session.site) not in str(error):
                error.args = (f"{session.site}: {error}",)
            raise

    def map(
        self,
        name: str,
        dtypes: Sequence[Any] | None = None,
        *,
        node: str | None = None,
        **description: Any,
    ) -> Any:
        """As `libstage.Session.map`, but a `Sharded` with a shard on each node.

        Bounds hold for each shard. With `node`, an id or an address, it is a plain `Map` there.
        """
        shards = [
            self._ask(each, lambda session: session.map(name, dtypes, **description))
            for each in (self.nodes if node is None else [node])
        ]
        return libstage.Sharded(shards) if node is None else shards[0]

    def remove(self, name: str) -> None:
        """Remove a map from every node that has it."""
        errors: list[libstage.Error] = []
        for node in self.nodes:
            try:
                self._ask(node, lambda session: session.remove(name))
            except (libstage.Disconnected, libstage.NotFound) as error:
                errors.append(error)
        lost = [error for error in errors if isinstance(error, libstage.Disconnected)]
        if lost or len(errors) == len(self.nodes):
            raise (lost or errors)[0]

    def close(self) -> None:
        """Stop the servers, with their maps. A copy in a task or an actor does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        actors, self._actors = self._actors, []
        _running.discard(self)
        with contextlib.ExitStack() as stack:
            stack.callback(_stop, actors)
            for session in self._sessions.values() if actors else ():
                stack.callback(session.__exit__, *error)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, ([session.site for session in self._sessions.values()],)

    def __repr__(self) -> str:
        return f"<libstage.ray.Session on {', '.join(self.nodes.values())}>"


def _stop(actors: list[Any]) -> None:
    """After `ray.shutdown` they have ended already."""
    if actors and ray.is_initialized():
        stops = [actor.stop.remote() for actor in actors]
        for stopped in ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)[0]:
            with contextlib.suppress(ray.exceptions.RayActorError):  # Its node was lost.
                ray.get(stopped)
        for actor in actors:
            ray.kill(actor)
