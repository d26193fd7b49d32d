"""Who may read a local file, and new files and folders that nobody else may read.

A restriction is part of the call that creates a file, so the file is never more open, and the umask stays as it is.
"""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from oocgbm_storage.files import BINARY

_BEING_THE_OWNER = ""
# Linux keeps an access list as a header, and then entries of a tag, permissions and an id.
_LIST_HEADER_BYTES, _LIST_ENTRY = 4, struct.Struct("<HHI")
_TAGS_OF_MODE_BITS = (0x01, 0x10, 0x20)


class _AccessList(NamedTuple):
    group: int
    entries: frozenset[tuple[int, ...]]


# What a reader needs besides being the owner: to be in a group, to be on a list, or to pass a path that shuts one out.
Conditions = frozenset[int | _AccessList | str]


class Readers(NamedTuple):
    """The most that a new file or folder may allow. The umask can take more away."""

    mode: int
    group: int | None = None

    def create_file(self, path: str | os.PathLike[str]) -> int:
        """Returns a descriptor for writing. Raises FileExistsError if there is a file or a link of that name."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY
        descriptor = os.open(path, flags, self.mode & 0o666)
        status = os.fstat(descriptor)
        if self.group in (None, status.st_gid):
            return descriptor
        # A member of the wrong group may have opened the empty file, so it serves only to show the umask.
        os.close(descriptor)
        Path(path).unlink(missing_ok=True)
        descriptor = os.open(path, flags, 0o600)
        with contextlib.suppress(OSError):
            self.restrict(path, stat.S_IMODE(status.st_mode))
        return descriptor

    def create_folder(self, path: str | os.PathLike[str]) -> bool:
        """Says whether the folder is new. One that exists stays as it is."""
        try:
            os.makedirs(path, self.mode)
        except FileExistsError:
            if os.path.isdir(path):
                return False
            raise
        if self.group is not None:
            with contextlib.suppress(OSError):
                self.restrict(path, stat.S_IMODE(os.stat(path).st_mode))
        return True

    def restrict(self, path: str | os.PathLike[str], mode: int) -> None:
        """Gives the file or folder as much of `mode` as is allowed."""
        mode &= self.mode | ~0o777
        if sys.platform != "win32" and self.group is not None:
            try:
                os.chown(path, -1, self.group)
            except OSError:
                mode &= ~stat.S_IRWXG
            if self.group != os.getegid() and os.path.isdir(path):
                mode |= stat.S_ISGID  # Files that are made in it get its group.
        os.chmod(path, mode)

    def allow(self, status: os.stat_result) -> bool:
        """Whether a file or folder is closed to all but these readers."""
        is_for_other_group = status.st_mode & stat.S_IRWXG and self.group not in (None, status.st_gid)
        return not (status.st_mode & 0o777 & ~self.mode or is_for_other_group)


EVERYONE, OWNER = Readers(0o777), Readers(0o700)


class Access(NamedTuple):
    """What it takes to read all of some files, by their own permissions and by those of the folders above them."""

    by_files: Conditions = frozenset()
    by_folders: Conditions = frozenset()

    @classmethod
    def of(cls, paths: Iterable[str]) -> Self:
        """The paths are absolute and have no links in them. Those that do not exist count for nothing."""
        paths = list(paths)
        return cls(_conditions(paths, stat.S_IROTH), _conditions_above(paths))

    def joined(self, other: "Access") -> "Access":
        return Access(self.by_files | other.by_files, self.by_folders | other.by_folders)

    def readers_at(self, destination: str | os.PathLike[str]) -> Readers:
        """For a file or folder made from these files. Where its own folders are as closed as theirs, that is enough."""
        conditions = self.by_files
        if self.by_folders and _BEING_THE_OWNER not in (met := _conditions_above([os.path.realpath(destination)])):
            conditions |= self.by_folders - met
        if any(isinstance(condition, _AccessList) for condition in conditions):
            inherited = _list_entries(os.path.dirname(os.path.realpath(destination)), "default")
            conditions = frozenset(
                condition.group if isinstance(condition, _AccessList) and condition.entries == inherited else condition
                for condition in conditions
            )
        match list(conditions):
            case []:
                return EVERYONE
            case [int(group)]:
                return Readers(0o770, group)
        return OWNER


PRIVATE = Access(frozenset([_BEING_THE_OWNER]))


def mode_within(folder: str) -> int:
    """The most that a new file may allow in a folder that `Readers` has restricted. Any process can work it out."""
    try:
        status = os.stat(folder)
    except OSError:
        return EVERYONE.mode
    if sys.platform == "win32" or status.st_mode & stat.S_IRWXO:
        return EVERYONE.mode
    if not status.st_mode & stat.S_IRWXG:
        return OWNER.mode
    # The folder's group needs the permissions of others to read a file that gets another group.
    return 0o770 if status.st_mode & stat.S_ISGID or status.st_gid == os.getegid() else EVERYONE.mode


def take_after_parent(folder: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):  # File systems without permissions refuse this.
        Readers(mode_within(os.path.dirname(folder))).restrict(folder, stat.S_IMODE(os.stat(folder).st_mode))


def is_own(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or status.st_uid == os.getuid()


def _conditions_above(paths: list[str]) -> Conditions:
    nearest = map(Path, set(map(os.path.dirname, paths)))
    return _conditions({str(folder) for path in nearest for folder in (path, *path.parents)}, stat.S_IXOTH)


def _conditions(paths: Iterable[str], for_others: int) -> Conditions:
    """`for_others` is the permission bit that lets others in."""
    conditions: set[int | _AccessList | str] = set()
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        admits_others, admits_group = status.st_mode & for_others, status.st_mode & for_others << 3
        if admits_others and admits_group:
            continue
        if admits_others:
            conditions.add(path)
        elif not admits_group:
            conditions.add(_BEING_THE_OWNER)
        elif entries := _list_entries(path, "access"):
            # The group's bits only limit the list, which may well leave the group out.
            conditions.add(_AccessList(status.st_gid, entries))
        else:
            conditions.add(status.st_gid)
    return frozenset(conditions)


def _list_entries(path: str, kind: str) -> frozenset[tuple[int, ...]]:
    """Those of the "access" list, or of a folder's "default" list for new files, that a mode does not show."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            entries = _LIST_ENTRY.iter_unpack(os.getxattr(path, f"system.posix_acl_{kind}")[_LIST_HEADER_BYTES:])
            return frozenset(entry for entry in entries if entry[0] not in _TAGS_OF_MODE_BITS)
    return frozenset()
