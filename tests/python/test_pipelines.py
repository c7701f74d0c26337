"""Groups, keys that leave unread, the newest value and lease terms."""

import asyncio
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import libstage
from libstage import aio
from waiting import PATIENCE, until, until_parked

GROUPS = {"score": ["prompt", "response"], "train": None}
NAMES = ["prompt", "response", "reward"]


def test_the_options_are_part_of_the_description(session):
    options = {"ttl": 2.0, "join_timeout": 0.5, "lease_timeout": 30.0, "max_deliveries": 3}
    options.update(capacity=4, overflow="drop_oldest")
    session.map("m", ["int32"] * 3, names=NAMES, groups=GROUPS, **options)
    found = pickle.loads(pickle.dumps(session.map("m")))
    assert {name: getattr(found, name) for name in options} == options
    assert found.groups == {"score": ("prompt", "response"), "train": tuple(NAMES)}
    assert found.size() == 0
    session.map("m", ["int32"] * 3, names=NAMES, groups=found.groups, **options)
    with pytest.raises(libstage.InvalidArgument, match="group"):
        session.map("m", ["int32"] * 3, names=NAMES, groups={"train": None}, **options)
    plain = session.map("plain", ["int32"])
    assert (plain.groups, plain.ttl, plain.overflow, plain.max_deliveries) == ({}, None, "wait", 0)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"groups": ["a"]}, "groups is a dictionary"),
        ({"groups": {"a": ["z"]}}, "group \"a\": the map has no field 'z'"),
        ({"groups": {"a": []}}, "at least one field"),
        ({"groups": {"": None}}, "name"),
        ({"groups": {"a" * 64: None}}, "63"),
        ({"groups": dict.fromkeys(map(str, range(33)))}, "32"),
        ({"overflow": "drop_newest", "capacity": 1}, "one of .*drop_oldest"),
        ({"overflow": "drop_oldest"}, "needs a capacity"),
        ({"ttl": -1}, "ttl is out of range"),
    ],
)
def test_bad_options_are_refused_with_the_reason(session, options, message):
    with pytest.raises(libstage.InvalidArgument, match=message):
        session.map("m", ["int32"], **options)


def scored(s, **options):
    return s.map("samples", ["int32"] * 3, names=NAMES, groups=GROUPS, **options)


def assert_empty(m):
    assert (m.entries(), m.stats()["bytes"]) == ([], 0)


def test_each_group_is_offered_each_key_once_its_fields_are_there(s):
    m = scored(s)
    score, train = m.group("score"), m.group("train")
    m.put(5, {"prompt": 1})
    with pytest.raises(libstage.Timeout):
        score.lease(timeout=0)
    m.put(5, {"response": np.arange(1000, dtype="int32")})
    assert (score.size(), train.size()) == (1, 0)
    assert score.get(5, ["response", "prompt"])[1] == 1
    with score.lease() as lease:
        assert (lease.key, lease.values.names) == (5, ("prompt", "response"))
        lease.ack({"reward": np.full(2000, 7, "int32")})
    with pytest.raises(libstage.AlreadyPopped):
        score.pop(5)
    with pytest.raises(libstage.InvalidArgument, match=r"score.*train"):
        m.popitem()
    assert m.get(5)["reward"][-1] == 7
    key, values = train.popitem()
    assert (key, values["prompt"], values["response"][-1], values["reward"][-1]) == (5, 1, 999, 7)
    assert_empty(m)
    m.finish()
    with pytest.raises(libstage.Finished):
        score.popitem()


def test_fields_that_an_ack_cannot_add_leave_the_lease_open(s):
    m = scored(s)
    m.put(0, {"prompt": 1, "response": 2})
    with m.group("score").lease() as lease:
        with pytest.raises(libstage.AlreadyExists):
            lease.ack({"prompt": 3})
        with pytest.raises(libstage.DTypeError):
            lease.ack({"reward": 0.5})
        with pytest.raises(libstage.InvalidArgument, match="dictionary"):
            lease.ack([3])
        assert m.entries()[0]["state"] == "leased"
        lease.ack({"reward": 3})
        with pytest.raises(libstage.LeaseEnded):
            lease.ack({"reward": 4})
    assert m.group("train").pop(0) == (1, 2, 3)


