"""Finds the files of a checkpoint directory that an object takes, and reads them as one checkpoint."""

import itertools
from pathlib import Path
from typing import Any

from elbowroom._checkpoints.loading.state_choice import names_a_copy
from elbowroom._checkpoints.reading.files import Checkpoint, read
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._checkpoints.writing import drafts
from elbowroom._checkpoints.writing.directory_switch import DirectorySwitch, files_in
from elbowroom._frameworks.detection import Parts
from elbowroom._frameworks.transformers.layout import ADAPTER_FILES, MODEL_FILES, first_present
from elbowroom._frameworks.transformers.models import is_adapted


def read_directory(parts: Parts, directory: Path) -> Checkpoint:
    directory = _whole_checkpoint(directory)
    if parts.framework == "optimizer" and (directory / "optimizer.pt").is_file():
        return read(directory / "optimizer.pt")
    weights = _read_weights(parts.model, directory)
    if parts.framework == "module" or not (directory / "optimizer.pt").is_file():
        return weights
    files = {name: directory / f"{name}.pt" for name in ("optimizer", "scheduler")}
    pieces = {"model": weights} | {name: read(file) for name, file in files.items() if file.is_file()}
    contents = {name: piece.contents for name, piece in pieces.items()}
    return Checkpoint.joined(weights.path, contents, list(pieces.values()))


def _whole_checkpoint(directory: Path) -> Path:
    """On a file system without links, a save that was killed may have left the weights in its draft."""
    for side in filter(
        None, (DirectorySwitch(draft, directory).whole_side() for draft in drafts.drafts_of(directory, "."))
    ):
        for name, kind in itertools.product(files_in(side), (MODEL_FILES, ADAPTER_FILES)):
            if name.name in kind and not first_present(directory / name.parent, kind):
                return side
    return directory


def _read_weights(model: Any, directory: Path) -> Checkpoint:
    if not (files := _adapter_files(model, directory)):
        return read(_weights_in(directory))
    pieces = {name: read(file) for name, file in files.items()}
    main = pieces.get(model.active_adapter) or next(iter(pieces.values()))
    checkpoint = Checkpoint.joined(main.path, main.contents, list(pieces.values()))
    checkpoint.adapters = {name: piece.contents for name, piece in pieces.items()}
    return checkpoint


def _adapter_files(model: Any, directory: Path) -> dict[str, Path]:
    """By the adapter's name. PEFT keeps "default" in the directory itself, and each other one in a subdirectory."""
    if not is_adapted(model):
        return {}
    named = {name: file for name in model.peft_config if (file := first_present(directory / name, ADAPTER_FILES))}
    if not (top := first_present(directory, ADAPTER_FILES)):
        return named
    if not named:
        return {model.active_adapter: top}
    return {**named, "default": top} if "default" in model.peft_config else named


def _weights_in(directory: Path) -> Path:
    if usual := first_present(directory, MODEL_FILES + ADAPTER_FILES):
        return usual
    for pattern in ("*.index.json", "*.safetensors"):
        found = sorted(path for path in directory.glob(pattern) if path.is_file())
        if len(found) == 1 and names_a_copy(found[0].name):
            found += sorted(path for path in directory.iterdir() if path.suffix in (".bin", ".ckpt", ".pt", ".pth"))
        if len(found) == 1:
            return found[0]
        if found:
            names = listed([path.name for path in found])
            raise CheckpointError(f"{directory} holds {names}. Pass one file, or the index that lists the shards.")
    raise FileNotFoundError(f"{directory} holds no safetensors file, index or pytorch_model.bin. Pass the file itself.")
