"""`purge`."""

import gc
from typing import Any

import torch
from torch import nn

from elbowroom import _native
from elbowroom._batches import drop_batch
from elbowroom._freed import Freed, live_bytes, report
from elbowroom._optimizers import all_optimizers, clear_state, drop_unused_state, parameters_of
from elbowroom._parts import parts_of

_DEEPEST = 4
_MODULE_TABLES = frozenset(vars(nn.Module()))


def purge(obj: object, keep_optimizer: bool = True) -> Freed:
    """Drop the gradients, last batch, graphs and cached outputs of a model, an optimizer, a learner or a trainer.

    Between optimizer steps, training goes on as it would have. After a failed forward or backward pass, the retry
    starts clean. A tensor that a module keeps as an attribute may be its state, so it loses only its graph.

    Args:
        keep_optimizer: With False the optimizer's state goes too, and it starts afresh.
    """
    parts = parts_of(obj, "purge")
    before = live_bytes()
    modules = list(nn.Module.modules(parts.model)) if parts.model is not None else []
    parameters: list[torch.Tensor] = [
        found for module in modules for found in nn.Module.parameters(module, recurse=False)
    ]
    optimizers = parts.optimizers
    if parts.framework == "module":
        own = set(map(id, parameters))
        optimizers = [found for found in all_optimizers() if not own.isdisjoint(map(id, parameters_of(found)))]
    else:
        parameters += [found for optimizer in optimizers for found in parameters_of(optimizer)]

    has_failed = _native.release_tracebacks([obj, *modules, *optimizers])
    drop_batch(obj, parts.framework)
    for parameter in parameters:
        parameter.grad = None
    for optimizer in optimizers:
        (drop_unused_state if keep_optimizer else clear_state)(optimizer)
    callbacks = list(vars(obj).get("cbs", ())) if parts.framework == "fastai" else []
    for owner in (*modules, *callbacks):
        attributes = vars(owner)
        attributes.update({name: _detached(attributes[name]) for name in attributes.keys() - _MODULE_TABLES})
        _detached(attributes.get("_buffers"))
    if has_failed:
        gc.collect()
    return Freed(report(before - live_bytes(), None, []))


def _detached(value: Any, depth: int = 0) -> Any:
    """Lists and dicts are changed in place, since others may share them."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return value.detach() if _is_of_one_step(value) else value
    if depth < _DEEPEST and issubclass(kind, list | dict):
        for key, item in list(dict.items(value) if issubclass(kind, dict) else enumerate(value)):
            if (plain := _detached(item, depth + 1)) is not item:
                value[key] = plain
    elif depth < _DEEPEST and issubclass(kind, tuple):
        items = [_detached(item, depth + 1) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(kind, "_make", kind)(items)
    return value


def _is_of_one_step(tensor: torch.Tensor) -> bool:
    """A graph that saves nothing, such as a view of a weight, holds no memory and may serve every step."""
    try:
        stack: list[Any] = [tensor.grad_fn]
    except RuntimeError:  # One of several views of a weight that has changed since, as FSDP keeps.
        return False
    seen = set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            if any(name.startswith("_raw_saved_") for name in dir(node)):
                return True
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
    return False
