"""libstage.device."""

import pickle

import pytest

import libstage
from libstage.device import Device, DeviceName, DeviceSet, DeviceSpec, GpuIds

TASK = "/job:localhost/replica:0/task:0"
UUID = "GPU-01234567-89ab-cdef-0123-456789abcdef"
CPU = Device(f"{TASK}/device:CPU:0")
FIRST = Device(f"{TASK}/device:GPU:0", cuda_ordinal=2)
SECOND = Device(f"{TASK}/device:GPU:1", cuda_ordinal=0, uuid=UUID, priority=1)


def test_names():
    name = DeviceName("/job:worker/gpu:1")
    assert (name.job, name.task, name.type, name.id) == ("worker", None, "GPU", 1)
    assert str(name.merge("/task:0")) == "/job:worker/task:0/device:GPU:1"
    assert name.merge("/gpu:2", soft=True) == DeviceName("/job:worker/device:GPU:*")
    assert (name.local(), name.split()) == ("/device:GPU:1", ("/job:worker", "GPU:1"))
    assert pickle.loads(pickle.dumps(name)) == name

    full = DeviceName.full("worker", 0, 3, "GPU", 1)
    assert full.aliases() == [str(full), "/job:worker/replica:0/task:3/gpu:1"]
    assert name.aliases() == []
    local = DeviceName.parse_local("GPU:1")
    assert local.is_specification(name) and not name.is_specification(local)
    assert local.is_complete_specification(full) and not local.is_complete_specification(name)
    assert full.same_address_space("/job:worker/replica:0/task:3")
    assert not full.same_address_space(name)


def test_specs():
    assert (DeviceSpec("cuda:1").cuda_ordinal, DeviceSpec("cuda:1").uuid) == (1, None)
    assert (DeviceSpec("gpu:1").cuda_ordinal, DeviceSpec("gpu:1").name.id) == (None, 1)
    assert (DeviceSpec(f"cuda:{UUID}").uuid, DeviceSpec().name.type) == (UUID, "CPU")
    assert DeviceSpec(str(DeviceSpec("gpu:1"))) == DeviceSpec("gpu:1")


def test_sets():
    devices = DeviceSet([CPU, FIRST])
    assert (devices.add(SECOND), list(devices)) == (2, [CPU, FIRST, SECOND])
    assert devices.find(f"{TASK}/gpu:0") == FIRST
    assert devices.match("/device:GPU:*") == [FIRST, SECOND]
    assert devices.order() == [SECOND, FIRST, CPU]
    devices.prioritize_type("CPU", 500)
    assert (devices.type_priority("CPU"), devices.type_priority("TPU")) == (500, -1)
    assert devices.order() == [SECOND, CPU, FIRST]
    assert devices.types() == devices.order_types() == ["GPU", "CPU"]
    assert DeviceSet().order() == DeviceSet().types() == []


def test_placement():
    devices = DeviceSet([CPU, FIRST, SECOND])
    winners = [devices.place(text).winner for text in ("", "cuda:2", f"cuda:{UUID}")]
    assert winners == [CPU, FIRST, SECOND]
    soft = devices.place("GPU:7", soft=True)
    assert (soft.matches, soft.softened) == ([SECOND, FIRST], True)
    assert (soft.merged.id, soft.pattern.id) == (7, None)


def test_gpu_ids():
    ids = GpuIds()
    assert ids.fill("2,0", 3) == 2
    ids.insert(5, 1)
    assert [ids.lookup(each) for each in (0, 1, 5)] == [2, 0, 1]
    with pytest.raises(libstage.AlreadyExists):
        ids.insert(0, 1)
    ids.reset()
    assert (ids.fill(None, 3), ids.lookup(0)) == (3, 0)


@pytest.mark.parametrize(
    "error, call",
    [
        (libstage.InvalidArgument, lambda: DeviceName("/job:1")),
        (libstage.InvalidArgument, lambda: DeviceName("/gpu:1").merge("/gpu:2")),
        (libstage.InvalidArgument, lambda: DeviceName("/job:a").split()),
        (libstage.InvalidArgument, lambda: DeviceSpec("cuda:x")),
        (libstage.InvalidArgument, lambda: DeviceSet([Device(CPU.name, uuid="3")])),
        (libstage.AlreadyExists, lambda: DeviceSet([CPU, CPU])),
        (libstage.NotFound, lambda: DeviceSet().find("/cpu:0")),
        (libstage.DeviceError, lambda: DeviceSet([CPU]).place("cuda")),
        (libstage.DeviceError, lambda: DeviceSet([CPU]).place("cpu", task=1)),
        (libstage.DeviceError, lambda: GpuIds().fill("7", 3)),
        (libstage.NotFound, lambda: GpuIds().lookup(0)),
    ],
)
def test_errors(error, call):
    with pytest.raises(error):
        call()
