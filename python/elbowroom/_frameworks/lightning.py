"""The adapter for Lightning, under both of its package names. Its callback is the module `elbowroom.lightning`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from elbowroom import _native
from elbowroom._frameworks.base import Action, Trainer
from elbowroom._optional import loaded_class
from elbowroom._torch.grad_scaler import reset_grad_scaler

# The attribute in which its optimizer wrapper keeps the real optimizer.
INNER_OPTIMIZER = "_optimizer"
# The file and the function that search for the largest batch. Nothing spills while it runs.
BATCH_SIZE_SEARCH = ("tuner/batch_size_scaling.py", "_scale_batch_size")


class LightningTrainer(Trainer):
    writes_on_every_rank = True

    @staticmethod
    def classes() -> tuple[type, ...]:
        packages = ("lightning.pytorch", "pytorch_lightning")
        return tuple(kind for package in packages for kind in loaded_class(f"{package}.trainer.trainer", "Trainer"))

    @staticmethod
    def find_parts(trainer: Any) -> tuple[nn.Module | None, list[Any]]:
        return trainer.lightning_module, trainer.optimizers

    def require_model(self) -> None:
        if self.model is None:
            raise ValueError(
                "this Trainer has no model until it has fitted or validated one. Pass the LightningModule."
            )

    def drop_batch(self) -> None:
        trainer = self.obj
        if _native.is_running(trainer):
            return
        reset_grad_scaler(getattr(trainer.precision_plugin, "scaler", None))
        epochs = trainer.fit_loop.epoch_loop
        for loop in (
            trainer.fit_loop,
            epochs,
            epochs.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            if (fetcher := vars(loop).get("_data_fetcher")) is not None:
                fetcher.batches = []
            if (results := vars(loop).get("_results")) is not None:
                results.batch = None
        trainer.predict_loop._predictions = []

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.obj.lr_scheduler_configs]

    def is_writer(self) -> bool:
        return bool(self.obj.is_global_zero)

    def write_file(self, path: Path, action: Action) -> int:
        """It avoids `Trainer.save_checkpoint`, which builds the whole file in host memory first."""
        from elbowroom._checkpoints.writing.atomic_file import write_torch_file

        checkpoint = self.obj._checkpoint_connector.dump_checkpoint(weights_only=action == "export")
        size = write_torch_file(path, checkpoint) if self.is_writer() else 0
        self.obj.strategy.barrier("elbowroom.save")
        return size


def detach_from_trainer(model: object, trainer: object) -> None:
    """Removes a LightningModule's reference to `trainer`, if it has one."""
    if vars(model).get("_trainer") is trainer:
        vars(model)["_trainer"] = None


def is_checkpoint(contents: Mapping[Any, Any]) -> bool:
    return "pytorch-lightning_version" in contents


def key_of_unaveraged_weights(contents: Mapping[Any, Any]) -> str | None:
    """The key of the model's own weights, if the `WeightAveraging` callback has put the average in `state_dict`."""
    return "current_model_state" if "averaging_state" in contents and "current_model_state" in contents else None
