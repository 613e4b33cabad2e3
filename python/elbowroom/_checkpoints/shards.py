"""Stops a rank from overwriting or loading another rank's shards of a model."""

import os
import re
import socket
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elbowroom._checkpoints.rank_exchange import exchange, this_rank
from elbowroom._checkpoints.results import CheckpointError
from elbowroom._frameworks import deepspeed
from elbowroom._frameworks.base import Trainer, TrainingObject
from elbowroom._frameworks.optimizers import parameters_of
from elbowroom._optional import loaded_class

_REMEDY = "Use torch.distributed.checkpoint, or the framework's own saving."
_OWN_PATH = "Put the rank in the file's name, or use torch.distributed.checkpoint for one whole checkpoint."


def holds_shards(target: TrainingObject) -> bool:
    """Whether the object's state is only this rank's part. Raises if no file could hold that."""
    if this_rank()[1] == 1:
        return False
    weights: list[torch.Tensor] = [] if target.model is None else list(target.model.parameters())
    weights += [weight for optimizer in target.optimizers for weight in parameters_of(optimizer)]
    if any(map(deepspeed.is_partitioned, weights)):
        raise ValueError(f"DeepSpeed has divided this model among the ranks, and its weights are empty here. {_REMEDY}")
    has_shards = any(shard_of(weight) for weight in weights)
    flat = loaded_class("torch.distributed.fsdp", "FlatParameter")
    is_flat = any(isinstance(weight, flat) or getattr(weight, "_fsdp_flattened", False) for weight in weights)
    wrappers = _fsdp_wrappers(target.model)
    # Only one rank writes for a trainer. It would miss the other ranks' shards, or wait for them forever.
    if isinstance(target, Trainer) and (has_shards or is_flat or wrappers):
        raise ValueError(f"this {type(target.obj).__name__}'s model is divided among the ranks. {_REMEDY}")
    # The older FSDP gathers a module's state, unless told not to.
    is_gathered = bool(wrappers) and all(it._state_dict_type.name == "FULL_STATE_DICT" for it in wrappers)
    return has_shards or (is_flat and not is_gathered)


def is_gathered_elsewhere(model: nn.Module) -> bool:
    """Whether another rank has the weights. With `rank0_only`, the older FSDP gives them only to rank 0."""
    return any(it.rank and getattr(it._state_dict_config, "rank0_only", False) for it in _fsdp_wrappers(model))


def _fsdp_wrappers(model: nn.Module | None) -> list[Any]:
    wrapper = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    return (
        [module for module in model.modules() if isinstance(module, wrapper)] if wrapper and model is not None else []
    )


def shard_of(tensor: Any) -> str | None:
    """Which part of the whole a DTensor holds here, in words. Replicas hold the same part."""
    if not isinstance(tensor, loaded_class("torch.distributed.tensor", "DTensor")):
        return None
    shard: Any = tensor
    mesh = shard.device_mesh
    cuts = zip(shard.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    parts = [f"shard {index} of {size}" for placement, index, size in cuts if size > 1 and not placement.is_replicate()]
    return " and ".join(parts) or None


def shard_problems(name: str, own: torch.Tensor, saved: torch.Tensor) -> Iterator[str]:
    """Checks that both are the same shard. `copy_` compares only the shapes of the whole tensors."""
    if (theirs := shard_of(saved)) != (ours := shard_of(own)):
        yield f"{name} is {theirs or 'whole'} in the file and {ours or 'whole'} on this rank"


def owner_comment() -> bytes:
    """The zip comment that names this rank. It is needed because the older FSDP's shards look like whole tensors."""
    return b"elbowroom: shards of rank %d of %d" % this_rank()


def owner_of(path: Path) -> tuple[int, int] | None:
    """The rank that wrote a file of shards, and the number of ranks."""
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 64, 0))
        found = re.search(rb"elbowroom: shards of rank (\d+) of (\d+)$", file.read())
    return (int(found[1]), int(found[2])) if found else None


def require_own_shards(path: Path, saved: Iterable[torch.Tensor]) -> None:
    """Refuses to load another rank's file. DTensors say which shard they are, and are checked one by one instead."""
    if (owner := owner_of(path)) and owner != this_rank() and not any(map(shard_of, saved)):
        rank, count = this_rank()
        raise CheckpointError(
            f"{path} holds the shards of rank {owner[0]} of {owner[1]}, and this is rank {rank} of {count}. Nothing "
            "was changed. Load the file that this rank saved, or use torch.distributed.checkpoint."
        )


def require_own_path(path: Path) -> None:
    """Refuses a path that another rank is saving to. All ranks refuse together, before any has written."""
    mine = os.fsencode(f"{socket.gethostname()}:{os.path.realpath(path)}")
    paths = exchange(mine)
    if len(set(paths)) < len(paths):
        raise CheckpointError(
            f"several ranks are saving their shards to one path, and would overwrite each other. Nothing was written "
            f"to {path}. {_OWN_PATH}"
        )
    text = "elbowroom: this file gets only this rank's shards, so every rank must save one. For one whole checkpoint,"
    warnings.warn(f"{text} use torch.distributed.checkpoint.", RuntimeWarning, stacklevel=5)


def refuse_to_replace(path: Path, holds: str) -> None:
    raise CheckpointError(
        f"{path} holds {holds}, which the shards of rank {this_rank()[0]} would overwrite. Nothing was changed. "
        f"{_OWN_PATH}"
    )
