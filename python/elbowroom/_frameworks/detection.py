"""Finds the model and the optimizers in whatever a user trains with. No framework is imported here."""

import dataclasses
import sys
from typing import Any, Literal

import torch
from torch import nn

Framework = Literal["module", "optimizer", "fastai", "lightning", "transformers"]

_TRAINERS: list[tuple[Framework, str, str]] = [
    ("fastai", "fastai.learner", "Learner"),
    ("lightning", "lightning.pytorch.trainer.trainer", "Trainer"),
    ("lightning", "pytorch_lightning.trainer.trainer", "Trainer"),
    ("transformers", "transformers.trainer", "Trainer"),
]


@dataclasses.dataclass(frozen=True)
class Parts:
    framework: Framework
    model: nn.Module | None
    optimizers: list[Any]  # Torch's or fastai's, without their wrappers.

    def require_trainers_model(self) -> None:
        if self.framework == "lightning" and self.model is None:
            raise ValueError(
                "this Trainer has no model until it has fitted or validated one. Pass the LightningModule."
            )


def loaded_class(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`. Empty if the program has not imported the module, and so can have no instance."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if isinstance(found, type) else ()


def optimizer_classes() -> tuple[type, ...]:
    return (torch.optim.Optimizer, *loaded_class("fastai.optimizer", "_BaseOptimizer"))


def trainer_classes() -> tuple[type, ...]:
    return tuple(kind for _, *where in _TRAINERS for kind in loaded_class(*where))


def parts_of(value: Any, action: str) -> Parts:
    """`action` is the verb for the error, if `value` is nothing that elbowroom knows."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        return Parts("module", value, [])
    if issubclass(kind, optimizer_classes()):
        return Parts("optimizer", None, _unwrapped([value]))
    match next((name for name, *where in _TRAINERS if issubclass(kind, loaded_class(*where))), None):
        case "fastai":
            return Parts("fastai", value.model, _unwrapped([value.opt]))
        case "lightning":
            return Parts("lightning", value.lightning_module, _unwrapped(value.optimizers))
        case "transformers":
            return Parts("transformers", value.model, _unwrapped([value.optimizer]))
    raise TypeError(
        f"cannot {action} a {kind.__name__}. Pass an nn.Module, an optimizer, a fastai Learner, or a Lightning or "
        "Transformers Trainer."
    )


def _unwrapped(optimizers: list[Any]) -> list[Any]:
    """Accelerate's and Lightning's wrappers, and fastai's, keep the optimizer that has the state in an attribute."""

    def unwrap(optimizer: Any) -> Any:
        inner = (vars(optimizer).get(name) for name in ("optimizer", "_optimizer", "opt"))
        return next((unwrap(found) for found in inner if isinstance(found, optimizer_classes())), optimizer)

    return [unwrap(optimizer) for optimizer in optimizers if optimizer is not None]
