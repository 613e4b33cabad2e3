"""Checks the paths that users give."""

import os
from collections.abc import Iterable
from pathlib import Path

# A path with one of these is a file, and never a directory or a bare name.
FILE_SUFFIXES = {".bin", ".ckpt", ".json", ".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tar"}


def as_path(given: object, action: str) -> Path:
    if not isinstance(given, str | bytes | os.PathLike):
        raise TypeError(f"{action} takes the object and then a path, not a {type(given).__name__}.")
    if not (text := os.fsdecode(given)):
        raise ValueError(f"{action} was given an empty path. Pass the path of the checkpoint.")
    return Path(os.path.expanduser(text))


def first_present(directory: Path, names: Iterable[str]) -> Path | None:
    return next((directory / name for name in names if (directory / name).is_file()), None)
