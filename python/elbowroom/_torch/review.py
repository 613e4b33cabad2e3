"""The review of spilling between steps: it tells the allocator what only the framework knows."""

import functools
from typing import Any

import torch

from elbowroom import _native
from elbowroom._torch.idle_models import Census, Optimizers
from elbowroom._torch.tensors import blocks_of

_optimizers = Optimizers()
_census = Census()


def review(after_backward: bool) -> None:
    if torch._C._current_graph_task_id() != -1:
        return  # Inside another backward, whose threads are still at work.
    idle: list[int] = []
    if after_backward:
        _native.end_pass()
        if _native.is_offloading():
            _follow_checkpoints()
        idle = _census.advance(_native.is_strained())
    if _native.end_step() or idle:
        optimizers = _optimizers.find()
        parameters = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        _native.rebalance(blocks_of(parameters), blocks_of([optimizer.state for optimizer in optimizers]), idle)


@functools.cache
def _follow_checkpoints() -> None:
    """In newer torches `checkpoint` saves its inputs with no node, where the seam would not find them."""
    import torch.utils.checkpoint

    module: Any = torch.utils.checkpoint
    if (save := getattr(module, "_make_saved_tensor", None)) is None:
        return

    def save_and_note(*args: Any, **kwargs: Any) -> Any:
        saved = save(*args, **kwargs)
        _native.note_saved_tensor(saved)
        return saved

    module._make_saved_tensor = save_and_note
