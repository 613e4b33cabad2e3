"""Chooses the adapter for an object that the user passes."""

from typing import Any

from torch import nn

from elbowroom._frameworks import accelerate, lightning
from elbowroom._frameworks.base import PlainModel, PlainOptimizer, Trainer, TrainingObject
from elbowroom._frameworks.fastai import optimizer as fastai_optimizer
from elbowroom._frameworks.fastai.learner import FastaiLearner
from elbowroom._frameworks.optimizers import optimizer_classes
from elbowroom._frameworks.transformers.trainer import TransformersTrainer

_TRAINERS: tuple[type[Trainer], ...] = (FastaiLearner, lightning.LightningTrainer, TransformersTrainer)
_INNER_OPTIMIZERS = (accelerate.INNER_OPTIMIZER, lightning.INNER_OPTIMIZER, fastai_optimizer.INNER_OPTIMIZER)


def trainer_classes() -> tuple[type, ...]:
    return tuple(kind for adapter in _TRAINERS for kind in adapter.classes())


def training_object(obj: Any, action: str) -> TrainingObject:
    """Raises TypeError if no adapter knows `obj`. `action` is the verb for that message."""
    kind = type(obj)
    if issubclass(kind, nn.Module):
        return PlainModel(obj, obj, [])
    if issubclass(kind, optimizer_classes()):
        return PlainOptimizer(obj, None, [_unwrapped(obj)])
    for adapter in _TRAINERS:
        if issubclass(kind, adapter.classes()):
            model, optimizers = adapter.find_parts(obj)
            return adapter(obj, model, [_unwrapped(optimizer) for optimizer in optimizers if optimizer is not None])
    raise TypeError(
        f"cannot {action} a {kind.__name__}. Pass an nn.Module, an optimizer, a fastai Learner, or a Lightning or "
        "Transformers Trainer."
    )


def _unwrapped(optimizer: Any) -> Any:
    """The innermost optimizer, which has the state."""
    inner = map(vars(optimizer).get, _INNER_OPTIMIZERS)
    return next((_unwrapped(found) for found in inner if isinstance(found, optimizer_classes())), optimizer)
