"""The files that this process has mapped, as the kernel lists them."""

import bisect
import os
from typing import NamedTuple


class FileMapping(NamedTuple):
    start: int
    end: int
    offset: int
    path: str
    is_writable: bool
    is_shared: bool


def file_mappings() -> list[FileMapping]:
    """The mappings of files that are not deleted, sorted by address."""
    found = []
    with open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, rights, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            if path and os.path.isfile(path[0]):
                start, end = (int(address, 16) for address in span.split("-"))
                found.append(FileMapping(start, end, int(offset, 16), path[0], "w" in rights, "s" in rights))
    return found


def mapping_at(mappings: list[FileMapping], start: int, end: int) -> FileMapping | None:
    """The mapping that contains these addresses."""
    at = bisect.bisect_right(mappings, start, key=lambda mapping: mapping.start) - 1
    return mappings[at] if at >= 0 and end <= mappings[at].end else None
