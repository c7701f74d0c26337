"""A pytest plugin: where a test would host a server, it connects to a new `stagectl serve`."""

import subprocess

import pytest

import libstage


@pytest.fixture(autouse=True)
def other_server(monkeypatch, tmp_path):
    endpoint, real_open = str(tmp_path / "server.sock"), libstage.open

    def connect(*arguments, **options):
        return real_open(*arguments, **options) if arguments or options else real_open(endpoint)

    with subprocess.Popen(["stagectl", "serve", "-e", endpoint], stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        monkeypatch.setattr(libstage, "open", connect)
        yield
        server.terminate()
