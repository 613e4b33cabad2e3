"""`load`: reads and checks everything first, and then copies it in while signals are delayed."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from elbowroom._checkpoints.loading.optimizer_check import OptimizerState, find_optimizer_states, groups_of
from elbowroom._checkpoints.loading.optimizer_fill import OptimizerFiller
from elbowroom._checkpoints.loading.state_choice import select
from elbowroom._checkpoints.loading.weights import Weights
from elbowroom._checkpoints.paths import as_path
from elbowroom._checkpoints.reading.directories import read_directory
from elbowroom._checkpoints.reading.files import Checkpoint, read
from elbowroom._checkpoints.results import CheckpointError, Loaded, listed
from elbowroom._checkpoints.shards import require_own_shards
from elbowroom._checkpoints.signals import delayed_signals
from elbowroom._checkpoints.trees import dotted, owned, tensors, unreadable
from elbowroom._frameworks.base import PlainModel, PlainOptimizer, TrainingObject
from elbowroom._frameworks.detection import training_object
from elbowroom._patches.cpu_storages import uncounted_mappings
from elbowroom._torch.tensors import storages_in

_READ_ATTEMPTS = 3
_SCHEDULER_KEYS = ("lr_schedulers", "scheduler", "lr_scheduler")


@uncounted_mappings
def load_into(obj: Any, given: object, key: object) -> Loaded:
    target = training_object(obj, "load into")
    target.require_model()
    path, chosen = target.path_to_read(as_path(given, "load")), _dotted_key(key)
    checkpoint = _read_for(target, path)
    require_own_shards(checkpoint.path, tensors(checkpoint.contents))
    read_again = functools.partial(_read_again, target, path, checkpoint)
    weights = None if target.model is None else Weights(target.model, checkpoint, chosen, read_again)
    training = _training_part(target, checkpoint, chosen)
    schedules = _schedules(target, training)
    states = [] if isinstance(target, PlainModel) else _optimizer_states(target, training)

    parameters = [parameter for optimizer in target.optimizers for group in groups_of(optimizer) for parameter in group]
    parameters += [] if target.model is None else target.model.parameters()

    def drop_gradients() -> None:
        for parameter in parameters:
            parameter.grad = None

    fillers = [OptimizerFiller(state, target.outer_optimizer(), drop_gradients) for state in states]
    watched = _weak_storage_sizes(
        [parameter.grad for parameter in parameters] + [it for one in fillers for it in one.present()]
    )
    model_bytes = 0
    with delayed_signals(), torch.no_grad():
        if weights:
            drop_gradients()
            with _noting(f"The model may hold only some of the weights in {path}. Load them again before you use it."):
                model_bytes = weights.fill()
        with _noting(f"The weights are those in {path}, but the rest may not be. Load it again." if weights else None):
            for filler in fillers:
                filler.fill()
            for scheduler, saved in schedules:
                scheduler.load_state_dict(owned(saved))
    return Loaded.of(
        str(path),
        model_bytes=model_bytes,
        optimizer_bytes=sum(size for size, _ in storages_in([filler.present() for filler in fillers]).values()),
        freed_bytes=sum(size for storage, size in watched.items() if storage.expired()),
        ignored=checkpoint.unread,
    )


def _dotted_key(key: object) -> str | None:
    route = tuple(key) if isinstance(key, tuple | list) else (key,)
    if key is not None and not (route and all(isinstance(part, str | int) for part in route)):
        raise TypeError(f'key must name an entry of the checkpoint, such as "ema" or "model.state_dict", not {key!r}.')
    return None if key is None else dotted(route)


def _read_for(target: TrainingObject, path: Path) -> Checkpoint:
    for _ in range(_READ_ATTEMPTS):
        checkpoint = read_directory(target, path) if path.is_dir() else read(path)
        if checkpoint.is_current():
            return checkpoint
    raise _changing(path)


def _read_again(target: TrainingObject, path: Path, first: Checkpoint) -> Checkpoint:
    if (second := _read_for(target, path)).versions != first.versions:
        raise _changing(path)
    return second


def _changing(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} was rewritten while it was read. Nothing was changed. Load it after it is saved.")


def _training_part(target: TrainingObject, checkpoint: Checkpoint, key: str | None) -> Checkpoint:
    """Where to look for optimizers and schedulers. A trainer's key may name its weights alone."""
    if key is None:
        return checkpoint
    part = dataclasses.replace(checkpoint, contents=select(checkpoint, key))
    return part if isinstance(target, PlainOptimizer) or find_optimizer_states(part.contents) else checkpoint


