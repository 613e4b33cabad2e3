"""Replaces several files of a directory at once, so that a loader finds all the old ones or all the new ones.

The draft holds `new/`, `old/` with hard links to the files being replaced, and `current`, a symbolic link to `old/`.

1. Each file becomes a symbolic link to `current/NAME`, and so still reads as before.
2. One rename points `current` at `new/`. This is the commit.
3. Each link is replaced by the file that it leads to, or removed if it leads to none.

Step 3 also undoes step 1, so it serves after a failure at any point, and after a killed process. Exchanging whole
directories would be simpler, but fails on NFS and on mount points, and strands every process that works in one.

Without links, the old files move to `old/`, `new/` is renamed `current/`, and its files move in. Loaders refuse the
directory in between, because the files that they look for leave first and arrive last. One checkpoint is always whole,
in `new/` or in `old/`.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from elbowroom._checkpoints.writing import drafts
from elbowroom._frameworks.transformers.layout import entry_points_last

_NO_LINKS = {errno.EACCES, errno.EINVAL, errno.EMLINK, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV}


def files_in(directory: Path) -> list[Path]:
    """The files at any depth, relative to `directory`."""
    return [Path(folder, name).relative_to(directory) for folder, _, names in os.walk(directory) for name in names]


class DirectorySwitch:
    def __init__(self, draft: Path, target: Path) -> None:
        self.draft, self.target = draft, target
        self.new, self._old, self._current = draft / "new", draft / "old", draft / "current"
        self._own_links = draft / "links"  # Copies of old files that were symbolic links already.

    def commit(self, stale: list[Path]) -> None:
        """Makes the new files the checkpoint. Call `finish` afterwards, also if this raises."""
        names = entry_points_last({*files_in(self.new), *stale})
        replaced = [name for name in names if os.path.lexists(self.target / name)]
        for name in replaced:
            if (old := self.target / name).is_dir():
                raise IsADirectoryError(f"cannot write {old}: it is a directory. Move it, or choose another path.")
            if not old.is_symlink():
                drafts.require_writable(old)
            if not old.is_symlink() and (self.new / name).exists():
                drafts.copy_permissions(old, self.new / name)
            (self._old / name).parent.mkdir(parents=True, exist_ok=True)
        # With nothing to replace, links would only dangle, and Transformers takes a dangling link for an adapter.
        if replaced and self._link_old(replaced):
            for name in names:
                drafts.make_directories((self.target / name).parent)
                self._put_link(self._link_text(name), self.target / name)
            self._sync(self.target, names)
            self._put_link("new", self._current)
        else:
            for name in reversed(replaced):
                os.replace(self.target / name, self._old / name)
            self._sync(self.target, replaced)
            self.new.rename(self._current)

    def finish(self) -> None:
        """Leaves plain files, the new ones if they were committed, and removes the draft. It can be repeated."""
        if not self.draft.exists():
            return
        is_linked = self._current.is_symlink()
        if is_linked:
            side = self.new if os.readlink(self._current) == self.new.name else self._old
        else:
            side = self._current if self._current.exists() else self._old
        names = entry_points_last({*files_in(self._old), *files_in(self.new), *files_in(side)})
        drafts.sync(self.draft)
        for name in names:
            place, source = self.target / name, side / name
            if side == self._old and os.path.lexists(self._own_links / name):
                source = self._own_links / name
            if self._is_our_link(name) if is_linked else not os.path.lexists(place):
                if os.path.lexists(source):
                    drafts.make_directories(place.parent)
                    os.replace(source, place)
                elif is_linked:
                    place.unlink()
        self._sync(self.target, names)
        for folder in {self.target / name.parent for name in names} - {self.target}:
            with contextlib.suppress(OSError):
                folder.rmdir()  # Only if it is empty.
        if self._old.exists():  # First, because without `current` these files would be put back.
            shutil.rmtree(self._old)
        shutil.rmtree(self.draft, ignore_errors=True)

    def whole_side(self) -> Path | None:
        """The whole checkpoint in the draft, if a switch without links has begun."""
        if self._current.is_symlink() or not files_in(self._old):
            return None
        return self._old if self._current.exists() else self.new

    def _link_old(self, names: list[Path]) -> bool:
        """False if the file system has no links."""
        try:
            self._current.symlink_to("old")
            for name in names:
                if (old := self.target / name).is_symlink():
                    (self._own_links / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._own_links / name).symlink_to(os.readlink(old))
                    (self._old / name).symlink_to(os.path.realpath(old))
                else:
                    os.link(old, self._old / name)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            for folder in (self._old, self._own_links):
                for name in files_in(folder):
                    (folder / name).unlink()
            self._current.unlink(missing_ok=True)
            return False
        self._sync(self._old, names)
        drafts.sync(self.draft)
        drafts.sync(self.draft.parent)
        return True

    def _link_text(self, name: Path) -> str:
        """The link's target. It is relative, so that the directory can be moved or copied."""
        return os.path.relpath(self._current / name, (self.target / name).parent.resolve())

    def _is_our_link(self, name: Path) -> bool:
        place = self.target / name
        return place.is_symlink() and os.readlink(place) == self._link_text(name)

    def _put_link(self, text: str, place: Path) -> None:
        (self.draft / "link").symlink_to(text)
        os.replace(self.draft / "link", place)

    @staticmethod
    def _sync(root: Path, names: Iterable[Path]) -> None:
        for folder in {root / name.parent for name in names}:
            if folder.exists():
                drafts.sync(folder)
