"""Torch's and fastai's optimizers, behind one set of functions."""

from collections.abc import Iterable
from typing import Any

import torch

from elbowroom import _native
from elbowroom._frameworks.fastai import optimizer as fastai_optimizer

# The key that each of torch's optimizers adds last to a parameter's state. Adafactor adds one of two.
_LAST_STATE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "SparseAdam"), ("exp_avg_sq",)),
    "ASGD": ("ax",),
    "Adadelta": ("acc_delta",),
    "Adafactor": ("col_var", "variance"),
    "Adamax": ("exp_inf",),
    "RMSprop": ("square_avg",),
    "Rprop": ("step_size",),
}
# The keys that follow such a key, by the option that asks for each.
_OPTIONAL_STATE = {
    "exp_avg_sq": {"amsgrad": "max_exp_avg_sq"},
    "square_avg": {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


def optimizer_classes() -> tuple[type, ...]:
    return (torch.optim.Optimizer, *fastai_optimizer.classes())


def all_optimizers() -> list[Any]:
    """Every optimizer in the process, without the wrappers around them."""
    found: list[Any] = []
    for kind in optimizer_classes():
        found += _native.instances(kind)
    return [optimizer for optimizer in found if "state" in vars(optimizer) and parameter_lists(optimizer)]


def parameter_lists(optimizer: Any) -> list[list[torch.Tensor]]:
    """The optimizer's own lists of parameters, so that they can be changed."""
    if lists := fastai_optimizer.parameter_lists(optimizer):
        return lists
    return [group["params"] for group in vars(optimizer).get("param_groups", ())]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in parameter_lists(optimizer) for parameter in group]


def clear_state(optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
    """Resets the state of these parameters to that of a new optimizer. The others keep their state."""
    chosen = set(map(id, parameters))
    if isinstance(optimizer, torch.optim.LBFGS) and not chosen.issuperset(map(id, parameters_of(optimizer))):
        return  # It has one state for all its parameters.
    for parameter, entry in [item for item in optimizer.state.items() if id(item[0]) in chosen]:
        if isinstance(optimizer, torch.optim.Adagrad):
            # Adagrad makes its state in its constructor, and not at its first step.
            entry["step"].zero_()
            start = optimizer.defaults["initial_accumulator_value"]
            entry["sum"].fill_(complex(start, start) if parameter.is_complex() else start)
        elif isinstance(optimizer, torch.optim.Optimizer):
            del optimizer.state[parameter]
        else:
            fastai_optimizer.clear_state(optimizer, parameter)
    if isinstance(optimizer, torch.optim.Optimizer) and chosen.issuperset(map(id, parameters_of(optimizer))):
        # Some optimizers keep more state under keys that are not parameters.
        for key in [key for key in optimizer.state if id(key) not in chosen]:
            del optimizer.state[key]


def drop_partial_state(optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
    """Drops the incomplete state that a failed first step left. Torch would treat it as complete."""
    names = [kind.__name__ for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim")]
    if (last := next((_LAST_STATE[name] for name in names if name in _LAST_STATE), None)) is None:
        return
    chosen = set(map(id, parameters))
    for group in optimizer.param_groups:
        optional = [key for option, key in _OPTIONAL_STATE.get(last[0], {}).items() if group.get(option)]
        for entry in (optimizer.state.get(parameter) for parameter in group["params"] if id(parameter) in chosen):
            is_whole = not entry or (any(key in entry for key in last) and all(key in entry for key in optional))
            if not is_whole and "step" in entry and not entry["step"]:
                entry.clear()


def forget(optimizer: Any, parameters: set[int]) -> None:
    """Removes the parameters with these ids, and their state."""
    for named in vars(optimizer).get("param_groups", ()):
        if "param_names" in named:
            pairs = zip(named["param_names"], named["params"], strict=False)
            named["param_names"] = [name for name, parameter in pairs if id(parameter) not in parameters]
    for group in parameter_lists(optimizer):
        for parameter in group:
            if id(parameter) in parameters:
                optimizer.state.pop(parameter, None)
        group[:] = [parameter for parameter in group if id(parameter) not in parameters]
