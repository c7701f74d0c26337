"""Any tensor that PyTorch's loader can carry arrives with the same properties, at no more cost."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

from libstage.torch import DataLoader, _packing
from torch_datasets import Tagged, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLE = torch.arange(1 << 20, dtype=torch.float32).view(1024, 1024)


class Wrapper(torch.Tensor):
    """Has no storage of its own, as DTensor has none."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(getattr(each, "inner", each) for each in args), **kwargs or {})


class Weight(torch.nn.Parameter):
    pass


def labelled(tensor):
    tagged = tensor.as_subclass(Tagged)
    tagged.label = "cat"
    return tagged


def first_batch(kind, make):
    return next(iter(kind([0], num_workers=1, collate_fn=lambda _: make())))


def small_views():
    row, offsets = TABLE[3], torch.tensor([0, 1, 3])
    return {
        "subclass": labelled(TABLE[5:7]),
        "parameter": torch.nn.Parameter(row),
        "frozen parameter": torch.nn.Parameter(row, requires_grad=False),
        "parameter's subclass": Weight(row),
        "leaf": row.detach().requires_grad_(),
        "broadcast": row.expand(4096, -1),
        "broadcast column": TABLE[:, 7].expand(4096, -1),
        "every other": row[::2],
        "windows": row.unfold(0, 16, 1),
        "column": TABLE[:, 7],
        "nothing": TABLE[9:9],
        "wrapper": Wrapper(row),
        "sparse": torch.sparse_coo_tensor(torch.arange(1024)[None], row),
        "compressed": torch.sparse_csr_tensor(offsets, torch.tensor([0, 0, 1]), row[:3]),
        "jagged": torch.nested.nested_tensor_from_jagged(TABLE[:3], offsets),
    }


def elements(tensor):
    if isinstance(tensor, Wrapper):
        return tensor.inner
    if tensor.layout != torch.strided:
        return tensor._values() if tensor.is_sparse else tensor.values()
    return tensor


def properties(tensor):
    flags = tensor.requires_grad, tensor.is_leaf, tensor._is_view()
    return type(tensor), tensor.dtype, tensor.layout, flags, getattr(tensor, "label", None)


def test_a_small_view_leaves_its_storage_behind():
    ours, theirs = (first_batch(kind, small_views) for kind in (DataLoader, data.DataLoader))
    for name, expected in theirs.items():
        found = elements(ours[name])
        assert properties(ours[name]) == properties(expected), name
        assert torch.equal(found, elements(expected)), name
        assert found.untyped_storage().nbytes() <= 3 * TABLE[0].nbytes, name
        assert "column" in name or found.stride() == elements(expected).stride(), name


def test_views_of_one_tensor_still_share_it():
    def shifted():
        tokens = torch.arange(8000).view(4, -1)
        return tokens[:, :-1], tokens[:, 1:], tokens

    inputs, targets, tokens = first_batch(DataLoader, shifted)
    tokens += 1
    assert (inputs[0, 0], targets[0, 0], targets.storage_offset()) == (1, 2, 1)


@pytest.mark.parametrize("size", [16, 16000])
def test_a_storage_is_shared_whichever_view_comes_first(size):
    def views():
        whole = torch.zeros(size)
        later = (
            whole.view(torch.uint8)[1:],
            whole.untyped_storage(),
            whole.detach().requires_grad_(),
        )
        return whole[1:], *later

    first, as_bytes, storage, leaf = first_batch(DataLoader, views)
    assert (first.storage_offset(), first._is_view(), leaf.requires_grad) == (1, False, True)
    addresses = {each.untyped_storage().data_ptr() for each in (first, as_bytes, leaf)}
    assert addresses == {storage.data_ptr()}


