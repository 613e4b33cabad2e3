"""`load`: read and check everything, then drop what is being replaced, then fill."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from elbowroom._checkpoints import paths
from elbowroom._checkpoints.optimizers import OptimizerState, find_optimizer_states, groups_of
from elbowroom._checkpoints.outcomes import CheckpointError, Loaded, listed
from elbowroom._checkpoints.reading import Checkpoint, read
from elbowroom._checkpoints.trees import owned, route_text, unreadable
from elbowroom._checkpoints.weights import Weights
from elbowroom._mapped import uncounted_mappings
from elbowroom._parts import Parts, parts_of
from elbowroom._tensors import storages_in

_SCHEDULER_KEYS = ("lr_schedulers", "scheduler", "lr_scheduler")


@uncounted_mappings
def load_into(obj: Any, given: object) -> Loaded:
    parts = parts_of(obj, "load into")
    parts.require_trainers_model()
    path = paths.to_read(obj, parts.framework, given)
    checkpoint = _read_for(parts, path)
    weights = None if parts.model is None else Weights(parts.model, checkpoint)
    schedules = _schedules(obj, parts, checkpoint)
    states = [] if parts.framework == "module" else _optimizer_states(obj, parts, checkpoint)

    freed = _drop(parts, states)
    with torch.no_grad():
        model_bytes = weights.fill() if weights else 0
        for state in states:
            state.fill()
    for scheduler, saved in schedules:
        scheduler.load_state_dict(owned(saved))
    optimizer_bytes = sum(size for size, _ in storages_in([state.present() for state in states]).values())
    return Loaded.of(
        str(path),
        model_bytes=model_bytes,
        optimizer_bytes=optimizer_bytes,
        freed_bytes=freed,
        ignored=checkpoint.unread,
    )


def _read_for(parts: Parts, path: Path) -> Checkpoint:
    """A Transformers checkpoint is a directory, with a file for each part."""
    if parts.framework == "module" or not (path / "optimizer.pt").is_file():
        return read(path)
    if parts.framework == "optimizer":
        return read(path / "optimizer.pt")
    files = {name: path / f"{name}.pt" for name in ("optimizer", "scheduler")}
    pieces = {"model": read(path)} | {name: read(file) for name, file in files.items() if file.is_file()}
    unread = sorted({name for piece in pieces.values() for name in piece.unread})
    return Checkpoint(pieces["model"].path, {name: piece.contents for name, piece in pieces.items()}, unread)


def _optimizer_states(obj: Any, parts: Parts, checkpoint: Checkpoint) -> list[OptimizerState]:
    found = find_optimizer_states(checkpoint.contents)
    if not found and parts.framework == "optimizer":
        raise CheckpointError(f"{checkpoint.path} holds no optimizer state. To load weights, pass the model.")
    if not found or (not parts.optimizers and parts.framework == "lightning"):
        return []
    if parts.optimizers:
        return _matched(obj, parts, checkpoint, found)
    # These two make their optimizer only when they first need it.
    attribute, create = ("opt", "create_opt") if parts.framework == "fastai" else ("optimizer", "create_optimizer")
    getattr(obj, create)()
    try:
        return _matched(obj, parts_of(obj, "load into"), checkpoint, found)
    except BaseException:
        setattr(obj, attribute, None)
        raise


def _matched(obj: Any, parts: Parts, checkpoint: Checkpoint, found: list[Any]) -> list[OptimizerState]:
    remedy = "Build the optimizer as it was when saved"
    remedy += "." if parts.model is None else ", or pass the model to load the weights alone."
    wrapper = obj.opt if parts.framework == "fastai" else obj
    if len(found) == len(parts.optimizers):
        pairs = zip(parts.optimizers, found, strict=True)
        states = [OptimizerState(optimizer, saved, wrapper) for optimizer, (_, saved) in pairs]
    else:
        trials = [OptimizerState(parts.optimizers[0], saved, wrapper) for _, saved in found]
        states = [state for state in trials if not state.faults] or trials[:1]
        if len(states) > 1 or len(parts.optimizers) > 1:
            raise CheckpointError(
                f"cannot tell which optimizer state in {checkpoint.path} is whose: it has {len(found)} "
                f"({listed([route_text(route) for route, _ in found])}), for {len(parts.optimizers)} here. "
                "Nothing was changed. Save each optimizer to a file of its own."
            )
    for state in states:
        state.require_fit(checkpoint.path, remedy)
    return states


def _schedules(obj: Any, parts: Parts, checkpoint: Checkpoint) -> list[tuple[Any, Mapping[str, Any]]]:
    """A trainer's schedulers with their saved state. Left as they were, they would undo the loaded learning rate."""
    if parts.framework == "lightning":
        schedulers = [config.scheduler for config in obj.lr_scheduler_configs]
    else:
        schedulers = [obj.lr_scheduler] if parts.framework == "transformers" and obj.lr_scheduler else []
    contents = checkpoint.contents if isinstance(checkpoint.contents, dict) else {}
    saved = next((contents[key] for key in _SCHEDULER_KEYS if contents.get(key)), None)
    if not schedulers or saved is None:
        return []
    saved = saved if isinstance(saved, list) else [saved]
    if faults := list(_schedule_faults(schedulers, saved)):
        raise CheckpointError(
            f"the scheduler state in {checkpoint.path} does not fit this Trainer: it {listed(faults)}. Nothing was "
            "changed. Use the schedulers that it was saved with, or pass the model to load the weights alone."
        )
    return list(zip(schedulers, saved, strict=True))


def _schedule_faults(schedulers: list[Any], saved: list[Any]) -> Iterator[str]:
    yield from unreadable(saved)
    if len(saved) != len(schedulers):
        yield f"has {len(saved)} schedulers, not {len(schedulers)}"
    for scheduler, state in zip(schedulers, saved, strict=False):
        names = state if isinstance(state, dict) else {}
        if lacking := [name for name in scheduler.state_dict() if name not in names and not name.startswith("_")]:
            yield f"lacks {listed(lacking)} of {type(scheduler).__name__}"


def _drop(parts: Parts, states: list[OptimizerState]) -> int:
    """Drops the gradients and the optimizer state being replaced. Returns the bytes that nothing else kept."""
    parameters = [parameter for optimizer in parts.optimizers for group in groups_of(optimizer) for parameter in group]
    parameters += [] if parts.model is None else parts.model.parameters()
    watched = _watch([parameter.grad for parameter in parameters] + [it for state in states for it in state.present()])
    for parameter in parameters:
        parameter.grad = None
    for state in states:
        state.drop()
    return sum(size for storage, size in watched.items() if storage.expired())


def _watch(tensors: list[Any]) -> dict[Any, int]:
    weakly: Any = StorageWeakRef
    blocks = [
        block
        for tensor in tensors
        if tensor is not None
        for block in ((tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,))
        if block.layout == torch.strided
    ]
    return {weakly(block.untyped_storage()): block.untyped_storage().nbytes() for block in blocks}
