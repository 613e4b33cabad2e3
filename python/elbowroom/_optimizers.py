"""Torch's and fastai's optimizers, behind one set of functions."""

from typing import Any

import torch

from elbowroom import _native
from elbowroom._parts import optimizer_classes


def all_optimizers() -> list[Any]:
    """Without the wrappers, which forward to one that is found too."""
    found: list[Any] = []
    for kind in optimizer_classes():
        found += _native.instances(kind)
    return [optimizer for optimizer in found if "state" in vars(optimizer) and parameter_lists(optimizer)]


def parameter_lists(optimizer: Any) -> list[list[torch.Tensor]]:
    """The lists themselves, so that they can be changed."""
    state = vars(optimizer)
    groups = state.get("param_lists") or [group["params"] for group in state.get("param_groups", ())]
    return [getattr(group, "items", group) for group in groups]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in parameter_lists(optimizer) for parameter in group]


def clear_state(optimizer: Any) -> None:
    """Afterwards it steps as a new one would."""
    if isinstance(optimizer, torch.optim.Adagrad):
        # It makes its state when it is made, and not at its first step.
        for entry in optimizer.state.values():
            entry["step"].zero_()
            entry["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    elif isinstance(optimizer, torch.optim.Optimizer):
        optimizer.state.clear()
    else:
        optimizer.clear_state()


def drop_unused_state(optimizer: Any) -> None:
    """A first step that failed may have made half of a parameter's state, and torch would take it for the whole."""
    is_torchs = any(kind.__module__.startswith("torch.optim.") for kind in type(optimizer).__mro__[:-2])
    if is_torchs and not isinstance(optimizer, torch.optim.Adagrad):
        for entry in optimizer.state.values():
            if torch.is_tensor(entry.get("step")) and not entry["step"].any():
                entry.clear()


def forget(optimizer: Any, parameters: set[int]) -> None:
    """Takes the parameters with these ids out, with their state."""
    for group in parameter_lists(optimizer):
        for parameter in group:
            if id(parameter) in parameters:
                optimizer.state.pop(parameter, None)
        group[:] = [parameter for parameter in group if id(parameter) not in parameters]
