"""fastai's optimizers, which are not subclasses of torch's, and their saved state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from elbowroom._optional import loaded_class

# The attribute in which its optimizer wrappers keep the real optimizer.
INNER_OPTIMIZER = "opt"
# The key of each group's settings in a saved state. Torch's is "param_groups".
SETTINGS_KEY = "hypers"
# fastcore's list, which a saved state names.
LIST_CLASS = "fastcore.foundation.L"


class SavedList(list[Any]):
    """What `LIST_CLASS` is unpickled as, so that reading a checkpoint imports nothing."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.extend(state["items"])


def classes() -> tuple[type, ...]:
    """The base class of its optimizers and their wrappers."""
    return loaded_class("fastai.optimizer", "_BaseOptimizer")


def classes_that_zero_in_place() -> tuple[type, ...]:
    """Those whose `zero_grad` fills gradients with zeros, and does not set them to None."""
    return loaded_class("fastai.optimizer", "Optimizer")


def parameter_lists(optimizer: Any) -> list[list[torch.Tensor]]:
    """The optimizer's own lists, so that they can be changed. It is empty for any other optimizer."""
    return [getattr(group, "items", group) for group in vars(optimizer).get("param_lists") or ()]


def clear_state(optimizer: Any, parameter: torch.Tensor) -> None:
    entry = optimizer.state[parameter]
    optimizer.state[parameter] = {key: entry[key] for key in optimizer._keep_on_clear if key in entry}


def setting_names(optimizer: Any) -> set[str]:
    return set(optimizer.hypers[0])


def load_state(optimizer: Any, states: list[Any], settings: list[Any]) -> None:
    """`states` has an entry for each parameter, and `settings` has one for each group."""
    optimizer.load_state_dict({"state": states, SETTINGS_KEY: type(optimizer.param_lists)(settings)})


class SlowWeights:
    """The state of a `Lookahead` wrapper. For any other object there is none, and the methods do nothing."""

    def __init__(self, wrapper: Any) -> None:
        self._lookahead: Any = wrapper if isinstance(wrapper, loaded_class("fastai.optimizer", "Lookahead")) else None

    def __iter__(self) -> Iterator[torch.Tensor]:
        groups = self._lookahead.slow_weights if self._lookahead is not None else None
        return (weight for group in groups or () for weight in group)

    def load(
        self, saved: Mapping[str, Any], groups: list[list[torch.Tensor]], copy_for: Callable[[Any, torch.Tensor], Any]
    ) -> None:
        """It first takes the file's own tensors, so that the values are right even if a copy fails."""
        if self._lookahead is None:
            return
        slow = [list(group) for group in saved.get("slow_weights") or ()]
        self._lookahead.count, self._lookahead.slow_weights = (saved["count"], slow) if slow else (0, None)
        for weights, group in zip(slow, groups, strict=False):
            weights[:] = map(copy_for, weights, group)
