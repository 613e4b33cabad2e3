"""Lends a model to a rehearsal, and takes it back as it was."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import operator
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import nn

Replace = Callable[[torch.Tensor], torch.Tensor]

_CONTAINERS = (dict, list, set, collections.deque)
# How far below a module state is followed. Further off lie trainers, data sets and other threads' queues.
_DEEPEST = 3


@contextlib.contextmanager
def lent(model: nn.Module, stand_in: Replace) -> Iterator[None]:
    """Swaps in a stand-in for each tensor. Afterwards the modules' attributes and hooks are the old ones."""
    before = [(container, _contents(container)) for container in _containers(model)]
    # TorchScript keeps its tensors outside Python's containers.
    scripted = [
        (table, name, tensor)
        for module in model.modules()
        if isinstance(module, torch.jit.ScriptModule)
        for table in operator.attrgetter("_parameters", "_buffers")(module)
        for name, tensor in table.items()
        if tensor is not None
    ]
    try:
        for table, name, tensor in scripted:
            table[name] = stand_in(tensor)
        for container, _ in before:
            if isinstance(container, dict | list):
                for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                    if isinstance(value, torch.Tensor):
                        container[key] = stand_in(value)
        yield
    finally:
        for table, name, tensor in scripted:
            table[name] = tensor
        for container, contents in before:
            _restore(container, contents)


def with_tensors(value: Any, replace: Replace) -> Any:
    """A copy of an input with its tensors replaced, through containers and dataclasses."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if isinstance(value, list | tuple):
        items = [with_tensors(item, replace) for item in value]
        if isinstance(value, tuple) and all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict | collections.UserDict):
        mapping: MutableMapping[Any, Any] = copy.copy(value)
        for key, item in value.items():
            mapping[key] = with_tensors(item, replace)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, with_tensors(getattr(value, field.name), replace))
        return record
    return value


def tensors_of(value: Any) -> list[torch.Tensor]:
    """In order, wherever `with_tensors` would find them."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict | collections.UserDict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in tensors_of(item)] if isinstance(value, list | tuple) else []


def _containers(model: nn.Module) -> list[Any]:
    found: dict[int, Any] = {}
    level: list[Any] = [vars(module) for module in model.modules()]
    for _ in range(_DEEPEST):
        level = list({id(value): value for value in level if id(value) not in found}.values())
        found |= {id(value): value for value in level if isinstance(value, _CONTAINERS)}
        level = [state for value in level for item in _contents(value) if (state := _state_of(item)) is not None]
    return list(found.values())


def _state_of(value: Any) -> Any:
    if isinstance(value, (*_CONTAINERS, tuple)):
        return value
    if isinstance(value, types.MethodType):
        return _state_of(value.__self__)
    if isinstance(value, torch.Tensor | type | types.ModuleType | types.FunctionType):
        return None
    state = getattr(value, "__dict__", None)
    return state if isinstance(state, dict) else None


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
