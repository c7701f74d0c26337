"""libstage.Ragged."""

import pickle
import weakref

import numpy as np
import pytest

import libstage
from libstage import Ragged

ROWS = [[1, 2], [], [3, 4, 5]]


@pytest.fixture
def ragged():
    return Ragged(np.arange(7, dtype="uint8"), [1, 3, 3, 6])


def test_rows_are_views(ragged):
    assert (len(ragged), ragged.lengths.tolist()) == (3, [2, 0, 3])
    assert [row.tolist() for row in ragged] == [ragged[i].tolist() for i in range(-3, 0)] == ROWS
    assert np.shares_memory(ragged[2], ragged.values)
    assert [row.tolist() for row in ragged[1:]] == ROWS[1:] and not ragged[2:1]
    assert [row.tolist() for row in pickle.loads(pickle.dumps(ragged))] == ROWS
    for index in 3, -4:
        with pytest.raises(IndexError):
            ragged[index]


def test_padding(ragged):
    assert ragged.padded(9).tolist() == [[1, 2, 9], [9, 9, 9], [3, 4, 5]]
    assert ragged[:0].padded().shape == (0, 0)
    assert Ragged(np.ones((3, 2)), [0, 1, 3]).padded()[0].tolist() == [[1, 1], [0, 0]]
    for fill in -100, 0.5, "x":
        with pytest.raises(libstage.DTypeError):
            ragged.padded(fill)


def test_a_dtype_that_numpy_lacks(session):
    torch = pytest.importorskip("torch")
    values = session.empty(7, "bfloat16")
    torch.from_dlpack(values)[:] = torch.arange(7)
    ragged = Ragged(values, [1, 3, 3, 6])
    assert [torch.from_dlpack(row).tolist() for row in ragged] == ROWS
    assert ragged.padded(-1).tolist() == [[1, 2, -1], [-1, -1, -1], [3, 4, 5]]


@pytest.mark.parametrize("offsets", [[], [[0]], [0.0, 1.0], [-1, 2], [0, 4], [2, 1]])
def test_bad_offsets(offsets):
    with pytest.raises(libstage.InvalidArgument, match="offsets"):
        Ragged(np.arange(3), offsets)


def test_a_loop_changes_no_row_that_can_still_be_seen_and_inherits_no_change():
    ragged = libstage.Ragged(np.arange(78), np.arange(13).cumsum())
    expected = [ragged[i].tolist() for i in range(len(ragged))]
    assert [row.tolist() for row in ragged] == expected
    for hold in (lambda row: row), memoryview, (lambda row: row[:]), iter:
        assert [list(held) for held in [hold(row) for row in ragged]] == expected
    weak = [weakref.ref(row) for row in ragged]
    assert len({*map(id, weak)}) == len(ragged)

    def freeze(row):
        row.flags.writeable = False

    def refill(row):
        row.__setstate__(np.arange(3).__reduce__()[2])

    for change in freeze, refill, (lambda row: row.resize(1, len(row), refcheck=False)):
        for row, values in zip(ragged, expected, strict=True):
            assert (row.tolist(), row.flags.writeable) == (values, True)
            change(row)
