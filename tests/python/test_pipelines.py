"""Groups, keys that leave unread, the newest value and lease terms."""

import pickle

import pytest

import libstage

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
