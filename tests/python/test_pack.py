"""Session.pack() and unpack()."""

import asyncio
import collections
import os
import random
import struct

import numpy as np
import pytest

import libstage
from libstage import _dtypes, _pack, aio

TREE = {
    "numbers": [0, -1, 127, 128, -(2**130), 1.5, float("inf"), 2 - 3j, True, False, None],
    "text": ("", "naïve \0 \ud800", b"\xff\0"),
    7: {(1, "a"): [], None: {}, 2.5: ()},
    "arrays": [
        np.arange(12, dtype="int16").reshape(3, 4).T,
        np.array(2.5, "float32"),
        np.empty((0, 3), "uint64"),
        np.array([True, False]),
        np.float64(3),
    ],
    "ordered": collections.OrderedDict(b=1, a=np.ones(70, "complex64")),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert found == expected


def forge(index, nodes, arrays=b""):
    """Lay out a packed value as the manual says."""
    start = -(-(24 + len(index)) // 64) * 64
    head = struct.pack("<8sQII", b"STGPACK1", start + len(arrays), len(index), nodes) + index
    return head.ljust(start, b"\0") + arrays


def node(tag, count):
    return tag + struct.pack("<I", count)


def array_node(shape, offset=0, dtype="int32", framework=b"n"):
    code = _dtypes.BY_NAME[dtype].code
    return b"a" + struct.pack(f"<cBBQ{len(shape)}Q", framework, code, len(shape), offset, *shape)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def test_a_tree_crosses_a_map_as_aligned_views(session):
    m = session.map("trees", ["uint8"])
    packed = session.pack(TREE)
    (found,) = m.get(m.put(None, packed))
    tree = libstage.unpack(found)
    assert_same(tree, TREE)
    for array in tree["arrays"][0], tree["ordered"]["a"]:
        assert np.shares_memory(array, packed) and array.ctypes.data % 64 == 0
        assert not array.flags.writeable


@pytest.mark.parametrize("shift", [0, 1, 8])
def test_bytes_from_anywhere_give_aligned_arrays(session, shift):
    tree = libstage.unpack(memoryview(bytes(shift) + session.pack(TREE).tobytes())[shift:])
    assert_same(tree, TREE)
    assert tree["ordered"]["a"].ctypes.data % 64 == 0


def test_the_format_is_the_manuals_and_has_nothing_that_the_pool_held(session):
    session.empty(128, "uint8")[:] = 0xEE
    index = node(b"d", 1) + node(b"s", 1) + b"x" + array_node([2])
    expected = forge(index, 3, struct.pack("<2i", 5, 6).ljust(64, b"\0"))
    assert session.pack({"x": np.array([5, 6], ">i4")}).tobytes() == expected


def test_asyncio_packs_the_same_bytes(session):
    tree = [TREE, np.arange(1 << 18)]
    packed = asyncio.run(aio.Session(session).pack(tree))
    assert packed.tobytes() == session.pack(tree).tobytes()
    assert_same(libstage.unpack(packed), tree)


def test_a_state_dict_loads_with_its_metadata_and_tied_weights_are_written_once(session):
    torch = pytest.importorskip("torch")

    def model():
        layers = torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 64)
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers).to(torch.bfloat16)

    state, other = model().state_dict(), model()
    packed = session.pack(state)
    assert packed.size < 2 * state["0.weight"].nbytes
    packed.flags.writeable = False
    found = libstage.unpack(packed)
    assert found._metadata == state._metadata
    assert found["0.weight"].data_ptr() - packed.ctypes.data in range(0, packed.size, 64)
    other.load_state_dict(found)
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)


def test_each_array_is_of_the_framework_that_it_came_from(session):
    torch, tf = pytest.importorskip("torch"), pytest.importorskip("tensorflow")
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    ours = session.empty(2, "bfloat16")
    ours.bits()[:] = 7
    tensors = [
        torch.ones(2, 3, requires_grad=True).T,
        torch.tensor(1j).conj(),
        torch.ones(0, 2, dtype=torch.bool),
        torch.ones(3).to(torch.float8_e4m3fn),
    ]
    tree = tensors, tf.constant([[1.5, 2]], tf.bfloat16), np.ones(2, bfloat16), ours
    found = libstage.unpack(session.pack(tree))
    torch.testing.assert_close(found[0], tensors, rtol=0, atol=0)
    assert isinstance(found[1], tf.Tensor) and found[1].dtype == tf.bfloat16
    assert found[1].numpy().tolist() == [[1.5, 2]]
    assert_same(found[2], tree[2])
    assert (found[3].dtype, found[3].bits().tolist()) == ("bfloat16", [7, 7])


