"""Replaces a file in one rename, so that a failure leaves the old checkpoint and nothing else."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from elbowroom._checkpoints.signals import delayed_signals
from elbowroom._checkpoints.writing import drafts


class _Sink:
    """A file that keeps write errors for later. Torch's writer aborts the process if one reaches its destructor."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        file, self.file = self.file, None  # Stays None after any failure, and the rest is discarded.
        if file is not None:
            try:
                file.write(data)
                self.file = file
            except OSError as error:
                self.error = error
        return len(data)

    def rewind(self, count: int) -> None:
        if self.file is not None:
            self.file.seek(-count, os.SEEK_CUR)

    def flush(self) -> None:
        pass


def write_through(file: Any, write: Callable[[Any], object]) -> None:
    sink = _Sink(file)
    try:
        write(sink)
    finally:
        sink.file = None
    if sink.error:
        raise sink.error


def write_file(path: Path, write: Callable[[Any], object], check: Callable[[], object] = lambda: None) -> int:
    """Returns the bytes written. A symbolic link stays, and its target is replaced.

    `check` raises if the file at `path` must not be replaced. It runs again after the write, because another process
    may have put a file there meanwhile.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not a regular file. Give the path of a file.")
    drafts.require_writable(target)
    check()
    with delayed_signals(fatal=True) as signals:
        with drafts.explaining(path, drafts.UNCHANGED):
            drafts.make_directories(target.parent)
            _remove_abandoned(target)
            with _draft(target) as (descriptor, source):
                drafts.copy_permissions(target, source)
                with _buffered(descriptor) as file:
                    size = signals.allow(lambda: _fill(file, write))
                if not _create(source, target):
                    check()
                    _replace(source, target)
        with drafts.explaining(path, drafts.UNFINISHED):
            drafts.sync(target.parent)
    return size


def write_torch_file(path: Path, contents: object, **options: Any) -> int:
    """`torch.save`, made atomic. It copies one storage at a time to the host."""
    return write_file(path, lambda file: torch.save(contents, file, **options))


def _remove_abandoned(target: Path) -> None:
    for draft in drafts.drafts_of(target.parent, target.name):
        with drafts.if_abandoned(draft) as abandoned, contextlib.suppress(OSError):
            if abandoned:
                draft.unlink()


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[tuple[int, Path]]:
    """An open, locked file and a path to it. Where possible it has no name, so that even `kill -9` leaves nothing."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            stack.callback(os.close, descriptor)
            drafts.lock(descriptor)
            source = Path(f"/proc/self/fd/{descriptor}")
            source.stat()  # /proc may not be mounted.
        except OSError:
            descriptor, source = _named_draft(target, stack)
        yield descriptor, source


def _named_draft(target: Path, stack: contextlib.ExitStack) -> tuple[int, Path]:
    while True:
        with contextlib.suppress(BlockingIOError):  # Another writer removed it as abandoned before the lock.
            source = stack.enter_context(_temporary_name(target))
            return stack.enter_context(drafts.locked(source)), source


@contextlib.contextmanager
def _temporary_name(target: Path) -> Iterator[Path]:
    name = drafts.new_draft(target.parent, target.name)
    try:
        yield name
    finally:
        if os.path.lexists(name):
            name.unlink(missing_ok=True)


@contextlib.contextmanager
def _buffered(descriptor: int) -> Iterator[BinaryIO]:
    """Opens a buffered file. If the write fails, a second error on closing does not hide the first, or Ctrl-C."""
    with open(descriptor, "wb", closefd=False) as file:
        try:
            yield file
        except BaseException:
            with contextlib.suppress(OSError):
                file.close()
            raise


def _fill(file: BinaryIO, write: Callable[[Any], object]) -> int:
    write_through(file, write)
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


def _create(source: Path, target: Path) -> bool:
    """Links the file into place. Returns False if the target exists, or the file system has no hard links."""
    try:
        # Python follows the link in /proc only if given a directory's descriptor, which an absolute path ignores.
        os.link(source, target, src_dir_fd=0)
    except OSError:
        return False
    return True


def _replace(source: Path, target: Path) -> None:
    if source.parent == target.parent:
        os.replace(source, target)
        return
    with _temporary_name(target) as name:
        if not _create(source, name):
            shutil.copyfile(source, name)
            drafts.copy_permissions(source, name)
            drafts.sync(name)
        os.replace(name, target)
