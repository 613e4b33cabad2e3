"""Walks the nested containers that a checkpoint is made of."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from elbowroom._checkpoints.reading.placeholders import Unread
from elbowroom._frameworks.fastai.optimizer import SavedList

Route = tuple[Any, ...]


def children(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def mappings_in(root: object) -> Iterator[tuple[Route, Mapping[Any, Any]]]:
    """Each mapping once, with the keys that lead to it, nearest first."""
    queue: deque[tuple[Route, object]] = deque([((), root)])
    seen = set()
    while queue:
        route, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Mapping):
            yield route, value
        queue.extend(((*route, key), child) for key, child in children(value) if isinstance(child, dict | list | tuple))


def leaves(root: object) -> Iterator[Any]:
    """Every value that is not a container. A container that holds itself is entered once."""
    stack, seen = [root], set()
    while stack:
        value = stack.pop()
        if isinstance(value, torch.Tensor) or not isinstance(value, Mapping | list | tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            stack.extend(child for _, child in reversed(children(value)))


def tensors(value: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def unreadable(value: object) -> list[str]:
    """The reasons why this part of a file cannot be loaded: it holds a placeholder, or a tensor without data."""
    problems = set()
    for leaf in leaves(value):
        kind = leaf if isinstance(leaf, type) else type(leaf)
        if issubclass(kind, Unread):
            problems.add(
                f"needs {kind.name}, which is not plain data; if you trust the file, allow it with "
                "torch.serialization.add_safe_globals"
            )
        elif isinstance(leaf, torch.Tensor) and leaf.is_meta:
            problems.add("was saved from the meta device, without data")
    return sorted(problems)


def mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy in plain containers, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        copy = value.copy()
        for key, child in value.items():
            copy[key] = mapped(child, change)
        return copy
    if type(value) in (list, SavedList):
        return [mapped(child, change) for child in value]
    return tuple(mapped(child, change) for child in value) if type(value) is tuple else value


def owned(value: Any) -> Any:
    """A copy that shares no memory with the mapped file, which may be overwritten at any time."""
    return mapped(value, lambda tensor: tensor.detach().clone())


def dotted(route: Route) -> str:
    """The keys joined by dots, as `load` takes them for `key`."""
    return ".".join(map(str, route))
