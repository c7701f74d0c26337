"""Device names."""

from dataclasses import dataclass

from . import _core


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
        canonical, *fields = _core.device_parse(text)
        vars(self)["_text"] = canonical
        for name, value in zip(("job", "replica", "task", "type", "id"), fields, strict=True):
            vars(self)[name] = None if value in ("", -1) else value

    def merge(self, other: "DeviceName | str", *, soft: bool = False) -> "DeviceName":
        """Add the fields of `other`. With `soft`, ids or types that conflict are dropped."""
        return DeviceName(_core.device_merge(self._text, str(other), soft)[0])

    def matches(self, name: "DeviceName | str") -> bool:
        """Tell whether `name` has every field that this one sets, with the same value."""
        return _core.device_matches(self._text, str(name))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"DeviceName({self._text!r})"
