"""Writes the directory of a Transformers Trainer, a Transformers model or a PEFT model."""

import copy
import functools
import importlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elbowroom._checkpoints import rank_exchange
from elbowroom._checkpoints.results import listed
from elbowroom._checkpoints.writing.atomic_directory import write_directory
from elbowroom._checkpoints.writing.atomic_file import write_through
from elbowroom._frameworks.transformers import layout


def write_pretrained(obj: Any, path: Path, *, is_export: bool) -> int:
    """Returns the bytes written."""
    is_trainer = not isinstance(obj, nn.Module)
    is_resumable = is_trainer and not is_export
    missing_ranks: list[int] = []

    def refuse_training_state() -> None:
        if not is_resumable:
            layout.refuse_training_state(path, is_export=is_export, step=obj.state.global_step if is_trainer else None)

    def write(draft: Path) -> None:
        refuse_training_state()
        _write_weights(obj, draft)
        if (path / "README.md").exists():  # PEFT writes an empty model card.
            (draft / "README.md").unlink(missing_ok=True)
        if is_resumable:
            _write_training_state(obj, draft)
            missing_ranks.extend(_write_other_random_states(obj, draft))
        else:
            (draft / "training_args.bin").unlink(missing_ok=True)

    def find_stale(draft: Path) -> list[Path]:
        refuse_training_state()  # Again, because another process may have saved here meanwhile.
        layout.refuse_other_weights(path, draft)
        return layout.stale_files(path, draft)

    size = write_directory(path, write, find_stale)
    if missing_ranks:  # Only now, because a filter may turn the warning into an error.
        warnings.warn(
            f"elbowroom: {path} was saved without the random state of rank {listed(list(map(str, missing_ranks)))}, "
            "so a resumed run will draw other random numbers. Call save() on every rank, at about the same time.",
            RuntimeWarning,
            stacklevel=4,
        )
    return size


def post_random_state(trainer: Any) -> None:
    """Sends this rank's random state to the rank that writes the checkpoint."""
    rank, count = rank_exchange.this_rank()
    if count > 1 and trainer.args.world_size > 1:
        with tempfile.TemporaryDirectory() as directory:
            trainer._save_rng_state(directory)
            rank_exchange.post(trainer.state.global_step, Path(directory, f"rng_state_{rank}.pth").read_bytes())


def training_state(trainer: Any) -> dict[str, Any]:
    parts = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    return {name: part.state_dict() for name, part in parts.items() if part is not None}


def _write_weights(obj: Any, directory: Path) -> None:
    logging = importlib.import_module("transformers.utils.logging")
    shows_progress = logging.is_progress_bar_enabled()
    try:
        logging.disable_progress_bar()
        if isinstance(obj, nn.Module):
            model: Any = obj
            model.save_pretrained(str(directory))
        else:
            obj.save_model(str(directory), _internal_call=True)  # Without the flag it also pushes to the Hub.
    finally:
        if shows_progress:
            logging.enable_progress_bar()


def _write_training_state(trainer: Any, directory: Path) -> None:
    for name, state in training_state(trainer).items():
        with (directory / layout.STATE_FILES[name]).open("wb") as file:
            write_through(file, functools.partial(torch.save, state))
    trainer._save_scaler(str(directory))
    trainer._save_rng_state(str(directory))
    # Update the callbacks' states, such as early stopping's: `trainer.state` has those of its last checkpoint.
    progress = copy.copy(trainer.state)
    progress.stateful_callbacks = {**progress.stateful_callbacks, **_callback_states(trainer)}
    progress.save_to_json(str(directory / "trainer_state.json"))


def _write_other_random_states(trainer: Any, directory: Path) -> list[int]:
    """Returns the ranks that sent none."""
    own, count = rank_exchange.this_rank()
    if count == 1 or trainer.args.world_size == 1:
        return []
    states = rank_exchange.collect(trainer.state.global_step)
    for rank, contents in states.items():
        (directory / f"rng_state_{rank}.pth").write_bytes(contents)
    return [rank for rank in range(count) if rank != own and rank not in states]


def _callback_states(trainer: Any) -> dict[str, Any]:
    stateful = importlib.import_module("transformers.trainer_callback").ExportableState
    callbacks = [it for it in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(it, stateful)]
    states: dict[str, Any] = type(trainer.state)(stateful_callbacks=callbacks).stateful_callbacks
    return states
