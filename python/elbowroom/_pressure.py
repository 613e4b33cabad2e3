"""The review of spilling between steps: it tells the allocator what only the framework knows."""

import torch

from elbowroom import _native
from elbowroom._census import Census, Optimizers
from elbowroom._hooks import use_hooks
from elbowroom._tensors import blocks_of

_optimizers = Optimizers()
_census = Census()


def review(after_backward: bool) -> None:
    if torch._C._current_graph_task_id() != -1:
        return  # Inside another backward, whose threads are still at work.
    idle: list[int] = []
    if after_backward:
        use_hooks(_native.end_pass())
        idle = _census.advance(_native.is_strained())
    if (_native.end_step() or idle) and not _unseen_threads_may_be_working() and _native.others_are_waiting():
        optimizers = _optimizers.find()
        parameters = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        _native.rebalance(blocks_of(parameters), blocks_of([optimizer.state for optimizer in optimizers]), idle)


def _unseen_threads_may_be_working() -> bool:
    """Unlike NCCL, Gloo and MPI read and write tensors on threads that Python cannot see."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    backends = (entry.partition(":") for entry in distributed.get_backend_config().split(","))
    return any(_native.manages(device) and backend != "nccl" for device, _, backend in backends)
