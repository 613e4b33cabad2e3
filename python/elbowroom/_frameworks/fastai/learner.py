"""What each framework's trainer keeps of its last batch."""

from typing import Any

import torch

from elbowroom._frameworks.detection import Framework, loaded_class
from elbowroom._native import is_running

# What a Learner keeps of its last batch, and the values that stand for nothing.
NO_FASTAI_BATCH = {"dl": None, "xb": (None,), "yb": (None,), "pred": None, "loss": None, "loss_grad": None}


def drop_batch(trainer: Any, framework: Framework) -> None:
    """A trainer that is running still needs its batch."""
    if is_running(trainer):
        return
    if framework == "fastai":
        drop_fastai_batch(trainer)
    elif framework == "lightning":
        _drop_lightning_batch(trainer)
    elif framework == "transformers":
        reset_grad_scaler(getattr(vars(trainer).get("accelerator"), "scaler", None))


def drop_fastai_batch(learner: Any) -> None:
    state = vars(learner)
    # Its autocast is entered before a batch and left after the loss, with no `finally` between.
    for callback in state.get("cbs", ()):
        if isinstance(callback, loaded_class("fastai.callback.fp16", "MixedPrecision")):
            autocast: Any = vars(callback).get("autocast")
            if hasattr(autocast, "prev") and torch.is_autocast_enabled("cuda") and not autocast.prev:
                autocast.__exit__(None, None, None)
        # Its progress bar takes over the logger until a fit ends well, and holds that fit's data.
        if isinstance(callback, loaded_class("fastai.callback.progress", "ProgressCallback")):
            if getattr(state.get("logger"), "__self__", None) is callback:
                state["logger"] = vars(callback)["old_logger"]
            for bar in ("mbar", "pbar"):
                vars(callback).pop(bar, None)
    state.update(NO_FASTAI_BATCH)


def _drop_lightning_batch(trainer: Any) -> None:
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


def reset_grad_scaler(scaler: Any) -> None:
    """A gradient scaler refuses to unscale twice with no update between."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
