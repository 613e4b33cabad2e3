"""Pickles memory-mapped texts as places in their files. NumPy and torch would both copy the tokens."""

from __future__ import annotations

import bisect
import mmap
import os
from typing import Any, NamedTuple

import numpy as np
import torch

Array = np.ndarray[Any, np.dtype[Any]]
_PLACE = np.dtype([("source", "i4"), ("offset", "i8"), ("length", "i8"), ("stride", "i8")])


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class MappedTexts:
    """A sequence of texts that opens each file once, and makes a view only when it is asked for one."""

    def __init__(self, sources: list[tuple[str, str]], places: Array, unmapped: dict[int, Any]) -> None:
        self._sources, self._places, self._unmapped = sources, places, unmapped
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
                self._files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray((length,), dtype, self._files[path], offset, (stride,))

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedTexts, (self._sources, self._places, self._unmapped)


def portable(texts: Any) -> Any:
    """What to pickle in place of `texts`. A sequence of the user's own class is left to pickle itself."""
    if not isinstance(texts, list | tuple | np.ndarray | torch.Tensor):
        return texts
    mappings = _shared_mappings()
    starts = [mapping.start for mapping in mappings]
    sources: dict[tuple[str, str], int] = {}
    places, unmapped = np.zeros(len(texts), _PLACE), {}
    for number in range(len(texts)):
        text = texts[number]
        if isinstance(text, torch.Tensor) or (isinstance(text, np.ndarray) and text.size):
            # As a tensor, each text would take a file descriptor on its way to a worker.
            array = text.detach().numpy() if isinstance(text, torch.Tensor) else text
            first = array.ctypes.data
            low, high = sorted((first, first + (len(array) - 1) * array.strides[0]))
            at = bisect.bisect_right(starts, low) - 1
            if at >= 0 and high + array.itemsize <= mappings[at].end:
                start, _, offset, path = mappings[at]
                source = sources.setdefault((path, array.dtype.str), len(sources))
                places[number] = source, offset + first - start, len(array), array.strides[0]
                continue
            text = array
        unmapped[number] = text
    return MappedTexts(list(sources), places, unmapped) if sources else list(unmapped.values())


def _shared_mappings() -> list[_Mapping]:
    """Those that another process can open to the same bytes: not private, and of a file that still has its name.

    The kernel is asked, since a slice of a `np.memmap` reports its parent's offset, and a tensor knows no file at all.
    """
    found: list[_Mapping] = []
    with open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, rights, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            if rights.endswith("s") and path and os.path.isfile(path[0]):
                start, end = (int(address, 16) for address in span.split("-"))
                found.append(_Mapping(start, end, int(offset, 16), path[0]))
    return found
