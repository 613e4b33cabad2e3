"""The callback for Transformers' Trainer."""

from typing import Any

from elbowroom import _native
from elbowroom._frameworks.epoch_monitor import COLUMN, EpochMonitor
from elbowroom._frameworks.transformers.trainer import STEP_METHODS
from elbowroom._optional import needing
from elbowroom._patches.temporary import ErrorGuard

with needing("transformers", "elbowroom.transformers"):
    from transformers import Trainer, TrainerCallback

__all__ = ["MemoryCallback"]


class MemoryCallback(TrainerCallback):  # type: ignore[misc]
    """Logs each epoch's peak, frees a failed or interrupted step, and warns of a leak."""

    def __init__(self) -> None:
        self._epochs = EpochMonitor()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epochs.begin_fit()
        for trainer in _trainers(state):
            for name in STEP_METHODS:
                ErrorGuard(trainer, name, self._epochs.fail)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epochs.begin_epoch()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epochs.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # `trainer.log` clears `should_log`, which would make the trainer skip its own log entry.
        should_log = control.should_log
        for trainer in _trainers(state):
            trainer.log({COLUMN: self._epochs.peak_mib()})
        control.should_log = should_log

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for trainer in _trainers(state):
            for name in STEP_METHODS:
                ErrorGuard.remove(trainer, name)
        self._epochs.end_fit()


def _trainers(state: Any) -> list[Any]:
    """Finds the running trainers with this state. A callback is not given its trainer, and must not keep it alive."""
    return [found for found in _native.running_instances(Trainer) if vars(found).get("state") is state]
