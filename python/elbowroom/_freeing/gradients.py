"""Drops gradients without changing the training that follows.

An optimizer skips a parameter whose gradient is None, but steps one whose gradient is zero. So a loop that zeroes its
gradients in place must get the dropped ones back as zeros, and a loop that sets them to None must not. Which it does
shows only at its next `zero_grad`, so that and the uses of `grad` are watched while any gradient is undecided.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn

from elbowroom import _native
from elbowroom._frameworks.fastai import optimizer as fastai_optimizer
from elbowroom._frameworks.optimizers import parameters_of
from elbowroom._patches.temporary import ZeroGrad, watch_gradient_resets


class _Group:
    """The parameters of one purge."""

    has_begun_backward = False


class _Dropped:
    """A parameter's dropped gradient. It is registered as a hook of the parameter, and lives as long as that does.

    One with no gradient only tells its group that backward has begun. It has no weak reference to the parameter, since
    `swap_tensors` would then refuse that.
    """

    def __init__(self, parameter: torch.Tensor, gradient: torch.Tensor | None, group: _Group) -> None:
        self.key, self.group = id(parameter), group
        self.had_gradient, self.is_sparse = gradient is not None, gradient is not None and gradient.is_sparse
        # A sign of a loop that zeroes gradients in a way that the watch does not see.
        self.was_written_in_place = gradient is not None and _was_written_in_place(gradient)
        requires_grad = parameter.requires_grad
        try:
            handle = parameter.requires_grad_().register_post_accumulate_grad_hook(self)  # type: ignore[no-untyped-call]
        finally:
            parameter.requires_grad_(requires_grad)
        self._hooks, self._number = handle.hooks_dict_ref, handle.id

    def __call__(self, parameter: torch.Tensor) -> None:
        """Runs when a backward pass has begun and no `zero_grad` has decided about this group."""
        with _lock:
            if not self.group.has_begun_backward:
                self.group.has_begun_backward = True
                if keys := {
                    one.key for one in _dropped.values() if one.group is self.group and one.was_written_in_place
                }:
                    _zero([tensor for tensor in _native.instances(torch.Tensor) if id(tensor) in keys])
            self.forget()

    def remember(self) -> None:
        if (hooks := self._hooks()) is not None:
            self.group.has_begun_backward = False
            hooks[self._number] = _dropped[self.key] = self
            _watch()

    def forget(self) -> None:
        (self._hooks() or {}).pop(self._number, None)
        _dropped.pop(self.key, None)
        if not _dropped:
            _undo_patches.close()


# By the parameter's id.
_dropped: weakref.WeakValueDictionary[int, _Dropped] = weakref.WeakValueDictionary()
_undo_patches = contextlib.ExitStack()
# Backward runs hooks on a thread for each device.
_lock = threading.RLock()


def drop_gradients(parameters: list[torch.Tensor], trained_with: list[torch.Tensor], has_cuda_graphs: bool) -> None:
    """Sets gradients to None. One that is part of a flat buffer, or that a CUDA graph may write to, is zeroed instead.

    The next backward pass may reach none of `parameters`, but only some of those in `trained_with`.
    """
    group = _Group()
    with _lock:
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if (gradient._base is not None and gradient.grad_fn is None) or (has_cuda_graphs and gradient.is_cuda):
                gradient.detach().zero_()
                continue
            _forget([parameter])
            parameter.grad = None
            if parameter.is_leaf and not parameter.is_inference():
                _Dropped(parameter, gradient, group).remember()
        everything = [*parameters, *trained_with]
        undecided = [dropped for parameter in everything if (dropped := _dropped.get(id(parameter)))]
        for dropped in undecided:
            dropped.group = group
        if any(dropped.was_written_in_place for dropped in undecided):
            for parameter in everything:
                if id(parameter) not in _dropped and parameter.requires_grad and parameter.is_leaf:
                    _Dropped(parameter, None, group).remember()


def save_undecided() -> Callable[[], None]:
    """Returns a function that makes the gradients which are undecided now undecided again."""
    undecided = list(_dropped.values())

    def restore() -> None:
        with _lock:
            for dropped in undecided:
                dropped.remember()

    return restore


def _was_written_in_place(gradient: torch.Tensor) -> bool:
    if gradient.is_inference():
        return False
    if gradient._version > 0:
        return True
    # `grad.data.zero_()` leaves the version alone. A subclass is not read, because that may need the other ranks.
    if type(gradient) is torch.Tensor:
        with contextlib.suppress(RuntimeError):  # It has no values, or the device is completely full.
            values = gradient._values() if gradient.is_sparse else gradient.detach()
            return not values.numel() or not torch.linalg.vector_norm(values, torch.inf)
    return False


def _forget(parameters: Iterable[torch.Tensor]) -> None:
    with _lock:
        for dropped in filter(None, [_dropped.get(id(parameter)) for parameter in parameters]):
            dropped.forget()


def _zero(parameters: Iterable[torch.Tensor]) -> None:
    with _lock, torch.no_grad():
        for parameter in parameters:
            if (dropped := _dropped.get(id(parameter))) is None:
                continue
            if parameter.grad is None and dropped.had_gradient:
                dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
                if dropped.is_sparse:
                    zeros = torch.zeros(parameter.shape, dtype=dtype, layout=torch.sparse_coo, device=parameter.device)
                else:
                    zeros = torch.zeros_like(parameter, dtype=dtype)
                parameter.grad = zeros
            if parameter.grad is not None:
                torch.autograd.graph.increment_version(parameter.grad)
            dropped.forget()


def _watch() -> None:
    zeroing_in_place = fastai_optimizer.classes_that_zero_in_place()
    classes = [
        ZeroGrad(nn.Module, nn.Module.parameters, sets_to_none=True),
        ZeroGrad(torch.optim.Optimizer, parameters_of, sets_to_none=True),
        *(ZeroGrad(kind, parameters_of, sets_to_none=False) for kind in zeroing_in_place),
    ]
    watch_gradient_resets(_undo_patches, classes, on_replace=_forget, on_zero=_zero)
