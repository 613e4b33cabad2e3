"""fastai's `Learner`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elbowroom import _native
from elbowroom._checkpoints.paths import FILE_SUFFIXES
from elbowroom._frameworks.base import Action, Trainer
from elbowroom._optional import loaded_class

# The method through which an error in training passes.
EPOCH_METHOD = "_do_epoch"
# What a Learner keeps of its last batch, with the values that mean "no batch".
_NO_BATCH = {"dl": None, "xb": (None,), "yb": (None,), "pred": None, "loss": None, "loss_grad": None}


class FastaiLearner(Trainer):
    """Its paths may be bare names, as for the Learner's own `load`, `save` and `export`."""

    @staticmethod
    def classes() -> tuple[type, ...]:
        return loaded_class("fastai.learner", "Learner")

    @staticmethod
    def find_parts(trainer: Any) -> tuple[nn.Module | None, list[Any]]:
        return trainer.model, [trainer.opt]

    def drop_batch(self) -> None:
        if not _native.is_running(self.obj):
            drop_batch(self.obj)

    def callbacks(self) -> list[Any]:
        return list(vars(self.obj).get("cbs", ()))

    def outer_optimizer(self) -> Any:
        return self.obj.opt

    @contextlib.contextmanager
    def creating_optimizer(self) -> Iterator[None]:
        self.obj.create_opt()
        try:
            yield
        except BaseException:
            self.obj.opt = None
            raise

    def path_to_read(self, path: Path) -> Path:
        saved = self.path_to_write(path, "save")
        places = (saved, path, Path(self.obj.path, self.obj.model_dir, path), Path(self.obj.path, path))
        return next((place for place in places if place.exists()), saved)

    def path_to_write(self, path: Path, action: Action) -> Path:
        if action == "export":
            return Path(self.obj.path, path) if len(path.parts) == 1 else path
        return path if path.suffix in FILE_SUFFIXES else Path(self.obj.path, self.obj.model_dir, f"{path}.pth")

    def is_writer(self) -> bool:
        return not sys.modules["fastai.torch_core"].rank_distrib()

    def write_file(self, path: Path, action: Action) -> int:
        from elbowroom._checkpoints.writing.atomic_file import write_file

        if action == "export":
            return _export(self.obj, path)
        save_model = sys.modules["fastai.learner"].save_model
        return write_file(path, lambda file: save_model(file, self.obj.model, self.obj.opt))


def release_frames_and_batches(error: BaseException) -> None:
    """Releases the error's finished frames, and the batch of each Learner that the error stopped."""
    learners = _native.locals_of(error, FastaiLearner.classes())
    _native.release_frames(error)
    for learner in learners:
        if not _native.is_running(learner):
            drop_batch(learner)


def drop_batch(learner: Any) -> None:
    state = vars(learner)
    # fastai enters autocast before a batch and leaves it after the loss, so an error leaves it on.
    for callback in state.get("cbs", ()):
        if isinstance(callback, loaded_class("fastai.callback.fp16", "MixedPrecision")):
            autocast: Any = vars(callback).get("autocast")
            if hasattr(autocast, "prev") and torch.is_autocast_enabled("cuda") and not autocast.prev:
                autocast.__exit__(None, None, None)
        # After a failed fit the progress bar is still the logger, and it holds that fit's data.
        if isinstance(callback, loaded_class("fastai.callback.progress", "ProgressCallback")):
            if getattr(state.get("logger"), "__self__", None) is callback:
                state["logger"] = vars(callback)["old_logger"]
            for bar in ("mbar", "pbar"):
                vars(callback).pop(bar, None)
    state.update(_NO_BATCH)


def _export(learner: Any, path: Path) -> int:
    """Pickles it without its data, optimizer and last batch. `Learner.export` would lose those after an error."""
    from elbowroom._checkpoints.writing.atomic_file import write_torch_file

    fields, data = vars(learner), learner.dls
    if all(hasattr(loader.dataset, "new_empty") for loader in data.loaders):
        no_data = data.new_empty()
    else:  # Plain datasets have no transforms that inference needs.
        no_data = importlib.import_module("fastai.data.core").DataLoaders(path=data.path, device=data.device)
    blanks = _NO_BATCH | {"opt": None, "dls": no_data}
    kept = {name: fields[name] for name in blanks if name in fields}
    try:
        fields.update({name: blanks[name] for name in kept})
        return write_torch_file(path, learner, pickle_module=importlib.import_module("cloudpickle"))
    finally:
        fields.update(kept)