@pytest.mark.parametrize("block", ["async with", "with"])
@pytest.mark.parametrize("field", ["reward", "prompt"])
def test_an_ack_with_fields_need_not_be_awaited(session, block, field):
    async def main(score):
        if block == "with":
            with await score.lease() as lease:
                lease.ack({field: 3})
        else:
            async with await score.lease() as lease:
                lease.ack({field: 3})

    async def refused(score):
        logged = []
        asyncio.get_running_loop().set_exception_handler(lambda _, it: logged.append(it))
        try:
            await main(score)
        except libstage.Error as error:
            logged.append({"exception": error})
        async with await score.lease(timeout=PATIENCE) as again:
            assert again.deliveries == 2
        assert [type(it["exception"]) for it in logged] == [libstage.AlreadyExists]

    m = scored(session)
    m.put(0, {"prompt": 1, "response": 2})
    with libstage.open(session.endpoint) as client:
        score = aio.Map(client.map("samples")).group("score")
        asyncio.run(main(score) if field == "reward" else refused(score))
        assert field == "prompt" or m.group("train").pop(0, timeout=PATIENCE) == (1, 2, 3)


def test_a_name_that_is_no_group_is_refused_with_those_that_are(session, numbers):
    with pytest.raises(libstage.InvalidArgument, match="only 'score', 'train'"):
        scored(session).group("scorer")
    with pytest.raises(libstage.InvalidArgument, match="it has none"):
        numbers.group("")
    with pytest.raises(libstage.InvalidArgument, match="max_deliveries"):
        numbers.dead.size()
    assert not hasattr(numbers, "dead")


@pytest.mark.parametrize("call", ["clear", "reset"])
def test_only_the_plain_handle_drops_all_keys(s, call):
    m = s.map("m", ["int64"], groups={"a": None}, max_deliveries=1)
    m.put(0, 0)
    for part in m.group("a"), m.dead:
        with pytest.raises(libstage.InvalidArgument, match="plain handle"):
            getattr(part, call)()
    assert m.size() == 1
    getattr(m, call)()
    assert m.size() == 0


@pytest.mark.parametrize("name", ["ttl", "join_timeout", "lease_timeout"])
def test_a_time_is_some_seconds(session, name):
    with pytest.raises(libstage.InvalidArgument, match=f"{name} is above 0, or None"):
        session.map("m", ["int64"] * 2, **{name: 0})
    with pytest.raises(TypeError, match=f"{name} is a number of seconds, not '2s'"):
        session.map("m", ["int64"] * 2, **{name: "2s"})


def test_common_slips_are_named(session):
    for field in "x", 0:
        with pytest.raises(libstage.InvalidArgument, match='group "a" needs a list'):
            session.map("m", ["int64"], names=["x"], groups={"a": field})
    m = session.map("m", ["int64"], lease_timeout=60)
    with pytest.raises(libstage.DTypeError, match="the value is None"):
        m.put(3, [None])
    m.put(3, 0)
    lease = m.lease()
    assert repr(lease) == "<libstage.Lease of key 3, delivery 1>"
    m.drop(3)
    with pytest.raises(libstage.LeaseEnded, match="lease_timeout, a drop"):
        lease.ack()


def test_a_groups_handle_closes_alone_or_with_its_map(session):
    m = scored(session)
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(m.group(name).popitem) for name in GROUPS]
        until_parked(m, 2)
        m.group("score").close()
        assert isinstance(waits[0].exception(PATIENCE), libstage.Closed)
        m.put(0, {"prompt": 1, "response": 2})
        lease = m.group("score").lease()
        m.close()
        assert isinstance(waits[1].exception(PATIENCE), libstage.Closed)
    lease.ack({"reward": 3})
    assert scored(session).group("train").pop(0) == (1, 2, 3)


def test_a_groups_read_comes_after_the_puts_that_its_map_has_posted(s):
    m = scored(s, posted=True)
    for key in range(50):
        m.put(key, [1, 2, 3])
        assert m.group("train").pop_batch(9, timeout=0)[0].tolist() == [key]


def score_one(score):
    with score.lease() as lease:
        lease.ack({"reward": sum(lease.values)})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_groups_handle_goes_to_another_process(session, method):
    m = scored(session)
    m.put(0, {"prompt": 1, "response": 2})
    child = multiprocessing.get_context(method).Process(target=score_one, args=[m.group("score")])
    child.start()
    assert m.group("train").pop(0, timeout=PATIENCE) == (1, 2, 3)
    child.join()


