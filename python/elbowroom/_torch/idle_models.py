"""Finds the program's optimizers and its idle models."""

import contextlib
import sys
import weakref
from typing import Any

import torch
from torch import nn

from elbowroom import _native
from elbowroom._torch.tensors import blocks_of


class Optimizers:
    """Searching the heap is slow, so it is repeated ever more rarely while the optimizers found stay alive."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[torch.optim.Optimizer]] = []
        self._uses = 0

    def find(self) -> list[torch.optim.Optimizer]:
        self._uses = self._uses + 1 if all(reference() for reference in self._found) else 1
        if self._uses in (1, 8) or self._uses % 256 == 0:
            self._found = [weakref.ref(optimizer) for optimizer in _native.instances(torch.optim.Optimizer)]
        # Wrappers that inherit from Optimizer forward to a real one, which is found too.
        return [found for reference in self._found if (found := reference()) and "param_groups" in vars(found)]


class Census:
    """Finds models that a whole pass never touches. Eager code reaches every parameter through `__getattr__`."""

    INTERVAL = 512

    def __init__(self) -> None:
        self._passes_to_wait = 0
        self._models: list[weakref.ref[nn.Module]] = []
        self._touched: set[int] = set()
        self._plain_getattr: Any = None

    def advance(self, is_strained: bool) -> list[int]:
        """Returns the blocks of idle models, at the first pass that does not fit once one has been watched."""
        self._passes_to_wait -= 1
        if self._plain_getattr is not None:
            nn.Module.__getattr__, self._plain_getattr = self._plain_getattr, None  # type: ignore[method-assign]
        if not (is_strained and _all_code_is_eager()):
            return []
        if self._passes_to_wait <= 0:
            self._watch()
            return []
        idle: list[nn.Module] = []
        used: list[nn.Module] = []
        while self._models:
            if (model := self._models.pop()()) is not None:
                (idle if self._touched.isdisjoint(map(id, nn.Module.modules(model))) else used).append(model)
        blocks = blocks_of(idle)
        return list(set(blocks).difference(blocks_of(used))) if blocks else []

    def _watch(self) -> None:
        self._passes_to_wait = self.INTERVAL
        modules = [module for module in _native.instances(nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in vars(module)["_modules"].values()}
        self._models = [weakref.ref(module) for module in modules if id(module) not in children]
        touched = self._touched = set()
        plain_getattr = self._plain_getattr = nn.Module.__getattr__

        def note_and_get(module: nn.Module, name: str) -> Any:
            touched.add(id(module))
            return plain_getattr(module, name)

        nn.Module.__getattr__ = note_and_get  # type: ignore[method-assign, assignment, unused-ignore]


def _all_code_is_eager() -> bool:
    """Compiled code and CUDA graphs use parameters with no Python call to show it."""
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch._dynamo.utils"].counters["frames"]:
            return False
    return not _native.has_captured()
