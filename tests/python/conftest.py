import contextlib
import gc
import os
import signal

import pytest

import libstage
import sides
from waiting import Server

# PyTorch's threads spin, and on a small machine starve the workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests build their own models and data, so Hugging Face's libraries have nothing to fetch.
os.environ["HF_HUB_OFFLINE"] = "1"
# A shell starts its background jobs with SIGINT ignored, and tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Or each collection would walk all of PyTorch and TensorFlow.
    gc.freeze()


@pytest.fixture
def session():
    with libstage.open() as opened:
        yield opened


@pytest.fixture(params=sides.SIDES)
def s(request, tmp_path, monkeypatch):
    """A session of each kind. Its calls block, even where they are awaited inside."""
    with sides.opened(request.param, tmp_path, monkeypatch) as opened:
        yield opened


@pytest.fixture
def numbers(session):
    """A map whose tuples are one int64."""
    return session.map("numbers", ["int64"])


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Server()) as started:
        yield started


@pytest.fixture
def network_module(monkeypatch):
    if not sides.NET_MODULE.exists():
        pytest.skip("the network module is not built")
    monkeypatch.setenv("STAGE_NET_MODULE", str(sides.NET_MODULE))
