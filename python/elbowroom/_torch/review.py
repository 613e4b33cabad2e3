"""Runs between steps while memory is short, and tells the allocator which tensors are best to spill."""

import weakref

import torch

from elbowroom import _native
from elbowroom._patches.runtime import note_checkpointed_inputs
from elbowroom._torch.idle_models import IdleModelFinder
from elbowroom._torch.tensors import blocks_of


class _OptimizerFinder:
    """Searching the heap is slow, so it does that on calls 1 and 8, every 256th call, and when an optimizer is gone."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[torch.optim.Optimizer]] = []
        self._uses = 0

    def find(self) -> list[torch.optim.Optimizer]:
        if not _native.has_run_backward():
            return []
        self._uses = self._uses + 1 if all(reference() for reference in self._found) else 1
        if self._uses in (1, 8) or self._uses % 256 == 0:
            self._found = [weakref.ref(optimizer) for optimizer in _native.instances(torch.optim.Optimizer)]
        # Wrappers that inherit from Optimizer forward to a real one, which is found too.
        return [found for reference in self._found if (found := reference()) and "param_groups" in vars(found)]


_optimizers = _OptimizerFinder()
_idle_models = IdleModelFinder()


def _fused_state(optimizer: torch.optim.Optimizer) -> list[object]:
    groups = (group for group in optimizer.param_groups if group.get("fused"))
    return [optimizer.state.get(parameter) for group in groups for parameter in group["params"]]


def review(after_backward: bool) -> None:
    if torch._C._current_graph_task_id() != -1:
        return  # This is a nested backward pass, and the outer one's threads are still running.
    idle: list[int] = []
    if after_backward:
        _native.end_pass()
        if _native.is_offloading():
            note_checkpointed_inputs()
        idle = _idle_models.end_pass(_native.last_pass_did_not_fit())
    else:
        _native.leave_pass()
    if _native.end_step() or idle:
        optimizers = _optimizers.find()
        parameters = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        states, fused = [optimizer.state for optimizer in optimizers], [*map(_fused_state, optimizers)]
        _native.rebalance(blocks_of(parameters), blocks_of(states), blocks_of(fused), idle)
