"""One test body for every way of calling: hosted, connected or remote, and blocking or awaited."""

import asyncio
import contextlib
import inspect
import os

import pytest

import libstage
from libstage import aio
from trees import BUILD

NET_MODULE = BUILD / "libstage/.libs/libstage-net.so"
LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
SIDES = [
    f"{place}{manner}"
    for place in ("hosted", "connected", "remote")
    for manner in ("", ", awaited")
]


class Awaited:
    """Stands for an object of `libstage.aio`, and runs each call to its end on one loop."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def _wrap(self, value):
        return Awaited(value, self._runner) if hasattr(value, "__aenter__") else value

    def _call(self, method, *args, **keywords):
        async def call():
            outcome = method(*args, **keywords)
            return await outcome if inspect.isawaitable(outcome) else outcome

        return self._wrap(self._runner.get_loop().run_until_complete(call()))

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if callable(member):
            return lambda *args, **keywords: self._call(member, *args, **keywords)
        return self._wrap(member)

    def __enter__(self):
        return self._call(self._inner.__aenter__)

    def __exit__(self, *error):
        self._call(self._inner.__aexit__, *error)

    def __iter__(self):
        return map(self._wrap, self._inner)

    def __len__(self):
        return len(self._inner)


@contextlib.contextmanager
def opened(side, tmp_path, monkeypatch, **options):
    """Give a session of one of `SIDES`, with a server of its own."""
    with contextlib.ExitStack() as stack:
        if side.startswith("remote"):
            if not NET_MODULE.exists():
                pytest.skip("the network module is not built")
            for name, value in {**LOOPBACK, "STAGE_NET_MODULE": str(NET_MODULE)}.items():
                monkeypatch.setenv(name, value)
            secret = tmp_path / "secret"
            secret.touch(0o600)
            secret.write_text(os.urandom(16).hex())
            host = libstage.open(listen="tls://127.0.0.1:0", secret_file=secret)
            endpoint = stack.enter_context(host).listening
            session = libstage.open(endpoint, secret_file=secret, **options)
        elif side.startswith("connected"):
            session = libstage.open(stack.enter_context(libstage.open()).endpoint, **options)
        else:
            session = libstage.open()
        stack.enter_context(session)
        if side.endswith("awaited"):
            session = Awaited(aio.Session(session), stack.enter_context(asyncio.Runner()))
        yield session
