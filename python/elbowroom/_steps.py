"""Tells elbowroom of each optimizer step, and in a plain run warns once if memory keeps growing."""

import contextlib
import functools

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from elbowroom import _native
from elbowroom._saying import say

_watch: _native.GrowthWatch | None = None


@functools.cache
def follow_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def warn_of_growth() -> None:
    global _watch
    _watch = _native.GrowthWatch()


def leave_warning_to_a_callback() -> None:
    global _watch
    _watch = None


def _after_step(*_: object) -> None:
    global _watch
    if torch.compiler.is_compiling():
        return
    _native.mark_step()
    # An optimizer inside the backward pass steps once for each parameter.
    if _watch is not None and torch._C._current_graph_task_id() == -1:
        with contextlib.suppress(Exception):  # A warning is never worth the job.
            if warning := _watch.note_step():
                _watch = None
                say(warning)
