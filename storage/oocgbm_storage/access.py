"""Works out who may read local files, and creates files and folders that nobody else may read.

The restriction is part of the call that creates a file, so others never have access. The umask is not changed.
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

_OWNER_ONLY = ""
# Linux keeps an access list as a header, and then entries of a tag, permissions and an id.
_LIST_HEADER_BYTES, _LIST_ENTRY = 4, struct.Struct("<HHI")
_TAGS_OF_MODE_BITS = (0x01, 0x10, 0x20)


class _AccessList(NamedTuple):
    group: int
    entries: frozenset[tuple[int, ...]]


# What a user must satisfy to read a file: membership of a group (its id), an entry in an access list, being the owner,
# or not being in the group that a file or folder shuts out (its path).
Conditions = frozenset[int | _AccessList | str]


class Readers(NamedTuple):
    """Who may read a new file or folder: its widest allowed mode, and its group. The umask can narrow the mode."""

    mode: int
    group: int | None = None

    def create_file(self, path: str | os.PathLike[str]) -> int:
        """Create a file, and return a descriptor for writing. Raise FileExistsError if the name is taken."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY
        descriptor = os.open(path, flags, self.mode & 0o666)
        status = os.fstat(descriptor)
        if self.group in (None, status.st_gid):
            return descriptor
        # A user of the wrong group may have opened the empty file already, so keep only its mode, and start again.
        os.close(descriptor)
        Path(path).unlink(missing_ok=True)
        descriptor = os.open(path, flags, 0o600)
        with contextlib.suppress(OSError):
            self.restrict(path, stat.S_IMODE(status.st_mode))
        return descriptor

    def create_folder(self, path: str | os.PathLike[str]) -> bool:
        """Create a folder, and return whether it is new. An existing folder keeps its permissions."""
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
        """Set the group of a file or folder to `self.group`, and its permissions to `mode` limited by `self.mode`."""
        mode &= self.mode | ~0o777
        if sys.platform != "win32" and self.group is not None:
            try:
                os.chown(path, -1, self.group)
            except OSError:
                mode &= ~stat.S_IRWXG
            if self.group != os.getegid() and os.path.isdir(path):
                mode |= stat.S_ISGID  # Files that are made in it get its group.
        os.chmod(path, mode)

    def is_closed_enough(self, status: os.stat_result) -> bool:
        """Return whether a file with this `status` has no permissions beyond `self.mode`, and admits no other group."""
        is_for_other_group = status.st_mode & stat.S_IRWXG and self.group not in (None, status.st_gid)
        return not (status.st_mode & 0o777 & ~self.mode or is_for_other_group)


EVERYONE, OWNER = Readers(0o777), Readers(0o700)


class Access(NamedTuple):
    """The permissions of a set of input files, as conditions that a reader of all of them meets: being the owner, in a
    group or in an ACL. `by_files` come from the files' own permissions, and `by_folders` from the folders above."""

    by_files: Conditions = frozenset()
    by_folders: Conditions = frozenset()

    @classmethod
    def of(cls, paths: Iterable[str]) -> Self:
        """Return who may read every file in `paths`, which must hold no symbolic links. Missing files are skipped."""
        paths = list(paths)
        return cls(_conditions(paths, stat.S_IROTH), _conditions_above(paths))

    def joined(self, other: "Access") -> "Access":
        return Access(self.by_files | other.by_files, self.by_folders | other.by_folders)

    def readers_at(self, destination: str | os.PathLike[str]) -> Readers:
        """Return a mode and group for a new file at `destination`, so that only readers of the inputs can read it."""
        conditions = self.by_files
        if self.by_folders and _OWNER_ONLY not in (met := _conditions_above([os.path.realpath(destination)])):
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


PRIVATE = Access(frozenset([_OWNER_ONLY]))


def mode_within(folder: str) -> int:
    """Return the most permissive mode allowed for a new file in `folder`, judging by the folder's own mode."""
    try:
        status = os.stat(folder)
    except OSError:
        return EVERYONE.mode
    if sys.platform == "win32" or status.st_mode & stat.S_IRWXO:
        return EVERYONE.mode
    if not status.st_mode & stat.S_IRWXG:
        return OWNER.mode
    # If a new file will get another group, members of the folder's group can read it only as "others".
    return 0o770 if status.st_mode & stat.S_ISGID or status.st_gid == os.getegid() else EVERYONE.mode


def restrict_like_parent(folder: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):  # File systems without permissions refuse this.
        Readers(mode_within(os.path.dirname(folder))).restrict(folder, stat.S_IMODE(os.stat(folder).st_mode))


def is_owned_by_user(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or status.st_uid == os.getuid()


def _conditions_above(paths: list[str]) -> Conditions:
    nearest = map(Path, set(map(os.path.dirname, paths)))
    return _conditions({str(folder) for path in nearest for folder in (path, *path.parents)}, stat.S_IXOTH)


def _conditions(paths: Iterable[str], for_others: int) -> Conditions:
    """Return the groups, access lists or ownership that a user must have to use all of `paths`. `for_others` is the
    mode bit that would let anyone in: S_IROTH to read files, or S_IXOTH to enter folders."""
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
            conditions.add(_OWNER_ONLY)
        elif entries := _list_entries(path, "access"):
            # The group's bits only limit the list, which may well leave the group out.
            conditions.add(_AccessList(status.st_gid, entries))
        else:
            conditions.add(status.st_gid)
    return frozenset(conditions)


def _list_entries(path: str, kind: str) -> frozenset[tuple[int, ...]]:
    """Return the (tag, permissions, id) entries of the POSIX ACL of `path`, less those that just repeat its mode bits.
    `kind` is "access", or "default" for the ACL that a folder's new files inherit."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            entries = _LIST_ENTRY.iter_unpack(os.getxattr(path, f"system.posix_acl_{kind}")[_LIST_HEADER_BYTES:])
            return frozenset(entry for entry in entries if entry[0] not in _TAGS_OF_MODE_BITS)
    return frozenset()
