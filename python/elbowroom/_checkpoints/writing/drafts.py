"""A checkpoint is written as a hidden draft first. This names, locks and syncs drafts, and explains write errors.

A writer locks its draft, and the kernel drops the lock when the process dies. So a draft that can be locked is one
that a killed process left behind.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

UNCHANGED = "Whatever was there is unchanged. Make room, or choose another place."
UNFINISHED = "The path holds a whole checkpoint, but it may be the old one. Save again."
_TORCH_FAILED = "torch.save could not finish a file"


def new_draft(directory: Path, name: str) -> Path:
    """A path in `directory` for a draft of `name`."""
    return directory / f"{_prefix(name)}{secrets.token_hex(6)}.partial"


def drafts_of(directory: Path, name: str) -> list[Path]:
    prefix = _prefix(name)
    try:
        return [directory / entry for entry in os.listdir(directory) if entry.startswith(prefix)]
    except (FileNotFoundError, PermissionError):
        return []


def _prefix(name: str) -> str:
    """The start of a draft's name. It uses a hash, because `name` may already have the greatest length allowed."""
    return f".elbowroom-{zlib.crc32(os.fsencode(name)):08x}-"


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[int]:
    """Creates and locks a file. Raises `BlockingIOError` if another process holds it, or has just removed it.

    On a file system without locks, the file is only opened.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        lock(descriptor, wait=wait)
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))):
            raise BlockingIOError
        yield descriptor
    finally:
        os.close(descriptor)


def lock(descriptor: int, *, wait: bool = False) -> bool:
    """Locks the file. Returns False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextlib.contextmanager
def if_abandoned(path: Path) -> Iterator[bool]:
    """Whether the process that locked `path` is known to be gone. It stays locked during the block."""
    with contextlib.ExitStack() as stack:
        try:
            abandoned = lock(stack.enter_context(locked(path)))
        except OSError:
            abandoned = False
        yield abandoned


def sync(path: Path) -> None:
    """Writes a file's data, or a directory's entries, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Not every directory can be read, nor can every file system sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def make_directories(path: Path) -> None:
    if not path.is_dir():
        make_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def require_writable(path: Path) -> None:
    """Refuses a read-only file, which a rename would replace without asking."""
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(
            f"cannot write {path}: it is read-only. Choose another path, or allow writing with chmod."
        )


def copy_permissions(old: Path, new: Path) -> None:
    """Copies the owner, group, mode and access control list, as far as this user and this file system allow."""
    if old.exists():
        status = old.stat()
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
        with contextlib.suppress(OSError):
            acl = "system.posix_acl_access"
            os.setxattr(new, acl, os.getxattr(old, acl))
        if new.stat().st_mode != status.st_mode:
            shutil.copymode(old, new)


@contextlib.contextmanager
def explaining(path: Path, remedy: str) -> Iterator[None]:
    """Raises the first cause of a failed write, and says what it means for `path`."""
    try:
        yield
    except Exception as error:
        cause = _first_cause(error)
        if isinstance(cause, OSError) and cause.errno:
            raise OSError(cause.errno, f"cannot write {path}: {cause.strerror}. {remedy}") from None
        if cause is error:
            raise
        raise cause from None


def _first_cause(error: BaseException) -> BaseException:
    # When a write is interrupted, torch's writer fails again on closing, and its error hides the first.
    if isinstance(error, RuntimeError) and "inline_container" in str(error):
        return _first_cause(error.__context__) if error.__context__ else OSError(errno.EIO, _TORCH_FAILED)
    if isinstance(error, RuntimeError) and "iostream error" in str(error):  # Given a path, it keeps no error number.
        return OSError(errno.EIO, _TORCH_FAILED)
    if type(error).__name__ == "SafetensorError" and (code := re.search(r"os error (\d+)", str(error))):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return error
