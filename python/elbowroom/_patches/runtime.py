"""What an install changes on torch's Python side, each once."""

from __future__ import annotations

import atexit
import functools
import sys

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


@functools.cache
def follow_torch() -> None:
    import torch

    from elbowroom._patches.raw_pointers import follow_exports
    from elbowroom._torch.optimizer_steps import register_step_hooks
    from elbowroom._torch.review import review
    from elbowroom._torch.sharing import follow_sent_tensors

    autograd: Any = torch.autograd
    run, current_task = autograd._engine_run_backward, torch._C._current_graph_task_id
    autograd._engine_run_backward = _native.ReviewedBackward(run, review, current_task)
    follow_exports()
    register_step_hooks()
    follow_sent_tensors()
    torch.OutOfMemoryError.__str__ = _with_whole_diagnosis  # type: ignore[method-assign, assignment]
    atexit.register(_native.prepare_for_exit)


def _with_whole_diagnosis(error: RuntimeError) -> str:
    text = RuntimeError.__str__(error)
    try:
        return _native.complete_diagnosis(error, text) or text
    except KeyboardInterrupt:
        raise
    except BaseException:  # Even a panic must not hide the error.
        return text


@functools.cache
def narrow_mem_get_info() -> None:
    """`device_map="auto"` plans from `mem_get_info`, which asks the driver and would overlook the budget."""
    from traceback import walk_stack

    import torch

    runtime: Any = torch._C._cudart  # type: ignore[attr-defined]
    from_driver = runtime.cudaMemGetInfo

    def within_budget(device: int) -> tuple[int, int]:
        free, total = from_driver(device)
        free, total = _native.within_budget(free, total, torch.cuda.memory_reserved(device))
        # Transformers allocates up to the total less 1.2 GiB, and does not expect a card that small.
        callers = (frame.f_code.co_name for frame, _ in walk_stack(sys._getframe()))
        if total < 2**31 and "caching_allocator_warmup" in callers:
            return free, 2**31
        return free, total

    runtime.cudaMemGetInfo = within_budget
