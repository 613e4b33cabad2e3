"""`load`, `save` and `export`. Importing this does not import torch."""

from __future__ import annotations

from elbowroom._checkpoints.results import CheckpointError, Loaded, Written

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os

__all__ = ["CheckpointError", "export", "load", "save"]


def load(obj: object, path: str | os.PathLike[str], *, key: str | int | tuple[str | int, ...] | None = None) -> Loaded:
    """Fill a module, an optimizer, a learner or a trainer from a checkpoint, one tensor at a time.

    Checksums, names and shapes are checked first, so a bad file raises `CheckpointError` and changes nothing. Only
    then are gradients dropped, and the optimizer state that the file replaces. Nothing in the file is executed.

    `key` chooses among several states in the file, such as `"ema"` or `"model.state_dict"`.
    """
    from elbowroom._checkpoints.loading.load import load_into

    return load_into(obj, path, key)


def save(obj: object, path: str | os.PathLike[str]) -> Written:
    """Write what training needs to continue, atomically, in the format that the object's framework loads."""
    from elbowroom._checkpoints.writing.save import write

    return Written.of(*write(obj, path, "save"), freed_bytes=0)


def export(obj: object, path: str | os.PathLike[str], destroy: bool = False) -> Written:
    """Write what inference needs, atomically. With `destroy`, free the object once the file is safely written."""
    from elbowroom._checkpoints.writing.save import write

    written = write(obj, path, "export")
    if not destroy:
        return Written.of(*written, freed_bytes=0)
    from elbowroom._freeing.destroy import destroy as destroy_object

    return Written.of(*written, freed_bytes=destroy_object(obj).freed_bytes)
