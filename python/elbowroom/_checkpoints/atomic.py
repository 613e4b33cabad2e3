"""Writes beside the destination and then renames, so that a failure leaves the old checkpoint and nothing else."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

# A Transformers checkpoint's own files. One left from the checkpoint being replaced would be read with the new ones.
_CHECKPOINT_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(optimizer|scheduler|scaler)\.pt|trainer_state\.json|rng_state\.pth"
)


class _Sink:
    """torch's writer aborts the process if it meets a failed file while being destroyed, so it is never shown one."""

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


def write_file(path: Path, write: Callable[[Any], object]) -> int:
    """Returns the bytes written. A symbolic link stays, and its target is replaced."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not a regular file. Give the path of a file.")
    draft = _draft_in(target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _created(draft) as file:
            if target.exists():
                shutil.copymode(target, draft)
            write_through(file, write)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        os.replace(draft, target)
    except BaseException as error:
        if os.path.lexists(draft):
            draft.unlink()
        _raise_cause(error, path)
        raise
    return size


def write_directory(path: Path, write: Callable[[Path], object]) -> int:
    """Files that are no part of a checkpoint stay in a directory that exists."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"cannot write {path}: it is a file, and this checkpoint is a directory. Rename one.")
    draft = _draft_in(target if target.exists() else target.parent)
    try:
        try:
            draft.mkdir(parents=True)
            write(draft)
            files = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
            size = sum(_sync(draft / name) for name in files)
        except BaseException as error:
            _raise_cause(error, path)
            raise
        if not target.exists():
            draft.rename(target)
            return size
        try:
            _move_in(draft, files, target)
        except KeyboardInterrupt:
            _move_in(draft, files, target)  # Only renames are left, and stopping would mix two checkpoints.
            raise
        return size
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    """Closing writes what is left in the buffer, and a failure of that must not hide the first one, or Ctrl-C."""
    with path.open("xb") as file:
        try:
            yield file
        except BaseException:
            with contextlib.suppress(OSError):
                file.close()
            raise


def _draft_in(directory: Path) -> Path:
    return directory / f".elbowroom-{secrets.token_hex(6)}.partial"


def _sync(path: Path) -> int:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path.stat().st_size


def _move_in(draft: Path, files: list[Path], target: Path) -> None:
    for name in files:
        if (draft / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft / name, target / name)
    for old in list(target.iterdir()):
        if _CHECKPOINT_FILES.fullmatch(old.name) and Path(old.name) not in files:
            old.unlink()


def _raise_cause(error: BaseException, path: Path) -> None:
    """When a write is interrupted, torch's writer fails again on closing, and its error hides the first."""
    cause = error.__context__ if isinstance(error, RuntimeError) and "inline_container" in str(error) else error
    if isinstance(cause, OSError) and cause.errno:
        remedy = "Whatever was there is unchanged. Make room, or choose another place."
        raise OSError(cause.errno, f"cannot write {path}: {cause.strerror}. {remedy}") from None
    if isinstance(cause, KeyboardInterrupt) and cause is not error:
        raise cause from None
