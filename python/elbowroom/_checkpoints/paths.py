"""What a path means. A fastai Learner takes names too, as its own methods do."""

import os
from pathlib import Path
from typing import Any

from elbowroom._frameworks.detection import Framework

FILE_SUFFIXES = {".bin", ".ckpt", ".json", ".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tar"}


def _path(path: Any, action: str) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{action} takes the object and then a path, not a {type(path).__name__}.")
    if not (text := os.fsdecode(path)):
        raise ValueError(f"{action} was given an empty path. Pass the checkpoint's.")
    return Path(os.path.expanduser(text))


def to_write(obj: Any, framework: Framework, given: object, action: str) -> Path:
    path = _path(given, action)
    if framework != "fastai":
        return path
    if action == "export":
        return Path(obj.path, path) if len(path.parts) == 1 else path
    return path if path.suffix in FILE_SUFFIXES else Path(obj.path, obj.model_dir, f"{path}.pth")


def to_read(obj: Any, framework: Framework, given: object) -> Path:
    path, saved = _path(given, "load"), to_write(obj, framework, given, "load")
    if framework != "fastai":
        return path
    places = (saved, path, Path(obj.path, obj.model_dir, path), Path(obj.path, path))
    return next((place for place in places if place.exists()), saved)
