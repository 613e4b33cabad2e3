"""The one interface through which `load`, `save`, `export`, `purge` and `destroy` see what the user passes."""

from __future__ import annotations

import abc
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn

Action = Literal["save", "export"]


class TrainingObject:
    """A model, an optimizer or a trainer. The methods' defaults are right for plain torch objects."""

    # Whether a path without a file suffix means a Transformers directory, whatever the model is.
    saves_to_directory = False
    # Whether `write_file` must be called on every rank, and not only where `is_writer`.
    writes_on_every_rank = False

    def __init__(self, obj: Any, model: nn.Module | None, optimizers: list[Any]) -> None:
        """`optimizers` are torch's or fastai's, without their wrappers."""
        self.obj, self.model, self.optimizers = obj, model, optimizers

    def require_model(self) -> None:
        """Raises ValueError if it is a trainer that has no model yet."""

    def drop_batch(self) -> None:
        """Drops what it keeps of its last batch."""

    def callbacks(self) -> list[Any]:
        """Its callbacks, if their attributes may hold autograd graphs."""
        return []

    def schedulers(self) -> list[Any]:
        return []

    def outer_optimizer(self) -> Any:
        """The optimizer with its wrapper, if that wrapper may have state of its own."""
        return self.obj

    def creating_optimizer(self) -> contextlib.AbstractContextManager[None] | None:
        """A context that makes its optimizer, and removes it again after an error. None if it cannot make one."""
        return None

    def global_step(self) -> int | None:
        """The step count that it writes to a checkpoint directory."""
        return None

    def path_to_read(self, path: Path) -> Path:
        return path

    def path_to_write(self, path: Path, action: Action) -> Path:
        return path

    def is_writer(self) -> bool:
        """Whether this rank is the one that writes checkpoints."""
        return True

    def prepare_directory_save(self) -> None:
        """Runs on every rank, before one of them saves a directory."""

    def write_file(self, path: Path, action: Action) -> int | None:
        """Writes the framework's own file format and returns the size. None means: write only the weights."""
        return None


class PlainModel(TrainingObject):
    """An `nn.Module`."""


class PlainOptimizer(TrainingObject):
    """An optimizer, or a wrapper of one."""


class Trainer(TrainingObject, abc.ABC):
    """A framework's object that owns a model and its optimizers."""

    @staticmethod
    @abc.abstractmethod
    def classes() -> tuple[type, ...]:
        """The framework's trainer classes. It is empty if the program has not imported the framework."""

    @staticmethod
    @abc.abstractmethod
    def find_parts(trainer: Any) -> tuple[nn.Module | None, list[Any]]:
        """The model and the optimizers. An optimizer may be wrapped, or None if it is not made yet."""
