"""The public names and signatures are those in public_api.py.

A line there may be added, or gain an optional argument at its end. Any other change breaks users.
"""

import importlib
import inspect
import re
import types
import typing

import pytest

from libstage import _core, _handle
from public_api import MODULES

# Only the package makes these.
NO_CONSTRUCTOR = {f"libstage.{name}" for name in ("Lease", "Map", "Session", "Tensor")}
NO_CONSTRUCTOR |= {"libstage.ray.Session"}
# Their members count as those of their subclasses.
HIDDEN_BASES = _core.LeaseBlock, _handle.MapHandle


def signature(function):
    found = inspect.signature(function)
    parameters = []
    for each in found.parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            names = typing.get_args(each.annotation)[0].__annotations__
            parameters += [inspect.Parameter(name, each.KEYWORD_ONLY) for name in names]
        elif each.name != "self":
            parameters.append(each.replace(annotation=each.empty))
    text = str(inspect.Signature(parameters))
    return text + (" async" if inspect.iscoroutinefunction(function) else "")


def members(kind, constructor):
    parts = [kind, kind.__base__] if kind.__base__ in HIDDEN_BASES else [kind]
    own = {name for part in parts for name in (*inspect.get_annotations(part), *vars(part))}
    if constructor and "__init__" in own:
        yield signature(kind.__init__)
    # What the constructor sets on the instance.
    source = "".join(inspect.getsource(part) for part in parts if part is not _core.LeaseBlock)
    for name in sorted({*own, *re.findall(r"self\.(\w+)(?=[\w., ]* = )", source)}):
        member = getattr(kind, name, None)
        is_method = isinstance(member, types.FunctionType | types.MethodDescriptorType)
        if is_method and (name[0] != "_" or name in PROTOCOLS):
            yield f".{name}{signature(member)}"
        elif name[0] != "_":
            yield f".{name}"


PROTOCOLS = {
    f"__{name}__"
    for name in "aenter aiter contains dlpack dlpack_device enter getitem iter len".split()
}


def describe(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value):
            yield name + signature(value)
            continue
        bases = [b.__name__ for b in value.__bases__] if issubclass(value, Exception) else []
        yield " < ".join([name, *bases])
        constructor = f"{module.__name__}.{name}" not in NO_CONSTRUCTOR
        yield from (name + line for line in members(value, constructor))


@pytest.mark.parametrize("name", MODULES)
def test_the_public_interface(name):
    needs = {"libstage.torch": "torch", "libstage.tf": "tensorflow", "libstage.ray": "ray"}
    pytest.importorskip(needs.get(name, "numpy"))
    pinned = MODULES[name].replace("\n    ", " ").strip().splitlines()
    assert list(describe(importlib.import_module(name))) == pinned
