"""Pickles memory-mapped texts as a path and an offset. NumPy and torch would both copy the tokens."""

from __future__ import annotations

import mmap
import multiprocessing.context
import os
from typing import Any

import numpy as np
import torch

from elbowroom._process.file_mappings import file_mappings, mapping_at

Array = np.ndarray[Any, np.dtype[Any]]
_PLACE = np.dtype([("source", "i4"), ("offset", "i8"), ("length", "i8"), ("stride", "i8")])


class MappedTexts:
    """A sequence of texts that opens each file once, and makes a view only when it is asked for one."""

    def __init__(
        self,
        sources: list[tuple[str, str]],
        places: Array,
        unmapped: dict[int, Any],
        inodes: dict[str, int] | None = None,
    ) -> None:
        self._sources, self._places, self._unmapped, self._inodes = sources, places, unmapped, inodes or {}
        self._files: dict[str, mmap.mmap] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> Any:
        if number in self._unmapped:
            return self._unmapped[number]
        source, offset, length, stride = self._places[number].item()
        path, dtype = self._sources[source]
        if path not in self._files:
            with open(path, "rb") as file:
                if path in self._inodes and os.fstat(file.fileno()).st_ino != self._inodes[path]:
                    raise RuntimeError(f"{path} was replaced while the stream was in use. Make a new TokenStream.")
                self._files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray((length,), dtype, self._files[path], offset, (stride,))

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedTexts, (self._sources, self._places, self._unmapped, self._inodes)


def portable(texts: Any) -> Any:
    """What to pickle in place of `texts`. A sequence of the user's own class is left to pickle itself."""
    if not isinstance(texts, list | tuple | np.ndarray | torch.Tensor):
        return texts
    # Ask the kernel, since a slice of a `np.memmap` reports its parent's offset, and a tensor does not know its file.
    mappings = [mapping for mapping in file_mappings() if mapping.is_shared]
    sources: dict[tuple[str, str], int] = {}
    places, unmapped = np.zeros(len(texts), _PLACE), {}
    for number in range(len(texts)):
        text = texts[number]
        if isinstance(text, torch.Tensor) or (isinstance(text, np.ndarray) and text.size):
            # As a tensor, each text would take a file descriptor on its way to a worker.
            array = text.detach().numpy() if isinstance(text, torch.Tensor) else text
            first = array.ctypes.data
            low, high = sorted((first, first + (len(array) - 1) * array.strides[0]))
            if mapping := mapping_at(mappings, low, high + array.itemsize):
                source = sources.setdefault((mapping.path, array.dtype.str), len(sources))
                places[number] = source, mapping.offset + first - mapping.start, len(array), array.strides[0]
                continue
            text = array
        unmapped[number] = text
    # A worker must read the same files as its parent. A saved stream may be opened with copies of them.
    is_for_a_worker = multiprocessing.context.get_spawning_popen() is not None
    inodes = {path: os.stat(path).st_ino for path, _ in sources} if is_for_a_worker else {}
    return MappedTexts(list(sources), places, unmapped, inodes) if sources else list(unmapped.values())
