"""What programs that were written for 0.1.0 rely on."""

import asyncio
import errno
import pickle

import pytest

import libstage
from libstage import _core, aio
from waiting import PATIENCE

# As 0.1.0 wrote it, but for the endpoint.
PICKLED_MAP = (
    "clibstage._map\nMap\np0\n(clibstage._session\nSession\np1\n(V{}\np2\n(I0\nNNI0\ntp3\ntp4\n"
    "Rp5\nVm\np6\n(((Va\np7\nI5\n(I-1\nI2\ntp8\ntp9\n(NI6\nNtp10\ntp11\nI1\nI3\nI4096\nI2\n"
    "V/job:localhost/replica:0/task:0/device:CPU:0\np12\ntp13\ntp14\nRp15\n."
)


def test_a_pickled_map(session):
    options = {"ordered": True, "capacity": 3, "memory_limit": 4096, "writers": 2}
    fields = {"names": ["a", None], "shapes": [(None, 2), None]}
    made = session.map("m", ["int64", "uint8"], **fields, **options)
    m = pickle.loads(PICKLED_MAP.format(session.endpoint).encode())
    assert {name: getattr(m, name) for name in options} == options
    m.put(1, ([[1, 2]], b"x"))
    assert made.pop(1)["a"].tolist() == [[1, 2]]


@pytest.mark.parametrize("end", ["ack", "nack", "with"])
def test_ending_an_awaited_lease_too_late_raises(session, numbers, monkeypatch, end):
    monkeypatch.setattr(_core, "MOMENT", PATIENCE * 10**9)

    async def main():
        async with await aio.open(session.endpoint) as client:
            lease = await (await client.map("numbers")).lease()
            numbers.clear()
            with pytest.raises(libstage.LeaseEnded), lease:
                end == "with" or getattr(lease, end)()

    numbers.put(0, 0)
    asyncio.run(main())


def test_looking_for_a_key_on_a_server_that_cannot_say(session, monkeypatch):
    m = session.map("m", ["uint8", "uint8"])
    m.put_many([(0, (b"", b"")), (1, (b"ab", b"c")), (2, (b"a", b"b"))])
    m.put(3, [b"a"], [0])
    m.pop(2, [0])
    handle = m._open().handle

    class OldHandle:
        read = handle.read

        def contains(self, key):
            raise libstage._errors.from_errno(errno.EOPNOTSUPP, "too old", 0)

    with monkeypatch.context() as patch:
        patch.setattr(m._open(), "handle", OldHandle())
        assert [key in m for key in range(5)] == [True, True, True, False, False]
        handle.control(_core.OP_FINISH)
        assert 4 not in m
    assert m.size() == 3
