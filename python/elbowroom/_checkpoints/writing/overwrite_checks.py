"""Refuses to overwrite a file if that would lose optimizer state, or another rank's shards."""

from pathlib import Path

from elbowroom._checkpoints import shards
from elbowroom._checkpoints.loading.optimizer_check import find_optimizer_states
from elbowroom._checkpoints.rank_exchange import this_rank
from elbowroom._checkpoints.reading.files import read_file
from elbowroom._checkpoints.reading.torch_file import outline
from elbowroom._checkpoints.results import CheckpointError
from elbowroom._checkpoints.trees import tensors


def refuse_optimizer_state(path: Path) -> None:
    """Refuses to `export` over a file that holds optimizer state."""
    if not path.is_file():
        return
    try:
        found = find_optimizer_states(outline(path))
    except Exception:  # It is no checkpoint, and a parser can fail in any way on other bytes.
        return
    if found:
        raise CheckpointError(
            f"{path} is a training checkpoint, and an export would delete its optimizer state. Nothing was changed. "
            "Export to another path."
        )


def refuse_other_shards(path: Path, contents: object) -> None:
    """Refuses to write this rank's shards over other data, also from another machine or an earlier save."""
    if not path.is_file():
        return
    if owner := shards.owner_of(path):
        if owner[0] != this_rank()[0]:
            shards.refuse_to_replace(path, f"the shards of rank {owner[0]}")
    elif ours := _shards_in(contents):
        try:
            old = read_file(path, verify=False).contents
        except (CheckpointError, ImportError):
            return
        if any(True for _ in tensors(old)) and (theirs := _shards_in(old)) != ours:
            shards.refuse_to_replace(path, min(theirs, default="a whole checkpoint"))


def _shards_in(contents: object) -> set[str]:
    return {shard for tensor in tensors(contents) if (shard := shards.shard_of(tensor))}
