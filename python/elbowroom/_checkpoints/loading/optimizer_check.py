"""Checks a checkpoint against torch's and fastai's optimizers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._checkpoints.shards import shard_problems
from elbowroom._checkpoints.trees import Route, mappings_in, unreadable
from elbowroom._frameworks.fastai import optimizer as fastai_optimizer

# State that has the parameter's shape. Other state may be factored, flattened or quantised.
_ELEMENTWISE = {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
_ELEMENTWISE |= {"momentum_buffer", "prev", "sqr_avg", "square_avg", "step_size", "sum"}


def find_optimizer_states(contents: object) -> list[tuple[Route, Mapping[str, Any]]]:
    return [
        (route, found)
        for route, found in mappings_in(contents)
        if "state" in found and ("param_groups" in found or fastai_optimizer.SETTINGS_KEY in found)
    ]


def groups_of(optimizer: Any) -> list[list[torch.Tensor]]:
    return [list(group["params"]) for group in optimizer.param_groups]


class OptimizerState:
    """A saved state, checked against an optimizer. Making one changes nothing."""

    def __init__(self, optimizer: Any, saved: Mapping[str, Any]) -> None:
        self.optimizer, self.saved = optimizer, saved
        self._is_torch = isinstance(optimizer, torch.optim.Optimizer)
        self._groups = groups_of(optimizer)
        self._parameters = [parameter for group in self._groups for parameter in group]
        try:
            self.problems = list(self._problems())
        except (AttributeError, KeyError, TypeError) as error:
            self.problems = [f"its state is malformed ({type(error).__name__}: {error})"]

    def require_fit(self, path: object, remedy: str) -> None:
        if self.problems:
            raise CheckpointError(
                f"the optimizer state in {path} does not fit this {type(self.optimizer).__name__}: "
                f"{listed(self.problems, 3)}. Nothing was changed. {remedy}"
            )

    def _problems(self) -> Iterator[str]:
        saved = self.saved
        if ("param_groups" in saved) != self._is_torch:
            yield f"it is that of a {'fastai' if self._is_torch else 'torch'} optimizer"
            return
        settings = saved["param_groups" if self._is_torch else fastai_optimizer.SETTINGS_KEY]
        if self._is_torch:
            sizes, own_sizes = [len(group["params"]) for group in settings], list(map(len, self._groups))
            if sizes != own_sizes:
                yield f"it has groups of {sizes} parameters, not {own_sizes}"
                return
            states = [saved["state"].get(key, {}) for group in settings for key in group["params"]]
            # Boolean options are left out, since torch gives a default to those that an older version lacked.
            needed = {
                name
                for name, value in self.optimizer.defaults.items()
                if value is not None and not isinstance(value, bool)
            }
        else:
            states, needed = saved["state"], fastai_optimizer.setting_names(self.optimizer)
            if (len(states), len(settings)) != (len(self._parameters), len(self._groups)):
                yield (
                    f"it has {len(states)} parameters in {len(settings)} groups, "
                    f"not {len(self._parameters)} in {len(self._groups)}"
                )
                return
        if lacking := sorted({name for group in settings for name in needed - group.keys()}):
            yield f"it lacks {listed(lacking)}, so it is from another kind of optimizer"
        for number, (parameter, state) in enumerate(zip(self._parameters, states, strict=True)):
            yield from self._shape_problems(number, parameter, state)
        yield from (f"it {problem}" for problem in unreadable(saved))

    def _shape_problems(self, number: int, parameter: torch.Tensor, state: Mapping[str, Any]) -> Iterator[str]:
        if torch.nn.parameter.is_lazy(parameter):
            return
        present = self.optimizer.state.get(parameter, {})
        for name, value in state.items():
            like = present.get(name, parameter if name in _ELEMENTWISE else None)
            if not isinstance(value, torch.Tensor):
                continue
            if isinstance(like, torch.Tensor) and value.shape != like.shape:
                yield f"{name} of parameter {number} has shape {list(value.shape)}, not {list(like.shape)}"
            elif value.ndim and value.shape == parameter.shape:
                yield from shard_problems(f"{name} of parameter {number}", parameter, value)
