"""`record`, `mark` and `report`."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from elbowroom import _native
from elbowroom._api.stats import sync_stock_allocator
from elbowroom._install import install, recording_origins
from elbowroom._process.ranks import current_rank, world_size
from elbowroom._results import Result

_Path = str | os.PathLike[str]


def _expanded(path: _Path) -> Path:
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextlib.contextmanager
def recording(path: Path, limit: object, rank: int | None, is_lazy: bool) -> Iterator[_native.Recorder]:
    with recording_origins():
        sync_stock_allocator()
        command = shlex.join([os.path.basename(sys.executable), *sys.orig_argv[1:]]).encode(errors="replace").decode()
        size = None if rank is None else world_size()
        recorder = _native.Recorder(path, None if limit is None else str(limit), rank, size, command, is_lazy)
        try:
            yield recorder
        finally:
            recorder.stop()


@contextlib.contextmanager
def record(path: _Path, limit: float | str | None = None) -> Iterator[Path]:
    """Record every allocation and free within the block, for `elbowroom report`. It installs elbowroom if need be.

    Args:
        path: The file to write. A rank writes NAME.rankN.EXT, and the block gets the real path.
        limit: Past this size, or share of the free disk, only the start, the peak and the tail stay in detail.
            Default: 1 GiB.
    """
    named = _expanded(path)
    install()
    with recording(named, limit, current_rank(), is_lazy=False) as recorder:
        yield recorder.path


def mark(name: str) -> None:
    """Put a named mark on the timeline of any recording that is running. With none, it does nothing."""
    _native.mark(str(name).encode(errors="replace").decode())


class Report(Result):
    peak_live_bytes: int
    peak_reserved_bytes: int | None


def report(file: _Path, *others: _Path, compare: _Path | None = None) -> Report:
    """What `elbowroom report` gives: the page in Jupyter, the text in a terminal, and the JSON's keys as attributes.

    Raises:
        ValueError: A file cannot be read. The message names it and the cause.
    """
    earlier = [] if compare is None else [_expanded(compare)]
    return Report(_native.report([_expanded(path) for path in (file, *others)], earlier))
