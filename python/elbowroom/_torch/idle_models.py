"""Finds the models that a whole forward and backward pass does not use, so that they are spilled first.

A model is in use if the pass calls any of its modules, trains it, or names one of its weights in the training loop.
A wrong answer costs only time, because a spilled tensor still works.
"""

import contextlib
import sys
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_module_registration_hook

from elbowroom import _native
from elbowroom._torch.tensors import blocks_of

_PASSES_BETWEEN_CHECKS = 512
# The child under which `torch.compile(model)` keeps the model.
_COMPILED_CHILD = "_orig_mod"


class IdleModelFinder:
    def __init__(self) -> None:
        self._passes_to_wait = 0
        # Each top-level model, with its `_training_marks` from before the watched pass.
        self._watched: list[tuple[weakref.ref[nn.Module], list[int]]] = []
        self._called: set[int] = set()
        self._call_hook, self._compile_hooks = contextlib.ExitStack(), contextlib.ExitStack()
        # The answer for each model, until a pass that does not fit needs it.
        self._is_idle: list[tuple[weakref.ref[nn.Module], bool]] = []

    def end_pass(self, is_short_of_memory: bool) -> list[int]:
        """Returns the blocks of idle models, at the first pass that does not fit after one has been watched."""
        self._passes_to_wait -= 1
        self._stop_watching()
        if not (is_short_of_memory and _all_code_is_eager()):
            return []
        if self._passes_to_wait <= 0:
            self._start_watching()
            return []
        answers, self._is_idle = self._is_idle, []
        idle = blocks_of([model() for model, is_idle in answers if is_idle])
        used = blocks_of([model() for model, is_idle in answers if not is_idle]) if idle else []
        return list(set(idle).difference(used))

    def _start_watching(self) -> None:
        self._passes_to_wait = _PASSES_BETWEEN_CHECKS
        self._is_idle, self._called = [], set()
        modules = [module for module in _native.instances(nn.Module) if "_modules" in vars(module)]
        if any(_COMPILED_CHILD in vars(module)["_modules"] for module in modules):
            return
        children = {id(child) for module in modules for child in vars(module)["_modules"].values()}
        self._watched = [(weakref.ref(model), _training_marks(model)) for model in modules if id(model) not in children]
        # A compiled model warns about a global hook, and compiled code that saw one is compiled again when it goes.
        self._compile_hooks.enter_context(register_module_module_registration_hook(self._cancel_if_compiled))
        if (callbacks := getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)) is not None:
            self._compile_hooks.callback(_remove_start_callback, callbacks, self._cancel)
            callbacks.register_start_callback(self._cancel)
        # Global, because a hook on each module turns off torch's fast path for Transformer layers, changing results.
        self._call_hook.enter_context(register_module_forward_pre_hook(self._note_call))

    def _note_call(self, module: nn.Module, _inputs: object) -> None:
        if not torch.compiler.is_compiling():
            self._called.add(id(module))

    def _cancel_if_compiled(self, _parent: nn.Module, name: str, _child: object) -> None:
        # Dynamo fails if a hook that it has traced is removed before it has finished.
        if name == _COMPILED_CHILD and torch._guards.CompileContext.try_get() is None:
            self._cancel()

    def _cancel(self, *_: object) -> None:
        self._call_hook.close()
        self._watched = []

    def _stop_watching(self) -> None:
        self._call_hook.close()
        self._compile_hooks.close()
        watched, self._watched = self._watched, []
        for reference, marks in watched:
            if (model := reference()) is not None:
                is_called = not self._called.isdisjoint(map(id, nn.Module.modules(model)))
                is_used = is_called or marks != _training_marks(model) or _is_named_in_loop(model)
                self._is_idle.append((reference, not is_used))


def _remove_start_callback(callbacks: Any, callback: object) -> None:
    with contextlib.suppress(ValueError):  # `torch.compiler.reset()` has removed it.
        callbacks.remove_start_callback(callback)


def _training_marks(model: nn.Module) -> list[int]:
    """The version counters of its trained parameters and their gradients. Any training step changes them."""
    with torch._C.DisableTorchFunction():
        parameters = [found for found in nn.Module.parameters(model) if isinstance(found, nn.Parameter)]
        trained = [tensor for found in parameters if found.grad is not None for tensor in (found, found.grad)]
        return [tensor._version for tensor in trained if not tensor.is_inference()]


def _is_named_in_loop(model: nn.Module) -> bool:
    """Whether the running loop reads an attribute with the name of one of its tensors, as in `teacher.head.weight`."""
    from elbowroom._process.names_in_use import attributes_read_by_loop

    names = {
        name for module in nn.Module.modules(model) for name in (*module._parameters.keys(), *module._buffers.keys())
    }
    return bool(names) and not names.isdisjoint(attributes_read_by_loop())


def _all_code_is_eager() -> bool:
    """Compiled code and CUDA graphs use parameters with no Python call to show it."""
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch._dynamo.utils"].counters["frames"]:
            return False
    return not _native.has_captured()
