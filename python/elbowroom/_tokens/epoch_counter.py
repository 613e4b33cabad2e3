"""Counts a stream's epochs across a process and its DataLoader workers.

A loader with workers never calls the dataset in its own process, and persistent workers never see a later copy of it.
So the count lives in an anonymous file that all of them have open, and the first worker to begin a pass advances it.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import multiprocessing.context
import multiprocessing.reduction
import os
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

# The most passes that may wait for a worker to join. A worker that was killed while starting never joins.
_MOST_OPEN_PASSES = 32
_CLOSE_ON_EXEC = 1


def _file_in_memory() -> int:
    """Calls `memfd_create` in the C library, since Conda's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"elbowroom-epochs", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class EpochCounter:
    def __init__(self, upcoming: int = 0, shared: Any = None) -> None:
        self._file: int = shared.detach() if shared else _file_in_memory()
        weakref.finalize(self, os.close, self._file)
        self._upcoming = upcoming
        self._passes_here = 0

    def set(self, epoch: int) -> None:
        with self._count() as count:
            count["next"] = epoch

    def upcoming(self) -> int:
        with self._count() as count:
            return int(count["next"])

    def begin(self) -> int:
        """The epoch of the pass that is starting, the same in all of its workers."""
        worker = get_worker_info()
        with self._count() as count:
            if worker is None:
                return _advance(count)
            # A loader's workers share a base seed, which persistent ones keep from pass to pass.
            self._passes_here += 1
            name = [worker.seed - worker.id, worker.num_workers, self._passes_here]
            passes = count["open"]
            ours = next((one for one in passes if one["name"] == name and worker.id in one["awaited"]), None)
            if ours is None:
                ours = {"name": name, "epoch": _advance(count), "awaited": list(range(worker.num_workers))}
                passes.append(ours)
            ours["awaited"].remove(worker.id)
            count["open"] = [one for one in passes if one["awaited"]][-_MOST_OPEN_PASSES:]
            return int(ours["epoch"])

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started shares the file. Any other copy gets a counter of its own."""
        upcoming = self.upcoming()
        if multiprocessing.context.get_spawning_popen() is None:
            return EpochCounter, (upcoming,)
        return EpochCounter, (upcoming, multiprocessing.reduction.DupFd(self._file))

    @contextlib.contextmanager
    def _count(self) -> Iterator[dict[str, Any]]:
        """Locks and yields the count of the process that takes the batches. Each forked rank has its own."""
        parent = multiprocessing.parent_process()
        reader = parent.pid if parent and get_worker_info() else os.getpid()
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            stored = os.pread(self._file, os.fstat(self._file).st_size, 0)
            counts = json.loads(stored or "{}")
            count = counts.setdefault(str(reader), {"next": self._upcoming, "open": []})
            yield count
            # One write, padded, so that a process killed here leaves the file whole.
            os.pwrite(self._file, json.dumps(counts).encode().ljust(len(stored)), 0)
            self._upcoming = count["next"]
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def _advance(count: dict[str, Any]) -> int:
    epoch: int = count["next"]
    count["next"] = (epoch + 1) % 2**64
    return epoch
