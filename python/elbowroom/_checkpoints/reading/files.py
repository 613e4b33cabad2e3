"""Opens a checkpoint file of any format, and checks that all of it is there."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elbowroom._checkpoints.reading.torch_file import read_legacy, read_zip
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._optional import needing

_REMEDY = "Copy or download it again, or use an earlier checkpoint."


@dataclasses.dataclass
class Checkpoint:
    path: Path
    contents: Any
    unread: list[str]
    versions: dict[Path, object]  # Of each file, from before it was read.
    adapters: dict[str, Any] = dataclasses.field(default_factory=dict)  # The states of a PEFT directory, by name.

    @staticmethod
    def joined(path: Path, contents: Any, pieces: list["Checkpoint"]) -> "Checkpoint":
        unread = sorted({name for piece in pieces for name in piece.unread})
        versions = {file: version for piece in pieces for file, version in piece.versions.items()}
        adapters = {name: state for piece in pieces for name, state in piece.adapters.items()}
        return Checkpoint(path, contents, unread, versions, adapters)

    def is_current(self) -> bool:
        """False if a file has been replaced or written to, so that what was read may be parts of two checkpoints."""
        return all(_version(file) == version for file, version in self.versions.items())


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def read(path: Path) -> Checkpoint:
    """Detects the format from the first bytes, whatever the suffix is."""
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path.absolute()}. Check the path.")
    start = _first_bytes(path)
    if not _is_safetensors(start) and start.lstrip().startswith(b"{"):
        return _read_shards(path)
    return read_file(path)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    """Looks past the header's length, whose first byte can equal that of any other format."""
    return start[5:9] == b"\0\0\0{"


def read_file(path: Path, verify: bool = True) -> Checkpoint:
    """`verify` checks the CRCs, if the file has any."""
    versions, start = {path: _version(path)}, _first_bytes(path)
    with _reporting_damage(path):
        if start.startswith(b"PK\3\4"):
            return Checkpoint(path, *read_zip(path, verify), versions)
        if _is_safetensors(start):
            with needing("safetensors", f"reading {path}"):
                from safetensors.torch import load_file
            return Checkpoint(path, load_file(path), [], versions)
        if start.startswith(b"\x80"):
            return Checkpoint(path, *read_legacy(path), versions)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull`.")
    problem = "is neither a torch.save nor a safetensors file" if start else "is empty"
    raise CheckpointError(f"{path} {problem}. {_REMEDY}")


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ImportError, MemoryError):
        raise
    except Exception as error:  # A parser can fail in any way on damaged bytes.
        # Keep only torch's reason, without its advice to turn the protection off.
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise CheckpointError(f"{path} is truncated or corrupt ({type(error).__name__}: {reason}). {_REMEDY}") from None


def _read_shards(index: Path) -> Checkpoint:
    listing = Checkpoint(index, None, [], {index: _version(index)})
    with _reporting_damage(index):
        shard_of = json.loads(index.read_bytes()).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
        raise CheckpointError(f"{index} has no weight_map, so it is not an index of shards. Pass its directory.")
    names = sorted(set(shard_of.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise CheckpointError(f"{index} names shards outside its directory: {listed(outside)}. Put them beside it.")
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise FileNotFoundError(f"{index} lists shards that are missing: {listed(missing)}. {_REMEDY}")
    shards = {name: read_file(index.parent / name) for name in names}
    for key, name in shard_of.items():
        if not isinstance(shards[name].contents, dict) or key not in shards[name].contents:
            raise CheckpointError(f"{shards[name].path} lacks {key}, which {index.name} says it holds. {_REMEDY}")
    contents = {key: shards[name].contents[key] for key, name in shard_of.items()}
    return Checkpoint.joined(index, contents, [listing, *shards.values()])
