"""A put delivers a foreign value as it is, or refuses it."""

import collections
import ctypes
import enum
import fractions
import mmap

import numpy as np
import pytest

import libstage
from libstage import _core

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

LARGE = 2**53 + 1


def through(session, dtype, value):
    handle = session.map(dtype, [dtype])
    return handle.pop(handle.put(None, [value]))[0].tolist()


def assert_refused(session, dtype, value, reason):
    with pytest.raises(libstage.InvalidArgument, match=f"is {dtype}, but .*{reason}"):
        through(session, dtype, value)


def test_masked_keys_are_refused(numbers):
    with pytest.raises(libstage.InvalidArgument, match="masked"):
        numbers.put_batch(np.ma.array([1, 2], mask=[False, True]), [[1, 2]])
    assert numbers.size() == 0


def array_like(array, **members):
    return type("Foreign", (), {"__array__": lambda *_, **__: array, **members})()


def pointer(address, size):
    def export(self, **_):
        return _core.dlpack_export(self, address, (1, 0), 1, 8, (size,), True, 0)

    return type("Pointer", (), {"__dlpack__": export, "__dlpack_device__": lambda _: (1, 0)})()


def test_a_pointer_needs_memory_behind_it(session):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    address = np.frombuffer(memory, "uint8").ctypes.data
    assert through(session, "uint8", pointer(address, len(memory))) == [0] * len(memory)
    assert_refused(session, "uint8", pointer(0, 8), "no storage")
    assert_refused(session, "uint8", pointer(2000, 8), "no storage")
    assert_refused(session, "uint8", pointer(address, 1 << 46), "no storage")


def test_missing_elements(session):
    masked, nans = np.ma.array([1.0, 2.0], mask=[0, 1]), np.array([1.0, np.nan])
    for value in (
        masked,
        [masked],
        [1.0, np.ma.masked],
        collections.deque([masked]),
        array_like(masked),
        array_like(nans, null_count=1),
        array_like(nans, null_count=lambda _: 1),
        array_like(nans, dtype="Float64", isna=lambda _: np.isnan(nans)),
    ):
        assert_refused(session, "float64", value, "masked or missing")
    plain = array_like(nans, dtype=nans.dtype, isna=lambda _: np.isnan(nans))
    assert str(through(session, "float64", plain)) == "[1.0, nan]"
    assert through(session, "float64", np.ma.array([1.0, 2.0])) == [1, 2]


def test_a_cast_in_an_objects_own_conversion(session):
    rounded = np.array([LARGE], "float64")
    assert_refused(session, "float64", array_like(rounded, dtype="Int64"), "converts itself")
    assert_refused(session, "float64", collections.deque([LARGE, 0.5]), "would become")
    assert through(session, "float64", collections.deque([3, 0.5])) == [3, 0.5]
    assert through(session, "int32", (ctypes.c_int32 * 2)(1, 2)) == [1, 2]


@pytest.mark.parametrize("method", ["itercolumns", "iter_columns"])
def test_a_table_whose_dtype_rounds_a_column(session, method):
    def table(number):
        columns = [np.array([number]), np.array([0.5])]
        return array_like(np.stack(columns, 1), **{method: lambda _: columns})

    assert_refused(session, "float64", table(LARGE), f"{LARGE} would be rounded")
    assert through(session, "float64", table(3)) == [[3, 0.5]]


def test_no_number_converts_itself(session):
    lies = {"__float__": lambda _: 9.0, "__int__": lambda _: 9, "__index__": lambda _: 9}
    equal = {"__eq__": lambda *_: True, "__ne__": lambda *_: False}
    for base, dtype in ((int, "int64"), (int, "float32"), (float, "float32")):
        assert through(session, dtype, [type("Liar", (base,), lies | equal)(2)]) == [2]
    assert through(session, "int8", enum.IntEnum("Label", "CAT DOG").DOG) == 2
    assert through(session, "int64", [array_like(np.array(LARGE), **lies, **equal)]) == [LARGE]
    for value in (type("Number", (), lies)(), fractions.Fraction(1, 3)):
        assert_refused(session, "float64", value, "object")
        assert_refused(session, "float64", [value], "object")
    text = type("Text", (str,), {"encode": lambda _: b"other"})("text")
    assert through(session, "string", text) == b"text"


@pytest.fixture
def torch(session):
    module = pytest.importorskip("torch")
    # After the first, the extension takes the tensors that it can.
    assert through(session, "float32", module.ones(1)) == [1]
    return module


def test_pytorchs_tensors_without_their_elements(session, torch):
    class Wrapper(torch.Tensor):
        """Made as a DTensor is, with a null pointer."""

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    freed, shrunk = torch.ones(1000), torch.ones(1000)
    views = freed[500:], freed[::2], shrunk[500:]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(3996)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    for value, reason in (
        (torch.Tensor._make_wrapper_subclass(Wrapper, (500,), (1,), 500), "a Wrapper"),
        (fake, "a FakeTensor"),
        (torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), "a MaskedTensor"),
        (torch.ones(3, device="meta"), "no storage"),
        (torch._efficientzerotensor(3), "no storage"),
        *((view, "no storage") for view in (freed, *views)),
        (torch.eye(3).to_sparse(), "layout"),
        (torch.eye(3).to_sparse_csr(), "layout"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "quantized"),
    ):
        assert_refused(session, "float32", value, reason)
        assert_refused(session, "float32", [value], reason)


def test_a_subclass_that_dispatches_gives_its_own_elements(session, torch):
    class Doubled(torch.Tensor):
        """Its elements are twice those in its storage."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, operation, types, args, kwargs=None):
            if operation is torch.ops.aten.detach.default:
                return doubled(stored)
            return operation(*[2 * stored if type(arg) is cls else arg for arg in args])

    def doubled(tensor):
        return torch.Tensor._make_subclass(Doubled, tensor)

    stored = torch.arange(3.0)
    assert through(session, "float32", doubled(stored)) == [0, 2, 4]


def test_the_wrappers_of_torch_func(session, torch):
    def put(value):
        assert_refused(session, "float32", value, "no storage")
        return value.sum()

    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        transform(put)(torch.ones(2, 3))


def test_pytorchs_tensors_with_their_elements(session, torch):
    tagged = torch.arange(4.0).as_subclass(type("Tagged", (torch.Tensor,), {}))
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert through(session, "float32", tagged[1::2]) == [1, 3]
    assert through(session, "float32", torch.nn.Parameter(torch.ones(1).expand(2))) == [1, 1]
    assert through(session, "float32", [negated, [negated[0], 5]]) == [[-2, -4], [-2, 5]]
    assert through(session, "float32", [torch.ones(0), torch.ones(4)[4:]]) == [[], []]
    assert through(session, "int64", [torch.tensor(LARGE)]) == [LARGE]
