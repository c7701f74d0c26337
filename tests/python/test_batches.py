"""Reads and puts of many keys in one request."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import _core, aio
from waiting import PATIENCE, until, until_parked

READS = {
    "pop_many": lambda m, *args, **terms: [key for key, _ in m.pop_many(*args, **terms)],
    "lease_many": lambda m, *args, **terms: keys_of(m.lease_many(*args, **terms)),
    "pop_batch": lambda m, *args, **terms: m.pop_batch(*args, **terms)[0].tolist(),
}
ROWS = [np.arange(2 * n, dtype="int32").reshape(n, 2) + n for n in (3, 0, 700, 1)]


def keys_of(leases):
    with leases:
        return [lease.key for lease in leases]


def assert_same_rows(found, rows):
    assert [row.tolist() for row in found] == [row.tolist() for row in rows]


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_when_a_read_ends(s, read):
    m = s.map("m", ["int64"])
    m.put_batch(None, np.arange(9))
    assert read(m, 3, linger=10 * PATIENCE) == [0, 1, 2]
    with pytest.raises(libstage.Timeout):
        read(m, 8, min_count=7, timeout=0.001)
    assert read(m, 8, min_count=6, linger=0.001) == [3, 4, 5, 6, 7, 8]
    m.put(9, 9)
    assert read(m, 8, linger=10 * PATIENCE, timeout=0.001) == [9]
    m.put(10, 10)
    m.finish()
    assert read(m, 8, min_count=8) == [10]
    with pytest.raises(libstage.Finished):
        read(m, 8)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_holds_nothing_while_it_waits_and_demands_its_puts(session, read):
    m = session.map("m", ["int64"], capacity=2)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(read, m, 5, min_count=5)
        until_parked(m)
        m.put(-1, 0)
        assert m.pop(-1, timeout=0) == (0,)
        m.put_batch(range(5), np.arange(5), timeout=PATIENCE)
        assert waiting.result(PATIENCE) == list(range(5))


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize(
    "count, terms, message",
    [
        (-1, {}, "-1 keys"),
        (4, {"min_count": 5}, "min_count"),
        (4, {"min_count": 0}, "min_count"),
        (2**40, {"min_count": 2**17}, "65536"),
        (4, {"linger": -1}, "linger"),
        (4, {"linger": float("nan")}, "linger"),
    ],
)
def test_bad_terms_are_refused(numbers, read, count, terms, message):
    with pytest.raises(libstage.InvalidArgument, match=message):
        read(numbers, count, **terms)


def test_named_keys_take_no_terms(numbers):
    with pytest.raises(libstage.InvalidArgument, match="not for a list of keys"):
        numbers.pop_many([1, 2], linger=1)


def test_pop_many_goes_past_the_limit_of_one_request(numbers):
    count = _core.MAX_BATCH + 10
    numbers.put_batch(None, np.arange(count))
    assert [key for key, _ in numbers.pop_many(2**40)] == list(range(count))


@pytest.mark.parametrize("form", ["list", "Ragged", "slice of a Ragged", "one by one"])
def test_columns_come_back_as_they_went(s, form):
    m = s.map("m", ["int32", "float32", "int64"], names=["tokens", "image", "label"])
    images, labels = np.arange(4000, dtype="float32").reshape(4, 10, 100), [5, 6, 7, 8]
    ragged = libstage.Ragged(np.concatenate(ROWS), np.cumsum([0, *map(len, ROWS)]))
    if form == "one by one":
        m.put_many(enumerate(zip(ROWS, images, labels, strict=True)))
    elif form == "slice of a Ragged":
        m.put_batch([0], [ragged[:1], images[:1], labels[:1]])
        m.put_batch(np.arange(1, 4, dtype="uint8"), [ragged[1:], images[1:], labels[1:]])
    else:
        columns = {"label": labels, "image": images, "tokens": ROWS if form == "list" else ragged}
        assert m.put_batch(None, columns).tolist() == [0, 1, 2, 3]
    assert m.get(2, ["label", "image"])[1].tolist() == images[2].tolist()
    with pytest.raises(libstage.InvalidArgument, match="tokens"):
        m.pop_batch(4)
    keys, batch = m.pop_batch(4, ["label", "tokens", "image"], ragged=["tokens"])
    assert (keys.dtype, keys.tolist(), batch[0].tolist()) == ("int64", [0, 1, 2, 3], labels)
    assert np.array_equal(batch["image"], images)
    assert_same_rows(batch["tokens"], ROWS)
    assert (m.size(), m.stats()["bytes"]) == (0, 0)


def test_rows_that_lie_side_by_side_are_not_copied(session):
    m, column = session.map("m", ["int64"]), session.empty((6, 1000), "int64")
    m.put_batch(None, column)
    for first in (0, 2):
        (popped,) = m.pop_batch(2)[1]
        assert popped.ctypes.data == column[first].ctypes.data and not popped.flags.writeable
    assert m.pop_many(2)[1][1][0].ctypes.data == column[5].ctypes.data


def test_a_column_that_was_gathered_keeps_none_of_its_rows(session):
    m = session.map("m", ["int64"])
    m.put_many((key, np.full(5000, key)) for key in range(8))
    (column,) = m.pop_batch(8)[1]
    until(lambda: session.pools()[0]["buffers"] <= 1)
    session.close()
    column += 1
    assert column[:, -1].tolist() == list(range(1, 9))


@pytest.mark.parametrize("size", [1, 8, 3000])
def test_strings_make_columns(s, size):
    m = s.map("m", ["string"] * 3)
    words = [b"a" * size, b"b" * size, b"", b"nul\0"]
    pairs, lists = [[word, b"x"] for word in words], [words[:n] for n in (2, 0, 4, 1)]
    m.put_batch(None, [words, pairs, lists])
    for _ in range(2):
        columns = m.pop_batch(9, ragged=[2])[1]
        assert columns[0].tolist() == words
        assert columns[1].tolist() == pairs
        assert [row.tolist() for row in columns[2]] == lists
        assert columns[2].padded(b"")[3].tolist() == [words[0], b"", b"", b""]
        m.put_batch(None, columns)


def test_strings_of_any_shape_go_row_by_row(s):
    m = s.map("m", ["string"])
    m.put_batch(None, [["a", b"", ["b", "c"]]])
    m.put_batch(None, np.array(["d", "ee"]))
    with pytest.raises(libstage.InvalidArgument, match="shape"):
        m.pop_batch(3)
    found = [values[0].tolist() for _, values in m.pop_many(9)]
    assert found == [b"a", b"", [b"b", b"c"], b"d", b"ee"]


def test_pytorchs_tensors_and_dtypes(session):
    torch = pytest.importorskip("torch")
    m = session.map("m", ["bfloat16"] * 2)
    rows = [torch.full((n,), n, dtype=torch.bfloat16) for n in (2, 900, 1)]
    stacked = torch.arange(6, dtype=torch.bfloat16).view(2, 3).T
    m.put_batch(None, [rows, stacked])
    m.put(None, [rows[0], stacked[0]])
    assert torch.equal(torch.from_dlpack(m.pop_many(1)[0][1][0]), rows[0])
    _, (ragged, dense) = m.pop_batch(3, ragged=[0])
    assert torch.equal(torch.from_dlpack(dense), stacked[[1, 2, 0]])
    assert_same_rows(map(torch.from_dlpack, ragged), [*rows[1:], rows[0]])


@pytest.mark.parametrize(
    "keys, columns, message",
    [
        ([0, 1], [[1, 2], [1]], "2 keys came with columns of 2, 1 rows"),
        ([0], [[1, 2], [1, 2]], "1 keys came"),
        (None, [[1], np.int64(1)], "scalar"),
        (None, [[1]], "1 values came for 2 fields"),
        (None, [[1, 2], [1, 0.5]], "field 1 .* 0.5"),
        (None, [[1], np.zeros(1, "int8")], "int8"),
        ([0.5], [[1], [1]], "keys"),
        ([2**63], [[1], [1]], "keys"),
        ([[0]], [[1], [1]], "keys"),
    ],
)
def test_bad_columns_store_nothing(session, keys, columns, message):
    m = session.map("m", ["int64"] * 2)
    with pytest.raises(libstage.InvalidArgument, match=message) as caught:
        m.put_batch(keys, columns)
    assert (caught.value.stored, m.entries()) == (0, [])
    assert m.put_batch([], [[], []]).tolist() == m.put_batch(None, [[], []]).tolist() == []


def test_a_put_that_fails_says_how_many_rows_it_stored(s):
    m = s.map("m", ["int64"], capacity=4)
    with pytest.raises(libstage.AlreadyExists) as twice:
        m.put_batch([0, 1, 0, 2], np.arange(4))
    with pytest.raises(libstage.Timeout) as full:
        m.put_batch(range(2, 9), np.zeros((7, 20000), "int64"), timeout=0.05)
    assert (twice.value.stored, full.value.stored, m.size()) == (2, 2, 4)


def test_a_put_that_is_cancelled_says_how_many_rows_it_stored(session):
    async def main(m):
        task = asyncio.create_task(m.put_batch(None, np.arange(5)))
        await asyncio.to_thread(until_parked, m.sync)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        return caught.value.stored

    m = session.map("m", ["int64"], capacity=3)
    assert asyncio.run(main(aio.Map(m))) == 3
    assert len(m.pop_many(9)) == 3 and not session.waits()


@pytest.mark.parametrize("count", [4, 700])
def test_a_block_ends_the_leases_that_are_still_open(s, count):
    m = s.map("m", ["int64"])
    m.put_batch(None, np.arange(count))
    with pytest.raises(libstage.LeaseEnded), m.lease_many(count) as leases:
        found = [(lease.key, lease.values, lease.deliveries) for lease in leases]
        next(iter(leases)).nack()
        m.drop(2)
    assert found == [(key, (key,), 1) for key in range(count)]
    assert m.pop_many(count) == [(0, (0,))]

    m.put_batch(range(count), np.arange(count))
    with pytest.raises(ZeroDivisionError), m.lease_many(count) as leases:
        next(iter(leases)).ack()
        raise ZeroDivisionError
    keys, _ = m.pop_batch(count, min_count=count - 1, timeout=PATIENCE)
    assert keys.tolist() == list(range(1, count))


def test_leases_that_are_dropped_are_offered_again(numbers):
    numbers.put_batch(None, np.arange(3))
    with numbers.lease_many(3)[1]:
        assert [entry["state"] for entry in numbers.entries()] == ["ready", "leased", "ready"]
    assert numbers.size() == 2


@pytest.mark.parametrize("read", READS)
def test_a_read_that_is_cancelled_as_its_keys_arrive_takes_nothing(session, read):
    async def main(m):
        for turns in range(6):
            task = asyncio.create_task(getattr(m.group("a"), read)(3, min_count=3))
            await asyncio.to_thread(until_parked, made)
            made.put_batch(range(3), np.arange(3))
            for _ in range(turns):
                await asyncio.sleep(0)
            if not task.cancel():
                return turns
            await asyncio.wait([task])
            with made.group("a").lease_many(3, min_count=3, timeout=PATIENCE) as leases:
                assert [(lease.key, lease.deliveries) for lease in leases] == [
                    (0, 1),
                    (1, 1),
                    (2, 1),
                ]
            assert len(made.group("b").pop_many(9)) == 3

    made = session.map("m", ["int64"], groups={"a": None, "b": None})
    with libstage.open(session.endpoint) as client:
        assert asyncio.run(main(aio.Map(client.map("m"))))
