"""Device names, sets of devices, placement and GPU ids. None of this needs a server or a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import _core
from ._connection import unsigned

__all__ = ["Device", "DeviceName", "DeviceSet", "DeviceSpec", "GpuIds", "Placement"]


def _if_set(field: Any) -> Any:
    return None if field in ("", -1) else field


@dataclass(frozen=True, init=False, repr=False)
class DeviceName:
    """A full or partial name such as "/job:worker/task:1/device:GPU:0". Unset fields are None."""

    job: str | None
    replica: int | None
    task: int | None
    type: str | None
    id: int | None
    _text: str

    def __init__(self, text: str = "") -> None:
        canonical, *fields = _core.name_parse(text)
        names = "job", "replica", "task", "type", "id"
        vars(self).update(zip(names, map(_if_set, fields), strict=True), _text=canonical)

    @staticmethod
    def parse_local(text: str) -> "DeviceName":
        """Parse TYPE:ID, such as "GPU:1"."""
        return DeviceName(_core.name_parse_local(text))

    @staticmethod
    def full(job: str, replica: int, task: int, type: str, id: int) -> "DeviceName":
        """Make the name that has all five fields."""
        return DeviceName(_core.name_full(job, replica, task, type, id))

    def local(self) -> str:
        """Print the name as /device:TYPE:ID."""
        return _core.name_local(self._text)

    def split(self) -> tuple[str, str]:
        """Give what is set of /job:J/replica:R/task:T, and TYPE:ID."""
        return _core.name_split(self._text)

    def aliases(self) -> list[str]:
        """List the strings by which a set finds the device. A partial name has none."""
        return _core.name_aliases(self._text)

    def merge(self, other: "DeviceName | str", *, soft: bool = False) -> "DeviceName":
        """Add the fields of `other`. With `soft`, ids or types that conflict are dropped."""
        return DeviceName(_core.name_merge(self._text, str(other), soft))

    def is_specification(self, other: "DeviceName | str") -> bool:
        """Tell whether `other` has every field that this name sets, with the same value."""
        return _core.name_is_specification(self._text, str(other))

    def is_complete_specification(self, other: "DeviceName | str") -> bool:
        """Tell the same, and whether `other` sets all five fields."""
        return _core.name_is_complete_specification(self._text, str(other))

    def same_address_space(self, other: "DeviceName | str") -> bool:
        """Tell whether both names set a job, a replica and a task, and agree on them."""
        return _core.name_same_address_space(self._text, str(other))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"DeviceName({self._text!r})"


@dataclass(frozen=True, init=False, repr=False)
class DeviceSpec:
    """What a device string such as "cuda:1" asks for: a pattern, and perhaps one card."""

    name: DeviceName
    cuda_ordinal: int | None
    uuid: str | None
    _text: str

    def __init__(self, text: str = "") -> None:
        canonical, name, ordinal, uuid = _core.spec_parse(text)
        vars(self).update(
            name=DeviceName(name), cuda_ordinal=_if_set(ordinal), uuid=uuid, _text=canonical
        )

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"DeviceSpec({self._text!r})"


@dataclass(frozen=True)
class Device:
    """What is known of a device. `name` sets all five fields, and `uuid` is as in nvidia-smi."""

    name: DeviceName | str
    _: KW_ONLY
    memory: int = 0
    priority: int = 0
    local: bool = False
    numa_node: int | None = None
    cuda_ordinal: int | None = None
    uuid: str | None = None


@dataclass(frozen=True)
class Placement:
    """Where a device string leads, from `DeviceSet.place`."""

    winner: Device
    matches: list[Device]
    """Best first."""
    merged: DeviceName
    """The string's name, with the server's job, replica and task."""
    pattern: DeviceName
    """What was left of `merged` when something matched."""
    softened: bool


class DeviceSet(Sequence[Device]):
    """Devices to choose from, in order of adding."""

    def __init__(self, devices: Iterable[Device] = ()) -> None:
        self._set = _core.set_new()
        self._devices: dict[int, Device] = {}
        for device in devices:
            self.add(device)

    def __len__(self) -> int:
        return len(self._devices)

    def __getitem__(self, position: Any) -> Any:
        return self._at(sorted(self._devices))[position]

    def _at(self, positions: list[int]) -> list[Device]:
        return [self._devices[position] for position in positions]

    def add(self, device: Device) -> int:
        """Add a device, and return its position."""
        position = _core.set_add(
            self._set,
            str(device.name),
            unsigned("memory", device.memory, 64),
            device.priority,
            device.local,
            -1 if device.numa_node is None else device.numa_node,
            -1 if device.cuda_ordinal is None else device.cuda_ordinal,
            None if device.uuid is None else f"cuda:{device.uuid}",
        )
        self._devices[position] = device
        return position

    def find(self, alias: str) -> Device:
        """Look a device up by one of its aliases, or raise `NotFound`."""
        return self._devices[_core.set_find(self._set, alias)]

    def match(self, pattern: DeviceName | str) -> list[Device]:
        """List the devices that fit a pattern, in order of adding."""
        return self._at(_core.set_match(self._set, str(pattern)))

    def order(self) -> list[Device]:
        """List the devices by their priority, then their type's, then local first, then name."""
        return self._at(_core.set_order(self._set))

    def types(self) -> list[str]:
        """List the types by their devices' highest priority, then their own, then name."""
        return _core.set_types(self._set)

    def order_types(self) -> list[str]:
        """List the types as `order` first meets them."""
        return _core.set_order_types(self._set)

    def type_priority(self, type: str) -> int:
        """Read a type's priority: at first 210 for GPU, 60 for CPU and -1 for any other."""
        return _core.set_type_priority(self._set, type)

    def prioritize_type(self, type: str, priority: int) -> None:
        """Change a type's priority in this set. Higher wins."""
        _core.set_prioritize_type(self._set, type, priority)

    def place(
        self,
        device: DeviceSpec | DeviceName | str,
        *,
        job: str | None = None,
        replica: int = 0,
        task: int = 0,
        soft: bool = False,
    ) -> Placement:
        """Choose a device as the server of that job, replica and task would.

        With `soft`, the id and then the type are dropped until something matches.
        """
        positions, merged, pattern, softened = _core.set_place(
            self._set, str(device), job, replica, task, soft
        )
        matches = self._at(positions)
        return Placement(matches[0], matches, DeviceName(merged), DeviceName(pattern), softened)


class GpuIds:
    """Takes logical ids, the N of GPU:N, to CUDA ordinals."""

    def __init__(self) -> None:
        self._ids = _core.ids_new()

    def insert(self, id: int, ordinal: int) -> None:
        """Give an id its ordinal. Another ordinal for the same id is `AlreadyExists`."""
        _core.ids_insert(self._ids, id, ordinal)

    def fill(self, visible_devices: str | None, cards: int) -> int:
        """Insert all of a list such as "2,0", or none of it, and return its length.

        None stands for all of the `cards` that are present.
        """
        return _core.ids_fill(self._ids, visible_devices, cards)

    def lookup(self, id: int) -> int:
        """Find an id's ordinal, or raise `NotFound`."""
        return _core.ids_lookup(self._ids, id)

    def reset(self) -> None:
        """Forget every id."""
        _core.ids_reset(self._ids)
