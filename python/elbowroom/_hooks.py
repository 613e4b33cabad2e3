"""Puts elbowroom's saved-tensor hooks in place, and out of the way of whatever they would disturb."""

import functools
import sys
from typing import Any

import torch

from elbowroom import _native

_autograd: Any = torch._C._autograd
_HOOKS = (_native.pack, _native.unpack)
_saw_compiled_autograd = False


def use_hooks(wanted: bool) -> None:
    """Keeps elbowroom's hooks at the bottom of this thread's stack, so that the user's and checkpointing's win."""
    if not _autograd._saved_tensors_hooks_is_enabled():
        return
    wanted = wanted and not _has_compiled_autograd() and _spare_custom_functions()
    if wanted:
        _yield_to_torch_func()
    _native.restack_hooks(_autograd, _HOOKS, wanted)


@functools.cache
def _yield_to_torch_func() -> None:
    """`torch.func` refuses to run under any hooks. The rest of such a pass falls back on spill pages."""
    disable = _autograd._saved_tensors_hooks_disable

    @functools.wraps(disable)
    def remove_hooks_and_disable(*args: Any, **kwargs: Any) -> None:
        use_hooks(False)
        disable(*args, **kwargs)

    _autograd._saved_tensors_hooks_disable = remove_hooks_and_disable


@functools.cache
def _spare_custom_functions() -> bool:
    """Returns whether it worked. With a torch where it does not, offloading stays off."""
    base: Any = torch._C._FunctionBase
    _native.spare_custom_functions(base.apply, _autograd, _HOOKS)

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(context: Any) -> bool:
            return bool(_autograd._top_saved_tensors_default_hooks(True) != _HOOKS)

    try:
        _autograd._push_saved_tensors_default_hooks(*_HOOKS)
        return bool(Probe.apply())  # type: ignore[no-untyped-call]
    finally:
        _autograd._pop_saved_tensors_default_hooks()


def _has_compiled_autograd() -> bool:
    """It would try to compile the hooks."""
    global _saw_compiled_autograd
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    _saw_compiled_autograd |= getattr(module, "compiled_autograd_enabled", False)
    return _saw_compiled_autograd