def test_dropping_voids_leases_and_a_floor_makes_keys_stale(s):
    m = s.map("m", ["int32"] * 2)
    m.put_many((key, [key, key]) for key in range(-1, 4))
    m.put(4, 4, [0])
    assert (m.drop(4), m.drop(4)) == (True, False)
    with pytest.raises(libstage.LeaseEnded), m.lease(0):
        assert m.drop(below=2) == 3
    for late in (lambda: m.put(1, [1, 1]), lambda: m.get(-5), lambda: m.put_batch([0], [[1], [1]])):
        with pytest.raises(libstage.Stale):
            late()
    assert [entry["key"] for entry in m.entries()] == [2, 3]
    for bad in ({}, {"key": 2, "below": 3}, {"key": 2**63}):
        with pytest.raises(libstage.InvalidArgument):
            m.drop(**bad)


def test_keys_expire(s):
    m = s.map("m", ["int32"], ttl=0.01)
    m.put(0, 0)
    until(lambda: not m.size())
    assert_empty(m)


def test_a_field_that_never_came_is_none(s):
    m = s.map("m", ["uint8", "string", "bfloat16"], join_timeout=0.001)
    for key in range(3):
        m.put(key, 9, [0])
    assert m.get(0, [2, 0]) == (None, 9)
    with m.lease(1) as lease:
        assert lease.values == (9, None, None)
    assert m.pop_many(2, min_count=2) == [(0, (9, None, None)), (2, (9, None, None))]


def test_the_latest_key_stays_and_older_ones_are_pushed_out(s):
    m = s.map("m", ["int32"], capacity=2, overflow="drop_oldest")
    m.put_many((key, key) for key in range(-5, 0))
    assert m.latest() == m.latest(-2) == (-1, (-1,)) and m.size() == 2
    with pytest.raises(libstage.Timeout):
        m.latest(after=-1, timeout=0.001)
    m.finish()
    with pytest.raises(libstage.Finished):
        m.latest(after=-1)


def test_a_lease_that_times_out_is_void(s):
    m = s.map("m", ["int32"], lease_timeout=0.01)
    m.put(0, 0)
    with m.lease() as first:
        second = m.lease(timeout=PATIENCE)
        assert second.deliveries == 2
        with pytest.raises(libstage.LeaseEnded):
            first.renew()  # and then the block has nothing to ack


def test_a_lease_is_renewed_and_a_nack_holds_its_key_back(s):
    m = s.map("m", ["int32"], lease_timeout=PATIENCE)
    m.put_many([(0, 0), (1, 1)])
    with m.lease() as lease:
        lease.renew()
        with pytest.raises(libstage.InvalidArgument, match="delay"):
            lease.nack(delay=-1)
        lease.nack(delay=PATIENCE)
    assert [entry["state"] for entry in m.entries()] == ["delayed", "ready"]
    m.lease().nack(delay=0.001)
    assert m.popitem(timeout=PATIENCE) == (1, (1,))


def test_a_key_that_keeps_failing_is_leased_alone_and_then_set_aside(s):
    m, batches = s.map("m", ["int32"], max_deliveries=2), []
    m.put_batch(range(4), [[0, -1, 2, 3]])
    while m.size():
        try:
            with m.lease_many(8) as leases:
                batches.append([lease.key for lease in leases])
                if any(lease.values[0] < 0 for lease in leases):
                    raise ArithmeticError
        except ArithmeticError:
            pass
    assert batches == [[0, 1, 2, 3], [0], [1], [2], [3]]
    assert (m.dead.size(), m.dead.get(1)) == (1, (-1,))
    assert [entry["deliveries"] for entry in m.dead.entries()] == [2]
    assert m.dead.popitem() == (1, (-1,))
    assert_empty(m)


def test_entries_name_what_each_key_has_and_who_holds_it(s):
    m = scored(s)
    m.put_batch(range(600), {"prompt": np.zeros((600, 2), "int32")})
    m.put(1, {"response": 0})
    with m.group("score").lease():
        entries = m.entries()
    assert [entry["key"] for entry in entries] == list(range(600))
    first, second = entries[:2]
    assert (first["state"], first["fields"], first["bytes"]) == ("incomplete", ("prompt",), 8)
    assert (first["groups"], first["pid"]) == (("score", "train"), 0)
    assert (second["state"], second["deliveries"]) == ("leased", 1)
    assert second["pid"] == os.getpid() or second["host"]
    assert m.group("score").entries()[1]["state"] == "taken"
