"""Reads a file that `torch.save` wrote. Its tensors are views of the mapped file."""

import copy
import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from elbowroom._checkpoints.reading import checksums
from elbowroom._checkpoints.reading.pickle_scan import PickleScan, scan_pickle
from elbowroom._checkpoints.reading.placeholders import placeholders
from elbowroom._checkpoints.results import CheckpointError


def read_zip(path: Path, verify: bool) -> tuple[Any, list[str]]:
    """The contents, and the classes left unread."""
    scan = PickleScan()
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        records = _records(archive)
        if "constants.pkl" in records:
            raise CheckpointError(f"{path} is a TorchScript program. If you trust it, open it with torch.jit.load.")
        if "data.pkl" not in records:
            raise CheckpointError(f"{path} is a zip archive, but not one that torch.save wrote. Unpack it first.")
        if verify and checksums.has_checksums(archive):
            checksums.verify(archive, file)
        pickled = _pickle_in(archive)
    _check_protocol(pickled, path)
    scan_pickle(io.BytesIO(pickled), scan)
    # Check each length: with mmap, torch trusts the pickle, and would read on into the next record.
    for key, size in _storage_bytes(scan).items():
        if f"data/{key}" not in records or records[f"data/{key}"].file_size < size:
            raise EOFError(f"the data of storage {key} is missing or short")
    compressed = any(record.compress_type != zipfile.ZIP_STORED for record in records.values())
    allowed, unread = placeholders(scan.uses, str(path))
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", mmap=not compressed, weights_only=True), unread


def outline(path: Path) -> Any:
    """The file's containers and plain values, with each object as a dict of its attributes, and no tensor data.

    It takes any pickle protocol, and plain pickles too.
    """
    with path.open("rb") as file:
        start = file.peek(4)
        if start.startswith(b"PK\3\4"):
            with zipfile.ZipFile(file) as archive:
                return scan_pickle(io.BytesIO(_pickle_in(archive)), PickleScan())
        if not start.startswith(pickle.PROTO):
            return None
        if (first := scan_pickle(file, PickleScan())) != torch.serialization.MAGIC_NUMBER:
            return first
        *_version_and_platform, contents = (scan_pickle(file, PickleScan()) for _ in range(3))
        return contents


def _records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {record.filename.partition("/")[2]: record for record in archive.infolist()}


def _pickle_in(archive: zipfile.ZipFile) -> bytes:
    record = copy.copy(_records(archive)["data.pkl"])
    del record.CRC  # Or zipfile would refuse a file that was written without checksums.
    return archive.read(record)


def read_legacy(path: Path) -> tuple[Any, list[str]]:
    """The format from before torch 1.6: five pickles, then each storage after its length.

    `torch.load` cannot map it, so its restricted unpickler is given the storages directly.
    """
    scan = PickleScan()
    with path.open("rb") as file:
        _check_protocol(file.peek(2), path)
        if scan_pickle(file, scan) != torch.serialization.MAGIC_NUMBER:
            placeholders(scan.uses, str(path))
            raise CheckpointError(f"{path} is a plain pickle, not a checkpoint. Write the state with torch.save.")
        for _version_then_platform in range(2):
            scan_pickle(file, scan)
        start = file.tell()
        scan_pickle(file, scan)
        keys = scan_pickle(file, scan)
        storages = _map_storages(path, file.tell(), keys, _storage_bytes(scan))

        def storage(saved: Any) -> object:
            if saved[0] != "storage":
                return saved[1]
            _, kind, key, _, _, view = saved
            dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
            data = storages[key][view[1] * dtype.itemsize :] if view else storages[key]
            return torch_storage.TypedStorage(wrap_storage=data, dtype=dtype, _internal=True)

        torch_storage: Any = torch.storage
        allowed, unread = placeholders(scan.uses, str(path))
        file.seek(start)
        unpickler: Any = torch._weights_only_unpickler.Unpickler(file, encoding="utf-8")
        unpickler.persistent_load = storage
        with torch.serialization.safe_globals(allowed):
            contents = unpickler.load()
    torch._utils._validate_loaded_sparse_tensors()  # type: ignore[no-untyped-call]
    return contents, unread


def _map_storages(path: Path, offset: int, keys: list[str], sizes: dict[str, int]) -> dict[str, Any]:
    length = path.stat().st_size
    whole: Any = torch.UntypedStorage.from_file(os.fspath(path), False, length)
    storages = {}
    for key in keys:
        start, offset = offset + 8, offset + 8 + sizes[key]
        if offset > length:
            raise EOFError(f"it ends within the data of storage {key}")
        storages[key] = whole[start:offset]
    return storages


def _storage_bytes(scan: PickleScan) -> dict[str, int]:
    def item_bytes(kind: str) -> int:
        name = kind.rpartition(".")[2]
        return 1 if name == "UntypedStorage" else int(serialization.StorageType(name).dtype.itemsize)

    serialization: Any = torch.serialization
    items = {kind: item_bytes(kind) for kind in {kind for kind, _ in scan.storages.values()}}
    return {key: length * items[kind] for key, (kind, length) in scan.storages.items()}


def _check_protocol(pickled: bytes, path: Path) -> None:
    if pickled[:1] == pickle.PROTO and pickled[1] > 3:
        raise CheckpointError(
            f"{path} uses pickle protocol {pickled[1]}, which torch cannot read safely. Write it with torch.save and "
            "its default protocol."
        )