def test_other_values_are_as_in_pytorch():
    def others():
        frozen = np.frombuffer(bytes(8000), np.uint8)
        return frozen, torch.empty(3, device="meta"), torch.nested.nested_tensor([TABLE[0, :2]])

    array, meta, nested = first_batch(DataLoader, others)
    assert array.flags.writeable == first_batch(data.DataLoader, others)[0].flags.writeable
    assert meta.is_meta
    assert nested.is_nested and nested[0].tolist() == [0, 1]


def test_storages_are_aligned_as_pytorchs():
    tensors = first_batch(DataLoader, lambda: [torch.ones(n) for n in range(1, 2000, 37)])
    assert {each.data_ptr() % 64 for each in tensors} == {0}


def test_default_collate_keeps_a_subclass():
    samples = [labelled(row) for row in TABLE[:4]]
    ours, theirs = (list(kind(samples, 4, num_workers=1)) for kind in (DataLoader, data.DataLoader))
    assert_same(ours, theirs)


def large_samples():
    """Each list is stacked into a batch that is large enough to be written past the caches."""
    rows = [torch.randint(256, (4 << 20,), dtype=torch.uint8)[n:][: 3 << 20 | 9] for n in (0, 1, 7)]
    square, wave = TABLE + 1, torch.randn(1 << 20, dtype=torch.complex64)
    return {
        "unaligned": rows,
        "transposed": [square, square.T],
        "promoted": [square, TABLE.int()],
        "conjugated": [wave, wave.conj()],
        "subclass": [square, labelled(TABLE)],
    }


def test_large_batches_are_stacked_as_by_pytorch():
    samples = large_samples()
    assert all(torch.stack(each).nbytes >= _packing.STREAM_BYTES for each in samples.values())

    def stack():
        copied = torch.cat(samples["unaligned"])[5:]
        return {name: data.default_collate(each) for name, each in samples.items()}, copied

    assert_same(first_batch(DataLoader, stack), first_batch(data.DataLoader, stack))
    with pytest.raises(RuntimeError, match="each tensor to be equal size"):
        first_batch(DataLoader, lambda: data.default_collate([TABLE, TABLE.view(-1)]))


def test_a_subclass_of_a_dtype_that_pytorch_cannot_carry():
    found = first_batch(DataLoader, lambda: labelled(TABLE.view(torch.uint16)[5]))
    assert (found.label, found.tolist()) == ("cat", TABLE.view(torch.uint16)[5].tolist())


def test_a_tensor_with_a_history_is_refused():
    with pytest.raises(RuntimeError, match="non-leaf tensor which requires_grad"):
        first_batch(DataLoader, lambda: torch.ones(2, requires_grad=True) * 2)


def test_a_shared_tensor_is_not_copied():
    shared = torch.zeros(64, 4096).share_memory_()
    whole, row, tagged = first_batch(DataLoader, lambda: (shared, shared[5], labelled(shared[6])))
    shared += 1
    assert [float(each.min()) for each in (whole, row, tagged)] == [1, 1, 1]


@pytest.mark.parametrize("changing", [False, True])
def test_a_tensor_in_every_batch_is_copied_only_while_it_changes(changing):
    array = np.zeros(1 << 20, np.float32)
    features = torch.from_numpy(array)

    def collate(samples):
        array[:] = samples[0] * changing
        return features

    batches = list(DataLoader(range(6), num_workers=1, collate_fn=collate))
    assert [each.unique().tolist() for each in batches] == [[i * changing] for i in range(6)]
    assert len({each.data_ptr() for each in batches}) == (6 if changing else 2)


class Sizes:
    """A sample is the size of the storage that came with its index."""

    def __getitem__(self, index):
        return type(index).__name__, int(index.sum()), index.untyped_storage().nbytes()


def test_an_index_leaves_its_permutation_behind():
    order = torch.arange(100_000)
    indices = [order[7], order[10:14], labelled(order[3])]
    loader = DataLoader(Sizes(), None, sampler=indices, num_workers=1, collate_fn=tuple)
    assert list(loader) == [("Tensor", 7, 8), ("Tensor", 46, 32), ("Tagged", 3, 8)]
    assert not order.is_shared()
