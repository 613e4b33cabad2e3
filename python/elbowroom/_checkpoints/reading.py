"""Opens a checkpoint of any format, and checks that all of it is there."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elbowroom._checkpoints.outcomes import CheckpointError, listed
from elbowroom._checkpoints.torch_file import read_legacy, read_zip
from elbowroom._optional import needing

# Where Transformers and PEFT keep a directory's weights, in their order of preference.
_WEIGHTS = [
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
    for index in ("", ".index.json")
]
_REMEDY = "Copy or download it again, or use an earlier checkpoint."


@dataclasses.dataclass
class Checkpoint:
    path: Path
    contents: Any
    unread: list[str]


def read(path: Path) -> Checkpoint:
    """The format is told from the first bytes, whatever the suffix. A directory gives its weights."""
    if path.is_dir():
        path = _weights_in(path)
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path.absolute()}. Check the path.")
    start = _first_bytes(path)
    if not _is_safetensors(start) and start.lstrip().startswith(b"{"):
        return _read_shards(path)
    return _read_file(path)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    """It begins with its header's length, whose first byte can be any other format's."""
    return start[5:9] == b"\0\0\0{"


def _read_file(path: Path) -> Checkpoint:
    start = _first_bytes(path)
    with _reporting_damage(path):
        if start.startswith(b"PK\3\4"):
            return Checkpoint(path, *read_zip(path))
        if _is_safetensors(start):
            with needing("safetensors", f"reading {path}"):
                from safetensors.torch import load_file
            return Checkpoint(path, load_file(path), [])
        if start.startswith(b"\x80"):
            return Checkpoint(path, *read_legacy(path))
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull`.")
    fault = "is neither a torch.save nor a safetensors file" if start else "is empty"
    raise CheckpointError(f"{path} {fault}. {_REMEDY}")


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ImportError, MemoryError):
        raise
    except Exception as error:  # A parser can fail in any way on damaged bytes.
        # torch wraps its reason in advice to switch the protection off.
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise CheckpointError(f"{path} is truncated or corrupt ({type(error).__name__}: {reason}). {_REMEDY}") from None


def _weights_in(directory: Path) -> Path:
    for pattern in (*_WEIGHTS, "*.index.json", "*.safetensors"):
        found = sorted(directory.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = listed([path.name for path in found])
            raise CheckpointError(f"{directory} holds {names}. Pass one file, or the index that lists the shards.")
    raise FileNotFoundError(f"{directory} holds no safetensors file, index or pytorch_model.bin. Pass the file itself.")


def _read_shards(index: Path) -> Checkpoint:
    with _reporting_damage(index):
        shard_of = json.loads(index.read_bytes()).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
        raise CheckpointError(f"{index} has no weight_map, so it is not an index of shards. Pass its directory.")
    names = sorted(set(shard_of.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise CheckpointError(f"{index} names shards outside its directory: {listed(outside)}. Put them beside it.")
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise FileNotFoundError(f"{index} lists shards that are missing: {listed(missing)}. {_REMEDY}")
    shards = {name: _read_file(index.parent / name) for name in names}
    for key, name in shard_of.items():
        if not isinstance(shards[name].contents, dict) or key not in shards[name].contents:
            raise CheckpointError(f"{shards[name].path} lacks {key}, which {index.name} says it holds. {_REMEDY}")
    contents = {key: shards[name].contents[key] for key, name in shard_of.items()}
    return Checkpoint(index, contents, sorted({name for shard in shards.values() for name in shard.unread}))
