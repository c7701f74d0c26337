"""Every operation on sessions and maps, and the errors that they give."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import _core
from libstage._schema import describe
from libstage.device import DeviceName
from waiting import until, until_parked


@pytest.fixture
def pairs(session):
    return session.map("pairs", ["float32", "int64"], names=["x", "y"], ordered=True)


def fill(handle, keys):
    handle.put_many((key, key * 10) for key in keys)


def plain(items):
    return [(key, int(values[0])) for key, values in items]


def test_a_key_is_complete_once_it_has_every_field(pairs):
    pairs.put(7, {"x": np.ones((2, 3), "float32")})
    assert (pairs.size(), pairs.incomplete_size()) == (0, 1)
    pairs.put(7, [np.arange(2)], indices=[1])
    assert (pairs.size(), pairs.incomplete_size()) == (1, 0)
    values = pairs.get(7)
    x, y = values
    assert values["x"] is x is values[0]
    assert (x.shape, y.tolist(), values.names) == ((2, 3), [0, 1], ("x", "y"))
    assert pickle.loads(pickle.dumps(values))["y"].tolist() == [0, 1]
    assert pairs.size() == 1


def test_fields_come_in_the_order_asked_for(pairs):
    pairs.put(1, [5, 0.5], indices=["y", "x"])
    assert pairs.get(1, [1, 0]) == (5, 0.5)
    assert pairs.pop(1, ["y"])["y"] == 5
    with pytest.raises(libstage.AlreadyPopped):
        pairs.pop(1, ["y"])
    assert pairs.popitem(["x"]) == (1, (0.5,))
    assert pairs.size() == 0


@pytest.mark.parametrize("indices", [[], [2], [-1], [0, 0], ["z"], "x"])
def test_bad_indices(pairs, indices):
    with pytest.raises(libstage.InvalidArgument):
        pairs.get(0, indices, timeout=0)


def test_bad_arguments(session, pairs):
    for call in (
        lambda: pairs.put(2**63, [1.0, 1]),
        lambda: pairs.put(0, [1.0]),
        lambda: pairs.pop_many([1, 1]),
        lambda: pairs.get(0, max_bytes=-1),
        lambda: pairs.pop(0, timeout=-1),
        lambda: pairs.pop(0, timeout=float("nan")),
        lambda: session.map("m", ["int8"], capacity=-1),
        lambda: session.map("m", ["int8"], names=["a", "b"]),
        lambda: session.map("m", ["int7"]),
        lambda: session.map("m", ["int8"] * 65),
        lambda: session.map("m", ["int8"], shapes=[(1,) * 33]),
        lambda: session.map("pairs", ["int8"]),
        lambda: session.map("pairs", capacity=3),
        lambda: session.empty((-1, -1), "int8"),
        lambda: session.empty((2**40, 2**40), "int8"),
    ):
        with pytest.raises(libstage.InvalidArgument):
            call()
    with pytest.raises(TypeError):
        pairs.pop(None)


def test_the_description_reads_back(session):
    shapes = [(None, 2), (), None]
    session.map("a/m", [np.float16, "string", bool], shapes=shapes, capacity=3, writers=2)
    found = session.map("a/m")
    assert (found.dtypes, found.shapes) == (("float16", "string", "bool"), tuple(shapes))
    assert (found.capacity, found.writers, found.ordered) == (3, 2, False)
    assert DeviceName("/cpu:0").is_specification(found.device)
    with pytest.raises(ValueError, match="shape"):
        found.put(0, [np.zeros((2, 3), "float16")], [0])


def test_options_are_checked_by_name(session):
    with pytest.raises(TypeError, match="capcity"):
        session.map("m", ["int64"], capcity=1)
    with pytest.raises(libstage.InvalidArgument, match="writers is out of range"):
        session.map("m", ["int64"], writers=1 << 32)
    with pytest.raises(libstage.InvalidArgument, match="needs its dtypes"):
        session.map("m", soft_placement=True)


def test_an_option_follows_its_row_in_the_table(session, monkeypatch):
    kinds = {"pause" if name == "capacity" else name: kind for name, kind, _ in _core.map_options()}
    monkeypatch.setattr("libstage._options._KINDS", {**kinds, "pause": _core.OPTION_TIME})
    for seconds, nanoseconds in [(1.5, 1_500_000_000), (1e-12, 1), (None, 0)]:
        description = describe(["int64"], pause=seconds)
        assert description.options[list(kinds).index("pause")] == nanoseconds
        assert libstage.Map(session, "m", description).pause == (nanoseconds / 1e9 or None)
    for seconds in -1, float("nan"), float("inf"):
        with pytest.raises(libstage.InvalidArgument, match="pause is out of range"):
            describe(["int64"], pause=seconds)


def test_iteration_ends_with_the_stream(session, numbers):
    assert [numbers.put(None, n) for n in (5, 6)] == [0, 1]
    numbers.finish()
    assert plain(numbers) == [(0, 5), (1, 6)]
    with pytest.raises(EOFError):
        numbers.put(9, 9)
    numbers.reset()
    fill(numbers, [3, 1, 2, 5])
    numbers.finish()
    assert plain(numbers.items(start=1)) == [(1, 10), (2, 20), (3, 30)]
    numbers.clear()
    assert numbers.size() == 0


def test_errors_are_the_fitting_built_ins(session, numbers):
    with pytest.raises(TimeoutError) as caught:
        numbers.pop(1, timeout=0.01)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    numbers.put(1, 1)
    with pytest.raises(libstage.AlreadyExists):
        numbers.put(1, 1)
    numbers.abort("out of \udc80 coffee")
    with pytest.raises(libstage.Aborted, match="out of .* coffee"):
        numbers.get(1)
    session.remove("numbers")
    with pytest.raises(libstage.Removed):
        numbers.size()
    with pytest.raises(libstage.NotFound):
        session.map("numbers")
    with pytest.raises(ConnectionError):
        libstage.open(session.endpoint + "-absent")
    with pytest.raises(libstage.TooLarge):
        session.map("small", ["uint8"], memory_limit=4).put(0, b"12345")


def test_containers(session):
    for name in ("a/1", "a/2", "b/1"):
        session.map(name, ["int8"])
    assert session.remove_container("a") == 2
    assert [entry["name"] for entry in session.maps()] == ["b/1"]


def test_waiting_for_a_server_and_a_map(tmp_path):
    def connect():
        with libstage.open(tmp_path / "s", wait=True) as client:
            return client.map("late", wait=True).dtypes

    with ThreadPoolExecutor() as threads:
        found = threads.submit(connect)
        with libstage.open(tmp_path / "s", listen=True) as host:
            until(host.waits)
            host.map("late", ["int8"])
            assert found.result() == ("int8",)
            with pytest.raises(libstage.Timeout):
                host.map("never", wait=True, timeout=0.01)


def test_waiting_for_pool_memory():
    with libstage.open(pool_limit=8 << 20) as session, ThreadPoolExecutor() as threads:
        first = session.empty(6 << 20, "uint8")
        with pytest.raises(MemoryError, match=str(os.getpid())):
            session.empty(6 << 20, "uint8")
        second = threads.submit(session.empty, 6 << 20, "uint8", wait=True)
        until(session.waits)
        del first
        assert second.result().size == 6 << 20


def test_a_lease_is_acknowledged_only_on_a_clean_exit(numbers):
    numbers.put(4, 40)
    with pytest.raises(ZeroDivisionError), numbers.lease() as (key, values):
        assert (key, values) == (4, (40,))
        raise ZeroDivisionError
    with numbers.lease(4) as lease:
        assert lease.deliveries == 2
    assert numbers.size() == 0
    with pytest.raises(libstage.LeaseEnded):
        lease.nack()


def test_batches_larger_than_a_ring(session):
    queue = session.map("queue", ["int64"], capacity=5)
    with ThreadPoolExecutor() as threads:
        keys = threads.submit(queue.put_many, ((None, np.full(60, n)) for n in range(2000)))
        items = queue.pop_many(range(1000))
        while len(items) < 2000:
            items += queue.pop_many(300)
    assert [key for key, _ in items] == keys.result() == list(range(2000))
    assert all(values[0][59] == key for key, values in items)


def test_a_failed_put_many_says_what_it_stored(session):
    two = session.map("two", ["int64"], capacity=2)
    with pytest.raises(libstage.Timeout) as caught:
        two.put_many([(5, 0), (6, 0), (7, 0)], timeout=0)
    assert caught.value.partial == [(0, 5), (1, 6)]
    two.clear()
    with pytest.raises(libstage.DTypeError) as caught:
        two.put_many([(1, 0), (2, 0), (3, 0), (4, 0.5)])
    assert caught.value.partial == [(0, 1), (1, 2)]
    assert (two.size(), two.stats()["parked_puts"]) == (2, 0)


def test_a_failed_pop_many_hands_over_what_it_took(numbers):
    fill(numbers, range(5))
    with pytest.raises(libstage.Timeout) as caught:
        numbers.pop_many([0, 9, 1], timeout=0.01)
    assert plain(caught.value.partial) == [(0, 0), (1, 10)]
    numbers.finish()
    assert plain(numbers.pop_many(1) + numbers.pop_many(500)) == [(2, 20), (3, 30), (4, 40)]
    with pytest.raises(libstage.Finished):
        numbers.pop_many(500)


def test_a_slow_source_of_puts_is_seen_as_it_goes(numbers):
    def items():
        for key in range(3):
            assert numbers.size() == key
            yield key, key

    assert numbers.put_many(items()) == [0, 1, 2]


@pytest.mark.parametrize("bound", [{"capacity": 1}, {"memory_limit": 1 << 20}])
def test_a_full_map_holds_up_put_many_before_it_fills_the_pool(session, bound):
    with pytest.raises(libstage.Timeout):
        one = session.map("one", ["uint8"], **bound)
        one.put_many([(None, np.zeros(1 << 20, "uint8"))] * 100, timeout=0.05)
    assert session.pools()[0]["peak"] < 8 << 20


@pytest.mark.parametrize("count", [129, 20_000])
def test_a_pop_many_of_any_size_demands_all_its_keys(session, count):
    small = session.map("small", ["int64"], capacity=8)
    with libstage.open(session.endpoint) as client, ThreadPoolExecutor() as threads:
        items = threads.submit(client.map("small").pop_many, range(count), timeout=60)
        small.put_many(((key, np.array(key)) for key in reversed(range(count))), timeout=60)
        assert plain(items.result()) == [(key, key) for key in range(count)]


def test_put_many_goes_further_for_a_reader_that_wants_a_later_key(session):
    two = session.map("two", ["uint8"], capacity=2)
    with ThreadPoolExecutor() as threads:
        read = threads.submit(lambda: [two.pop(key, timeout=60)[0][0] for key in range(8)])
        two.put_many((key, np.full(1 << 20, key, "uint8")) for key in reversed(range(8)))
        assert read.result() == list(range(8))


def test_membership_takes_nothing(pairs):
    pairs.put(1, [0.5, 1])
    pairs.put(2, {"x": 0.5})
    pairs.finish()
    keys = [1, np.int8(1), 2, 3, 2**64, "x", None]
    assert [key in pairs for key in keys] == [True, True] + [False] * 5
    with pytest.raises(TypeError, match="key in m"):
        assert 1 in pairs.items()
    with pairs.lease():
        assert 1 in pairs
    assert 1 not in pairs


def test_a_stream_survives_a_timeout(numbers):
    items = numbers.items(3, timeout=0)
    with pytest.raises(libstage.Timeout):
        next(items)
    fill(numbers, [3])
    assert next(items) == (3, (30,))


def test_max_bytes_takes_nothing(numbers):
    numbers.put(0, np.arange(4))
    for read in (numbers.get, numbers.pop, numbers.lease):
        with pytest.raises(libstage.TooLarge):
            read(0, max_bytes=31)
    assert numbers.popitem(max_bytes=32)[0] == 0


def test_a_put_waits_for_pool_memory():
    with libstage.open(pool_limit=8 << 20) as session, ThreadPoolExecutor() as threads:
        handle, value = session.map("m", ["uint8"]), np.ones(6 << 20, "uint8")
        handle.put(0, value)
        with pytest.raises(libstage.OutOfMemory):
            handle.put(1, value)
        with pytest.raises(libstage.Timeout):
            handle.put(1, value, wait=True, timeout=0.01)
        second = threads.submit(handle.put, None, value, wait=True, timeout=60)
        until(session.waits)
        handle.pop(0)
        assert handle.pop(second.result())[0].all()


def test_statistics_of_a_pipeline(session):
    groups = {"score": ["x"], "train": None}
    samples = session.map("samples", ["int64"] * 2, names=["x", "y"], groups=groups)
    for key in range(4):
        samples.put(key, {"x": key})
    samples.drop(3)
    samples.drop(below=2)
    with samples.group("score").lease():
        stats, (score, train) = samples.stats(), session.groups()
    assert (stats["dropped"], stats["dropped_below"], stats["expired"]) == (1, 2, 0)
    assert (stats["oldest_lease"]["key"], stats["oldest_lease"]["pid"]) == (2, os.getpid())
    assert (stats["oldest_incomplete"]["key"], stats["oldest_incomplete"]["missing"]) == (2, 0b10)
    assert (score["map"], score["name"], score["leased_keys"]) == ("samples", "score", 1)
    assert (train["incomplete_keys"], train["ready_keys"]) == (1, 0)
    assert samples.stats()["oldest_lease"] is None


def test_statistics(session, numbers):
    fill(numbers, range(3))
    numbers.get(0)
    with ThreadPoolExecutor() as threads:
        threads.submit(numbers.pop, -8)
        until_parked(numbers)
        waits = session.waits()
        numbers.finish()
    assert [(wait["map"], wait["key"]) for wait in waits] == [("numbers", -8)]
    stats = numbers.stats()
    assert (stats["puts"], stats["gets"], stats["bytes"], stats["finished"]) == (3, 1, 24, True)
    assert sum(stats["read_waits"]["buckets"]) == 1
    assert (session.stats()["pid"], session.stats()["maps"]) == (os.getpid(), 1)
    assert {ring["pid"] for ring in session.rings()} == {os.getpid()}
    assert session.pools()[0]["device"] == session.devices()[0]["name"] == numbers.device
    assert {holder["map"]: holder["bytes"] for holder in session.holders()}["numbers"] == 24
