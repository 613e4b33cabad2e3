"""Writes a checkpoint directory as a draft, and then puts all of it in place at once."""

import contextlib
import errno
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from elbowroom._checkpoints.signals import delayed_signals
from elbowroom._checkpoints.writing import drafts
from elbowroom._checkpoints.writing.directory_switch import DirectorySwitch, files_in


def write_directory(path: Path, write: Callable[[Path], object], find_stale: Callable[[Path], list[Path]]) -> int:
    """Returns the bytes written.

    `find_stale` is given the directory of new files. It names the old files that must go, or raises to refuse. Every
    other file stays, and so does the directory itself.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"cannot write {path}: it is a file, and this checkpoint is a directory. Rename one.")
    with delayed_signals(fatal=True) as signals, contextlib.ExitStack() as stack:
        with drafts.explaining(path, drafts.UNCHANGED):
            drafts.make_directories(target.parent)
            if _drafts_of(target):
                with _sole_writer(target):
                    _finish_abandoned(target)
            switch = _new_switch(path, target, stack)
            size = signals.allow(lambda: _fill(switch.new, write))
            if not files_in(switch.new):  # Transformers writes from rank 0 only.
                return 0
            if not (switch.draft / "lock").exists():  # Some file systems do not share locks between machines.
                raise OSError(errno.EBUSY, "another machine is saving to the same path")
            if not _create(switch.new, target):
                stack.enter_context(_sole_writer(target))
                _finish_abandoned(target)
                stack.callback(_finish, path, switch)
                switch.commit(find_stale(switch.new))
        with drafts.explaining(path, drafts.UNFINISHED):
            drafts.sync(target.parent)
    return size


def _drafts_of(target: Path) -> list[Path]:
    return drafts.drafts_of(target, ".") + drafts.drafts_of(target.parent, target.name)


def _new_switch(path: Path, target: Path, stack: contextlib.ExitStack) -> DirectorySwitch:
    """Makes and locks a draft, inside the target if that exists: it may be a mount point, or its parent read-only."""
    while True:
        draft = drafts.new_draft(target, ".") if target.exists() else drafts.new_draft(target.parent, target.name)
        switch = DirectorySwitch(draft, target)
        stack.callback(_finish, path, switch)
        draft.mkdir()
        # Another writer may remove it as abandoned before it is locked.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            stack.enter_context(drafts.locked(draft / "lock"))
            return switch


def _finish(path: Path, switch: DirectorySwitch) -> None:
    with drafts.explaining(path, drafts.UNFINISHED):
        switch.finish()


def _finish_abandoned(target: Path) -> None:
    for draft in _drafts_of(target):
        with drafts.if_abandoned(draft / "lock") as abandoned:
            if abandoned:
                DirectorySwitch(draft, target).finish()
        if abandoned:
            shutil.rmtree(draft, ignore_errors=True)  # NFS keeps a directory while a file in it is open.


@contextlib.contextmanager
def _sole_writer(target: Path) -> Iterator[None]:
    """Locks the directory. Two processes that switched the same files at once would mix their checkpoints."""
    with contextlib.ExitStack() as stack:
        while target.exists():
            with contextlib.suppress(BlockingIOError):
                stack.enter_context(drafts.locked(target / ".elbowroom.lock", wait=True))
                stack.callback((target / ".elbowroom.lock").unlink, missing_ok=True)
                break
        yield


def _fill(directory: Path, write: Callable[[Path], object]) -> int:
    directory.mkdir()
    write(directory)
    files = [directory / name for name in files_in(directory)]
    for file in files:
        # The framework calls torch.save for some files itself, so their writes were not checked here.
        if file.suffix in (".bin", ".pt", ".pth") and _is_cut_short(file):
            raise OSError(errno.EIO, f"torch.save could not finish {file.name}")
    for entry in (*files, *{file.parent for file in files}, directory):
        drafts.sync(entry)
    return sum(file.stat().st_size for file in files)


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        return b"PK\3\4".startswith(file.read(4)) and not zipfile.is_zipfile(file)


def _create(new: Path, target: Path) -> bool:
    """Renames the draft into place. Returns False if the directory exists, perhaps made just now by another process."""
    if target.exists():
        return False
    try:
        new.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True
