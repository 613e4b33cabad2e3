"""Tries a state on a copy of the model that has no data.

Hooks and `_load_from_state_dict` may rename, add and reshape entries, so only they can say whether it fits.
"""

import copy
import types
import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from elbowroom._checkpoints.state_names import State


def dry_run_load(model: nn.Module, state: State) -> tuple[list[str], list[str]] | None:
    """The missing and the unexpected names, or None if loading fails in some other way."""
    trial = State(state)
    vars(trial).update(copy.deepcopy(vars(state)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns that copying to the meta device does nothing.
        try:
            keys = nn.Module.load_state_dict(_meta_copy(model), trial, strict=False)
        except Exception:  # The user's hooks can raise anything.
            return None
    return keys.missing_keys, keys.unexpected_keys


def _meta_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    fields = vars(twin)
    fields.update({name: copy.copy(it) if type(it) in (dict, list, set) else it for name, it in vars(module).items()})
    fields["_parameters"] = {name: _without_data(tensor) for name, tensor in module._parameters.items()}
    fields["_buffers"] = {name: _without_data(tensor) for name, tensor in module._buffers.items()}
    fields["_modules"] = {name: None if child is None else _meta_copy(child) for name, child in module._modules.items()}
    fields["set_extra_state"] = lambda _: None
    for hooks in ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
        fields[hooks] = OrderedDict((key, _rebound(hook, module, twin)) for key, hook in getattr(module, hooks).items())
    return twin


def _rebound(hook: Any, module: nn.Module, twin: nn.Module) -> Any:
    if isinstance(hook, nn.modules.module._WrappedHook):
        return type(hook)(_rebound(hook.hook, module, twin), twin if hook.with_module else None)
    if isinstance(hook, types.MethodType) and hook.__self__ is module:
        return types.MethodType(hook.__func__, twin)
    return hook


def _without_data(tensor: Any) -> Any:
    if tensor is None:
        return None
    kind = type(tensor)
    if nn.parameter.is_lazy(tensor):
        return kind(requires_grad=False, device="meta", dtype=tensor.dtype)
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
