"""Checks a checkpoint against torch's and fastai's optimizers, and then replaces their state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elbowroom._checkpoints.outcomes import CheckpointError, listed
from elbowroom._checkpoints.trees import Route, mapped, mappings_in, owned, tensors, unreadable
from elbowroom._parts import loaded_class
from elbowroom._tensors import storages_in

# State with an element for each of the parameter's. Other state may be factored, flattened or quantised.
_ELEMENTWISE = {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
_ELEMENTWISE |= {"momentum_buffer", "prev", "sqr_avg", "square_avg", "step_size", "sum"}


def find_optimizer_states(contents: object) -> list[tuple[Route, Mapping[str, Any]]]:
    return [
        (route, found)
        for route, found in mappings_in(contents, depth=3)
        if "state" in found and ("param_groups" in found or "hypers" in found)
    ]


def groups_of(optimizer: Any) -> list[list[torch.Tensor]]:
    return [list(group["params"]) for group in optimizer.param_groups]


class OptimizerState:
    """Making one changes nothing. `wrapper` is what the user holds, which for fastai's Lookahead has state too."""

    def __init__(self, optimizer: Any, saved: Mapping[str, Any], wrapper: Any = None) -> None:
        self._optimizer, self._saved = optimizer, saved
        self._is_torch = isinstance(optimizer, torch.optim.Optimizer)
        self._lookahead: Any = wrapper if isinstance(wrapper, loaded_class("fastai.optimizer", "Lookahead")) else None
        self._groups = groups_of(optimizer)
        self._parameters = [parameter for group in self._groups for parameter in group]
        try:
            self.faults = list(self._faults())
        except (AttributeError, KeyError, TypeError) as error:
            self.faults = [f"its state is malformed ({type(error).__name__}: {error})"]

    def require_fit(self, path: object, remedy: str) -> None:
        if self.faults:
            raise CheckpointError(
                f"the optimizer state in {path} does not fit this {type(self._optimizer).__name__}: "
                f"{listed(self.faults, 3)}. Nothing was changed. {remedy}"
            )

    def _faults(self) -> Iterator[str]:
        saved = self._saved
        if ("param_groups" in saved) != self._is_torch:
            yield f"it is that of a {'fastai' if self._is_torch else 'torch'} optimizer"
            return
        settings = saved["param_groups" if self._is_torch else "hypers"]
        if self._is_torch:
            sizes, own_sizes = [len(group["params"]) for group in settings], list(map(len, self._groups))
            if sizes != own_sizes:
                yield f"it has groups of {sizes} parameters, not {own_sizes}"
                return
            states = [saved["state"].get(key, {}) for group in settings for key in group["params"]]
            # Switches are left out, since torch gives a default to those that an older version lacked.
            needed = {
                name
                for name, value in self._optimizer.defaults.items()
                if value is not None and not isinstance(value, bool)
            }
        else:
            states, needed = saved["state"], set(self._optimizer.hypers[0])
            if (len(states), len(settings)) != (len(self._parameters), len(self._groups)):
                yield (
                    f"it has {len(states)} parameters in {len(settings)} groups, "
                    f"not {len(self._parameters)} in {len(self._groups)}"
                )
                return
        if lacking := sorted({name for group in settings for name in needed - group.keys()}):
            yield f"it lacks {listed(lacking)}, so it is from another kind of optimizer"
        for number, (parameter, state) in enumerate(zip(self._parameters, states, strict=True)):
            yield from self._shape_faults(number, parameter, state)
        yield from (f"it {fault}" for fault in unreadable(saved))

    def _shape_faults(self, number: int, parameter: torch.Tensor, state: Mapping[str, Any]) -> Iterator[str]:
        if torch.nn.parameter.is_lazy(parameter):
            return
        present = self._optimizer.state.get(parameter, {})
        for name, value in state.items():
            like = present.get(name, parameter if name in _ELEMENTWISE else None)
            if isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor) and value.shape != like.shape:
                yield f"{name} of parameter {number} has shape {list(value.shape)}, not {list(like.shape)}"

    def present(self) -> list[torch.Tensor]:
        """The tensors of the state that the optimizer has now."""
        slow = self._lookahead.slow_weights if self._lookahead is not None else None
        return [*tensors(list(self._optimizer.state.values())), *(it for group in slow or () for it in group)]

    def drop(self) -> None:
        self._optimizer.state.clear()
        if self._lookahead is not None:
            self._lookahead.count, self._lookahead.slow_weights = 0, None

    def fill(self) -> None:
        self._fill_torch() if self._is_torch else self._fill_fastai()
        if self._lookahead is not None and self._saved.get("slow_weights"):
            self._lookahead.count = self._saved["count"]
            self._lookahead.slow_weights = [
                [_placed(slow, parameter) for slow, parameter in zip(*pair, strict=True)]
                for pair in zip(self._saved["slow_weights"], self._groups, strict=True)
            ]

    def _fill_torch(self) -> None:
        optimizer, saved = self._optimizer, mapped(self._saved, lambda tensor: tensor)
        in_file = storages_in(saved["state"]).keys()
        for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for name, value in group.items():
                if isinstance(value, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
                    group[name] = value.to(own[name].device)

        def own_copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.is_cpu and not in_file.isdisjoint(storages_in(tensor)) else tensor

        # The optimizer knows each entry's device and type. It keeps the file's tensor where they are right already.
        try:
            optimizer.load_state_dict(saved)
        finally:
            for key, state in optimizer.state.items():
                optimizer.state[key] = mapped(state, own_copy)

    def _fill_fastai(self) -> None:
        pairs = zip(self._saved["state"], self._parameters, strict=True)
        states = [_placed(state, parameter) for state, parameter in pairs]
        hypers = type(self._optimizer.param_lists)(owned(self._saved["hypers"]))
        self._optimizer.load_state_dict({"state": states, "hypers": hypers})


def _placed(state: Any, parameter: torch.Tensor) -> Any:
    def place(tensor: torch.Tensor) -> torch.Tensor:
        converts = tensor.is_floating_point() and parameter.is_floating_point()
        return tensor.detach().to(parameter.device, parameter.dtype if converts else tensor.dtype, copy=True)

    return mapped(state, place)
