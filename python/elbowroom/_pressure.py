"""Speaks to autograd and to the user's models when spilling is reviewed between steps."""

import contextlib
import functools
import sys
import weakref
from typing import Any

import torch
from torch import nn

from elbowroom import _native
from elbowroom._tensors import blocks_of

_autograd: Any = torch._C._autograd
_HOOKS = (_native.pack, _native.unpack)


def review(after_backward: bool) -> None:
    if torch._C._current_graph_task_id() != -1:  # type: ignore[attr-defined]
        return  # Inside another backward, whose threads are still at work.
    idle: list[int] = []
    if after_backward:
        _use_hooks(_native.end_pass())
        idle = _census.advance(_native.strained_passes())
    if (_native.end_step() or idle) and not _gloo_may_be_working() and _native.others_are_waiting():
        optimizers = _optimizers.find()
        parameters = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        _native.rebalance(blocks_of(parameters), blocks_of([optimizer.state for optimizer in optimizers]), idle)


def _use_hooks(wanted: bool) -> None:
    """Keeps elbowroom's hooks at the bottom of this thread's stack, so that the user's and checkpointing's win."""
    if not _autograd._saved_tensors_hooks_is_enabled():
        return
    stack = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    if wanted:
        _yield_to_torch_func()
    for hooks in [_HOOKS] * wanted + [hooks for hooks in reversed(stack) if hooks != _HOOKS]:
        _autograd._push_saved_tensors_default_hooks(*hooks)


@functools.cache
def _yield_to_torch_func() -> None:
    """`torch.func` refuses to run under any hooks. The rest of such a pass falls back on spill pages."""
    disable = _autograd._saved_tensors_hooks_disable

    @functools.wraps(disable)
    def remove_hooks_and_disable(*args: Any, **kwargs: Any) -> None:
        _use_hooks(False)
        disable(*args, **kwargs)

    _autograd._saved_tensors_hooks_disable = remove_hooks_and_disable


def _gloo_may_be_working() -> bool:
    """Gloo reads and writes tensors on threads that Python cannot see."""
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_backend() != "nccl"


class _Optimizers:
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


class _Census:
    """Finds models that a whole pass never touches. Eager code reaches every parameter through `__getattr__`."""

    def __init__(self) -> None:
        self._touched: set[int] | None = None
        self._plain_getattr = nn.Module.__getattr__

    def advance(self, strained_passes: int) -> list[int]:
        """Returns the blocks of idle models, once a pass has been watched."""
        touched, self._touched = self._touched, None
        if touched is not None:
            nn.Module.__getattr__ = self._plain_getattr  # type: ignore[method-assign]
            return self._idle_blocks(touched) if strained_passes and _all_code_is_eager() else []
        if (strained_passes == 2 or strained_passes % 512 == 511) and _all_code_is_eager():
            self._watch()
        return []

    def _watch(self) -> None:
        touched = self._touched = set[int]()
        plain_getattr = self._plain_getattr = nn.Module.__getattr__

        def note_and_get(module: nn.Module, name: str) -> Any:
            touched.add(id(module))
            return plain_getattr(module, name)

        nn.Module.__getattr__ = note_and_get  # type: ignore[method-assign, assignment]

    @staticmethod
    def _idle_blocks(touched: set[int]) -> list[int]:
        modules = [module for module in _native.instances(nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in vars(module)["_modules"].values()}
        idle, used = [], []
        for root in (module for module in modules if id(module) not in children):
            is_used = any(id(module) in touched for module in nn.Module.modules(root))
            (used if is_used else idle).append(root)
        shared = set(blocks_of(used))
        return [block for block in blocks_of(idle) if block not in shared]


def _all_code_is_eager() -> bool:
    """Compiled code and CUDA graphs use parameters with no Python call to show it."""
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch._dynamo.utils"].counters["frames"]:
            return False
    return not _native.has_captured()


_optimizers = _Optimizers()
_census = _Census()