@contextlib.contextmanager
def _noting(note: str | None) -> Iterator[None]:
    """Adds a note to an error from the program's own hooks, without changing the error's type."""
    try:
        yield
    except BaseException as error:
        if note:
            vars(error).setdefault("__notes__", []).append(f"elbowroom: {note}")
        raise


def _optimizer_states(target: TrainingObject, checkpoint: Checkpoint) -> list[OptimizerState]:
    found = find_optimizer_states(checkpoint.contents)
    if not found and isinstance(target, PlainOptimizer):
        raise CheckpointError(f"{checkpoint.path} holds no optimizer state. To load weights, pass the model.")
    if not found:
        return []
    if target.optimizers:
        return _matched(target, checkpoint, found)
    # Some trainers make their optimizer only when they first need it.
    if (creating := target.creating_optimizer()) is None:
        return []
    with creating:
        return _matched(training_object(target.obj, "load into"), checkpoint, found)


def _matched(target: TrainingObject, checkpoint: Checkpoint, found: list[Any]) -> list[OptimizerState]:
    remedy = "Build the optimizer as it was when saved"
    remedy += "." if target.model is None else ", or pass the model to load the weights alone."
    if len(found) == len(target.optimizers):
        pairs = zip(target.optimizers, found, strict=True)
        states = [OptimizerState(optimizer, saved) for optimizer, (_, saved) in pairs]
    else:
        trials = [OptimizerState(target.optimizers[0], saved) for _, saved in found]
        states = [state for state in trials if not state.problems] or trials[:1]
        if len(states) > 1 or len(target.optimizers) > 1:
            raise CheckpointError(
                f"cannot tell which optimizer state in {checkpoint.path} is whose: it has {len(found)} "
                f"({listed([repr(dotted(route)) for route, _ in found])}), for {len(target.optimizers)} here. "
                "Nothing was changed. Pass one optimizer, and choose its state with key=."
            )
    for state in states:
        state.require_fit(checkpoint.path, remedy)
    return states


def _schedules(target: TrainingObject, checkpoint: Checkpoint) -> list[tuple[Any, Mapping[str, Any]]]:
    """Pairs a trainer's schedulers with their saved states. If not loaded, they would undo the loaded learning rate."""
    schedulers = target.schedulers()
    contents = checkpoint.contents if isinstance(checkpoint.contents, dict) else {}
    saved = next((contents[key] for key in _SCHEDULER_KEYS if contents.get(key)), None)
    if not schedulers or saved is None:
        return []
    saved = saved if isinstance(saved, list) else [saved]
    if problems := list(_schedule_problems(schedulers, saved)):
        raise CheckpointError(
            f"the scheduler state in {checkpoint.path} does not fit this Trainer: it {listed(problems)}. Nothing was "
            "changed. Use the schedulers that it was saved with, or pass the model to load the weights alone."
        )
    return list(zip(schedulers, saved, strict=True))


def _schedule_problems(schedulers: list[Any], saved: list[Any]) -> Iterator[str]:
    yield from unreadable(saved)
    if len(saved) != len(schedulers):
        yield f"has {len(saved)} schedulers, not {len(schedulers)}"
    for scheduler, state in zip(schedulers, saved, strict=False):
        names = state if isinstance(state, dict) else {}
        if lacking := [name for name in scheduler.state_dict() if name not in names and not name.startswith("_")]:
            yield f"lacks {listed(lacking)} of {type(scheduler).__name__}"


def _weak_storage_sizes(tensors: list[Any]) -> dict[Any, int]:
    weakly: Any = StorageWeakRef
    blocks = [
        block
        for tensor in tensors
        if tensor is not None
        for block in ((tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,))
        if block.layout == torch.strided
    ]
    return {weakly(block.untyped_storage()): block.untyped_storage().nbytes() for block in blocks}
