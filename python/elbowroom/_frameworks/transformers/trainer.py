"""Transformers' `Trainer`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from elbowroom import _native
from elbowroom._frameworks import accelerate
from elbowroom._frameworks.base import Action, Trainer
from elbowroom._optional import loaded_class

# The methods through which an error in a step passes.
STEP_METHODS = ("training_step", "prediction_step")


class TransformersTrainer(Trainer):
    saves_to_directory = True

    @staticmethod
    def classes() -> tuple[type, ...]:
        return loaded_class("transformers.trainer", "Trainer")

    @staticmethod
    def find_parts(trainer: Any) -> tuple[nn.Module | None, list[Any]]:
        return trainer.model, [trainer.optimizer]

    def drop_batch(self) -> None:
        if not _native.is_running(self.obj):
            accelerate.reset_after_failed_step(vars(self.obj).get("accelerator"))

    def schedulers(self) -> list[Any]:
        return [self.obj.lr_scheduler] if self.obj.lr_scheduler else []

    @contextlib.contextmanager
    def creating_optimizer(self) -> Iterator[None]:
        self.obj.create_optimizer()
        try:
            yield
        except BaseException:
            self.obj.optimizer = None
            raise

    def global_step(self) -> int:
        return int(self.obj.state.global_step)

    def is_writer(self) -> bool:
        return bool(self.obj.args.should_save)

    def prepare_directory_save(self) -> None:
        from elbowroom._frameworks.transformers.saving import post_random_state

        post_random_state(self.obj)

    def write_file(self, path: Path, action: Action) -> int | None:
        from elbowroom._checkpoints.writing.atomic_file import write_torch_file
        from elbowroom._frameworks.transformers.saving import training_state

        if action == "export":
            return None
        return write_torch_file(path, {"model": self.obj.model.state_dict(), **training_state(self.obj)})