@pytest.mark.parametrize(
    "tree, message",
    [
        ({"a": [1, {2}]}, r"tree\['a'\]\[1\]: set is not"),
        ({frozenset(): 1}, "frozenset is not a type that a key"),
        ([np.array(["a"])], "list of them"),
        ([np.array([None])], "not one of the dtypes"),
        ([np.ma.masked_array([1], [True])], "masked"),
    ],
)
def test_what_cannot_be_packed_is_named(session, tree, message):
    with pytest.raises(libstage.InvalidArgument, match=message):
        session.pack(tree)


def test_the_limits_are_the_same_both_ways(session):
    assert libstage.unpack(session.pack(nested(64))) == nested(64)
    loop = []
    loop.append(loop)
    for tree in nested(65), loop, [None] * _pack.MAX_NODES:
        with pytest.raises(libstage.TooLarge):
            session.pack(tree)
    colliding = b"".join(
        node(b"i", 16) + (n * (2**61 - 1)).to_bytes(16, "little") + b"N" for n in range(65)
    )
    for forged in (
        forge(node(b"l", 1) * 65 + b"N", 66),
        forge(node(b"l", 1) * 100_000, 100_001),
        forge(b"N", _pack.MAX_NODES + 1),
        forge(node(b"d", 65) + colliding, 131),
    ):
        with pytest.raises(libstage.TooLarge):
            libstage.unpack(forged)


@pytest.mark.parametrize(
    "forged, message",
    [
        (b"", "not what pack"),
        (b"\x80\x04" + bytes(62), "not what pack"),
        (forge(b"N", 1)[:-1], "has 63 bytes, and its header says 64"),
        (forge(b"NN", 1), "goes on after"),
        (forge(node(b"l", 2**32 - 1), 5), "more nodes"),
        (forge(node(b"b", 2**32 - 1), 1), "ends in the middle"),
        (forge(node(b"s", 1) + b"\xff", 1), "not UTF-8"),
        (forge(node(b"d", 2) + b"TNTN", 5), "key twice"),
        (forge(node(b"d", 1) + node(b"l", 0) + b"N", 3), "list is not a type that a key"),
        (forge(array_node([17]), 1, bytes(64)), "past the end"),
        (forge(array_node([1], offset=4), 1, bytes(64)), "misaligned"),
        (forge(array_node([0, 2**40, 2**40]), 1), "impossible shape"),
        (forge(array_node([0], dtype="string"), 1), "unknown framework or dtype"),
        (forge(array_node([0], framework=b"x"), 1), "unknown framework or dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(forged, message):
    with pytest.raises(libstage.InvalidArgument, match=message):
        libstage.unpack(forged)


def test_fuzzed_bytes_are_refused_or_give_a_tree_that_packs_again(session):
    rng = random.Random(int(os.environ.get("STAGE_TEST_SEED", "1"), 0))
    sound = session.pack(TREE).tobytes()
    _, _, index_size, nodes = struct.unpack_from("<8sQII", sound)
    index, arrays = sound[24 : 24 + index_size], sound[-(-(24 + index_size) // 64) * 64 :]
    outcomes = collections.Counter()
    for _ in range(int(os.environ.get("STAGE_FUZZ_ROUNDS", "5000"))):
        changed = bytearray(index)
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(changed)), rng.randrange(len(index))
            piece = rng.choice([rng.randbytes(1), b"\xff", b"\0", index[source : source + 9]])
            changed[at : at + rng.choice([len(piece)] * 4 + [0, 5])] = piece
        forged = bytearray(forge(bytes(changed), nodes, arrays))
        if rng.random() < 0.1:
            forged[rng.randrange(24)] = rng.randrange(256)
        try:
            tree = libstage.unpack(forged)
        except libstage.InvalidArgument:
            outcomes["refused"] += 1
        else:
            outcomes["unpacked"] += 1
            libstage.unpack(session.pack(tree))
    assert min(outcomes["refused"], outcomes["unpacked"]) > 100
