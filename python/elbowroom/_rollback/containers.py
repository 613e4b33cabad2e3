"""One interface to read and write every kind of container: collections, globals, slots and attributes."""

from __future__ import annotations

import abc
import collections
import contextlib
import types
from typing import Any, NamedTuple

import torch

COLLECTIONS = (dict, list, set, collections.deque)
# Stands for a variable or a slot that has no value.
_UNSET = object()


class Contents(NamedTuple):
    """A sequence has no keys, and a set has no values."""

    keys: list[Any]
    values: list[Any]


class Container(abc.ABC):
    """A place that holds Python values. Reading and writing it run none of the program's own code."""

    def __init__(self, target: Any, name: str = "") -> None:
        self.target, self.name = target, name

    @property
    def identity(self) -> tuple[type, int, str]:
        return type(self), id(self.target), self.name

    @abc.abstractmethod
    def read(self) -> Contents: ...

    @abc.abstractmethod
    def write(self, contents: Contents) -> None: ...


class Collection(Container):
    """One of `COLLECTIONS`. An object's attributes are a dict too."""

    def read(self) -> Contents:
        base = self._base()
        if issubclass(base, dict):
            items = list(base.items(self.target))
            return Contents([key for key, _ in items], [value for _, value in items])
        members = list(base.__iter__(self.target))
        return Contents(members, []) if base is set else Contents([], members)

    def write(self, contents: Contents) -> None:
        base = self._base()
        base.clear(self.target)
        if issubclass(base, dict):
            for key, value in zip(*contents, strict=True):
                base.__setitem__(self.target, key, value)
        elif base is set:
            set.update(self.target, contents.keys)
        else:
            base.extend(self.target, contents.values)

    def _base(self) -> Any:
        return next(base for base in (collections.OrderedDict, *COLLECTIONS) if issubclass(type(self.target), base))


class Global(Container):
    """One variable in a module's namespace."""

    def read(self) -> Contents:
        return Contents([], [self.target.get(self.name, _UNSET)])

    def write(self, contents: Contents) -> None:
        if (value := contents.values[0]) is _UNSET:
            self.target.pop(self.name, None)
        else:
            self.target[self.name] = value


class Slot(Container):
    """What a native descriptor holds: a slot, a closure's variable, or an object's class."""

    def __init__(self, target: Any, descriptor: Any) -> None:
        super().__init__(target, descriptor.__qualname__)
        self._descriptor = descriptor

    def read(self) -> Contents:
        try:
            return Contents([], [self._descriptor.__get__(self.target)])
        except (AttributeError, ValueError):
            return Contents([], [_UNSET])

    def write(self, contents: Contents) -> None:
        if (value := contents.values[0]) is _UNSET:
            self._descriptor.__delete__(self.target)
        else:
            self._descriptor.__set__(self.target, value)


class ClassAttribute(Container):
    def read(self) -> Contents:
        return Contents([], [vars(self.target).get(self.name)])

    def write(self, contents: Contents) -> None:
        type.__setattr__(self.target, self.name, contents.values[0])


class ScriptAttribute(Container):
    """TorchScript keeps a module's attributes in native code."""

    def read(self) -> Contents:
        return Contents([], [self.target.getattr(self.name)])

    def write(self, contents: Contents) -> None:
        self.target.setattr(self.name, contents.values[0])


def containers_of(value: Any) -> list[Container]:
    """Where an object keeps its attributes and its items."""
    kind = type(value)
    if issubclass(kind, torch._C.ScriptModule):
        concrete: Any = torch._C.ConcreteModuleType.from_jit_type(value._type())
        return [ScriptAttribute(value, name) for name in concrete.get_attributes()]
    if kind is types.CellType:
        return [Slot(value, vars(kind)["cell_contents"])]
    found: list[Container] = [Collection(value)] if issubclass(kind, COLLECTIONS) else []
    if kind in COLLECTIONS:
        return found
    with contextlib.suppress(AttributeError):
        if isinstance(attributes := object.__getattribute__(value, "__dict__"), dict):
            found.append(Collection(attributes))
    for base in kind.__mro__:
        if vars(base).get("__slots__"):
            found += [Slot(value, one) for one in vars(base).values() if type(one) is types.MemberDescriptorType]
    if issubclass(kind, torch.nn.Module):
        # A lazy module changes its class at its first call.
        found.append(Slot(value, vars(object)["__class__"]))
    return found
