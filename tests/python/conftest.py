import pytest

import libstage


@pytest.fixture
def session():
    with libstage.open() as opened:
        yield opened


@pytest.fixture
def numbers(session):
    """A map whose tuples are one int64."""
    return session.map("numbers", ["int64"])
