"""The callback for Lightning, under either of its package names."""

import importlib
import sys
from importlib.util import find_spec
from typing import Any

from elbowroom._frameworks.epoch_monitor import COLUMN, EpochMonitor
from elbowroom._optional import needing

__all__ = ["MemoryCallback"]


def _base() -> Any:
    """The `Callback` class of the package that the program has imported. A trainer accepts only its own package's."""
    is_old = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    is_old = is_old or (not find_spec("lightning") and find_spec("pytorch_lightning") is not None)
    with needing("lightning", "elbowroom.lightning"):
        return importlib.import_module("pytorch_lightning" if is_old else "lightning.pytorch").Callback


class MemoryCallback(_base()):  # type: ignore[misc]
    """Logs each epoch's peak, frees a failed or interrupted step, and warns of a leak."""

    def __init__(self) -> None:
        self._epochs = EpochMonitor()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._epochs.begin_fit()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._epochs.begin_epoch()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._epochs.end_step()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        module.log(COLUMN, self._epochs.peak_mib(), reduce_fx="max", sync_dist=True)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._epochs.end_fit()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._epochs.fail(exception)
