"""Finds the files of a checkpoint directory that an object takes, and reads them as one checkpoint."""

import itertools
from pathlib import Path
from typing import Any

from elbowroom._checkpoints.loading.state_choice import names_a_copy
from elbowroom._checkpoints.paths import first_present
from elbowroom._checkpoints.reading.files import Checkpoint, read
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._checkpoints.writing import drafts
from elbowroom._checkpoints.writing.directory_switch import DirectorySwitch, files_in
from elbowroom._frameworks import peft
from elbowroom._frameworks.base import PlainModel, PlainOptimizer, TrainingObject
from elbowroom._frameworks.transformers.layout import MODEL_FILES, STATE_FILES, WEIGHT_FILES


def read_directory(target: TrainingObject, directory: Path) -> Checkpoint:
    directory = _whole_checkpoint(directory)
    files = {name: directory / file for name, file in STATE_FILES.items()}
    if isinstance(target, PlainOptimizer) and files["optimizer"].is_file():
        return read(files["optimizer"])
    weights = _read_weights(target.model, directory)
    if isinstance(target, PlainModel) or not files["optimizer"].is_file():
        return weights
    pieces = {"model": weights} | {name: read(file) for name, file in files.items() if file.is_file()}
    contents = {name: piece.contents for name, piece in pieces.items()}
    return Checkpoint.joined(weights.path, contents, list(pieces.values()))


def _whole_checkpoint(directory: Path) -> Path:
    """Where the whole checkpoint is. Without links, a save that was killed may have left it in its draft."""
    for side in filter(
        None, (DirectorySwitch(draft, directory).whole_side() for draft in drafts.drafts_of(directory, "."))
    ):
        for name, kind in itertools.product(files_in(side), (MODEL_FILES, peft.ADAPTER_FILES)):
            if name.name in kind and not first_present(directory / name.parent, kind):
                return side
    return directory


def _read_weights(model: Any, directory: Path) -> Checkpoint:
    if not (files := peft.adapter_files(model, directory)):
        return read(_weights_in(directory))
    pieces = {name: read(file) for name, file in files.items()}
    main = pieces.get(peft.active_adapter(model)) or next(iter(pieces.values()))
    checkpoint = Checkpoint.joined(main.path, main.contents, list(pieces.values()))
    checkpoint.adapters = {name: piece.contents for name, piece in pieces.items()}
    return checkpoint


def _weights_in(directory: Path) -> Path:
    if usual := first_present(directory, WEIGHT_FILES):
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
