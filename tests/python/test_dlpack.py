"""DLPack and libstage.Tensor, against NumPy, PyTorch and TensorFlow."""

import sys

import numpy as np
import pytest

import libstage
from libstage import _dtypes

torch = pytest.importorskip("torch")

FOREIGN = ["bfloat16", "complex32", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]


def bits_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", FOREIGN)
def test_pytorch_gets_back_its_bits_and_dtype(session, name):
    dtype = getattr(torch, name)
    every_pattern = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(64, -1)
    handle = session.map("m", [dtype])
    for value in (every_pattern, every_pattern[:2, :4], every_pattern[::2]):
        (result,) = handle.pop(handle.put(None, value))
        assert (result.dtype, result.shape, result.device) == (name, value.shape, "cpu")
        back = torch.from_dlpack(result)
        assert (back.dtype, back.data_ptr()) == (dtype, result.data_ptr())
        assert bits_of(back) == bits_of(value)


def test_what_pytorch_keeps_beside_the_elements(session):
    handle = session.map("m", ["complex64", "float32", "float32"])
    z = torch.tensor([1 + 2j])
    handle.put(0, [z.conj(), z.conj().imag, torch.ones(1, requires_grad=True)])
    assert handle.pop(0) == (1 - 2j, -2, 1)
    with pytest.raises(libstage.DTypeError, match="float32, but the value is bfloat16"):
        handle.put(0, [torch.ones(1, dtype=torch.bfloat16)], [1])


def test_a_put_of_a_cpu_tensor_asks_cuda_nothing(session, monkeypatch):
    def as_in_a_forked_child(_):
        raise RuntimeError("CUDA error: initialization error")

    monkeypatch.setattr(torch.Tensor, "is_pinned", as_in_a_forked_child)
    handle = session.map("m", ["bfloat16"])
    handle.put(0, torch.tensor([1.5], dtype=torch.bfloat16))
    assert handle.pop(0)[0].bits().item() == 0x3FC0


def test_tensorflows_tensors(session):
    tf = pytest.importorskip("tensorflow")
    handle = session.map("m", [tf.float32, tf.bfloat16, tf.string])
    text = tf.constant([b"a\0"])
    handle.put(0, [tf.Variable([2.0]), tf.constant([1.5], tf.bfloat16), text])
    number, half, string = handle.pop(0)
    assert (number.item(), half.bits().item(), string.item()) == (2, 0x3FC0, b"a\0")
    with pytest.raises(libstage.DTypeError, match="float32, but the value is string"):
        handle.put(0, [text], [0])


def test_a_view_of_pytorchs_is_put_without_a_copy(session):
    handle = session.map("m", ["bfloat16"])
    view = torch.from_dlpack(session.empty((4, 500), "bfloat16")).fill_(1.5)
    (result,) = handle.pop(handle.put(None, view[1:]))
    assert result.data_ptr() == view[1:].data_ptr()
    assert handle.pop(handle.put(None, result))[0].data_ptr() == result.data_ptr()
    assert (result.bits() == 0x3FC0).all()
    with pytest.raises(TypeError, match="DLPack"):
        np.asarray(result)


def test_a_capsule_holds_the_tensor_until_it_is_done_with(session):
    tensor = session.empty(1000, "bfloat16")
    before = sys.getrefcount(tensor)
    holders = [tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))]
    assert [repr(capsule).split('"')[1] for capsule in holders] == [
        "dltensor",
        "dltensor_versioned",
    ]
    holders += [torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__())]
    assert sys.getrefcount(tensor) == before + 4
    del holders
    assert sys.getrefcount(tensor) == before


def test_numpy_sees_the_flags():
    # NumPy takes no dtype that a read returns as a Tensor, so this one is made by hand.
    tensor = libstage.Tensor(_dtypes.parse("uint8"), (2, 3), bytes(range(6)), -1, True)
    view, copy = np.from_dlpack(tensor), np.from_dlpack(tensor, copy=True)
    assert view.tolist() == copy.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (view.flags.writeable, copy.flags.writeable) == (False, True)
    assert view.ctypes.data == tensor.data_ptr() != copy.ctypes.data
    for refused in ({}, {"stream": 5}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(max_version=(1, 0) if refused else None, **refused)
