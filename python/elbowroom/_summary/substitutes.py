"""Replaces a model's tensors and its inputs with substitutes, so that a trace changes neither."""

from __future__ import annotations

import collections
import copy
import dataclasses
import operator
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn

from elbowroom._rollback.containers import Container, Contents
from elbowroom._rollback.search import StateSearch, has_no_graph

Replace = Callable[[torch.Tensor], torch.Tensor]


def substitute_tensors(roots: list[object], reachable: StateSearch, substitute: Replace) -> None:
    """Replaces each tensor that the roots own with a substitute. A `SavedState` of `reachable` undoes it.

    Any other tensor gets one only if it has a graph, which the trace's backward pass would otherwise free.
    """
    owned = StateSearch(only_owned=True).add(roots, are_owned=True).containers

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if nn.parameter.is_lazy(tensor) else substitute(tensor)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if has_no_graph(tensor) else substitute(tensor)

    # A subclass such as DTensor keeps its parts in its attributes, and is replaced as a whole.
    shared = {id(vars(tensor)) for tensor, _ in reachable.tensors.values()}
    for identity, (container, _) in reachable.containers.items():
        if id(container.target) not in shared:
            _swap(container, own if identity in owned else cut)


def _swap(container: Container, replace: Replace) -> None:
    def swapped(value: Any) -> Any:
        if issubclass(kind := type(value), torch.Tensor):
            return replace(value)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            items = list(map(swapped, value))
            return value if all(map(operator.is_, items, value)) else getattr(kind, "_make", tuple)(items)
        return value

    keys, values = container.read()
    if not all(map(operator.is_, new := list(map(swapped, values)), values)):
        container.write(Contents(keys, new))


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
    """The tensors in an input, in the order in which `with_tensors` finds them."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict | collections.UserDict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in tensors_of(item)] if isinstance(value, list | tuple) else []
