"""Copies storages to host memory or to a file. The copies count against no device and no budget."""

import errno
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch.utils._mode_utils import no_dispatch

from elbowroom import _native

_CHUNK_BYTES = 2**23
# Beyond 32 MiB, the copies go to a file.
_MOST_BYTES_IN_MEMORY = 2**25
# Left free, for checkpoints and logs.
_DISK_HEADROOM = 2**30

# Each chunk's bytes, or their offset in the file.
Copy = list[bytearray | int]


class HostCopies:
    """A set of copies. Their temporary file has no name, and is deleted with this object."""

    def __init__(self) -> None:
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._file_bytes = 0

    def save(self, storage: torch.UntypedStorage) -> Copy:
        """Raises OSError if the disk has no room."""
        is_small = self._bytes_in_memory + storage.nbytes() <= _MOST_BYTES_IN_MEMORY
        if is_small:
            self._bytes_in_memory += storage.nbytes()
        else:
            self._prepare_file(storage.nbytes())
        with torch._C.DisableTorchFunction(), no_dispatch():
            return [_read(chunk) if is_small else self._append(_read(chunk)) for chunk in _chunks(storage)]

    def restore(self, storage: torch.UntypedStorage, copy: Copy) -> None:
        """Writes only what differs, so that the clean pages of a mapped file stay clean."""
        with torch._C.DisableTorchFunction(), no_dispatch():
            for chunk, saved in self._pairs(storage, copy):
                if saved != _read(chunk):
                    chunk.copy_(torch.frombuffer(saved, dtype=torch.uint8))

    def fill(self, storage: torch.UntypedStorage, copy: Copy) -> None:
        """Writes the whole copy into a new storage."""
        with torch._C.DisableTorchFunction(), no_dispatch():
            for chunk, saved in self._pairs(storage, copy):
                chunk.copy_(torch.frombuffer(saved, dtype=torch.uint8))

    def _pairs(self, storage: torch.UntypedStorage, copy: Copy) -> Iterator[tuple[torch.Tensor, bytearray]]:
        for chunk, kept in zip(_chunks(storage), copy, strict=True):
            yield chunk, self._read_file(kept, len(chunk)) if isinstance(kept, int) else kept

    def _prepare_file(self, size: int) -> None:
        if self._file is None:
            self._directory = _native.directory_on_disk() or tempfile.gettempdir()
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if shutil.disk_usage(self._directory).free < size + _DISK_HEADROOM:
            raise OSError(
                errno.ENOSPC,
                f"elbowroom must keep a copy of at least {_native.size_text(self._file_bytes + size)} of tensors, and "
                f"{self._directory} has no room for it. Set TMPDIR to a directory on a larger disk",
            )

    def _append(self, data: bytearray) -> int:
        assert self._file is not None
        offset, done = self._file_bytes, 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), memoryview(data)[done:], offset + done)
        self._file_bytes += done
        return offset

    def _read_file(self, offset: int, size: int) -> bytearray:
        assert self._file is not None
        data = bytearray(size)
        if os.preadv(self._file.fileno(), [data], offset) != size:
            raise OSError(errno.EIO, f"elbowroom's copy of a tensor in {self._directory} is truncated. Check that disk")
        return data


def new_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    """Allocates through a tensor, since on the CPU `UntypedStorage(size)` ignores an installed allocator."""
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _chunks(storage: torch.UntypedStorage) -> Iterator[torch.Tensor]:
    """Views of 8 MiB, which leave the tensor's version counter alone. It first waits for all CUDA streams."""
    if storage.device.type == "cuda":
        torch.cuda.synchronize(storage.device)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    for start in range(0, len(whole), _CHUNK_BYTES):
        yield whole[start : start + _CHUNK_BYTES]


def _read(chunk: torch.Tensor) -> bytearray:
    data = bytearray(len(chunk))
    torch.frombuffer(data, dtype=torch.uint8).copy_(chunk)
    return data
