"""Tells which file system holds a local path, and whether that is reached over a network."""

import os
import re
from pathlib import Path

import psutil

# New network and FUSE file systems keep appearing, so it is the local kinds that are listed.
_LOCAL_KIND = re.compile(
    r"ext\d|(x|z|btr|f2|bcache|j|reiser|u|f|ap|re)fs|hfs\w*|ntfs3?|\w*fat\d*|msdos|fuseblk"
    r"|(tmp|ram|root|squash|ero|au)fs|.*overlay.*|udf|\w+9660",
    re.IGNORECASE,
)


def file_system_of(path: str | os.PathLike[str]) -> str | None:
    """Return the kind of the file system that holds `path`, such as "ext4" or "nfs4", or None if that is unknown."""
    location = Path(path).resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[folder] for folder in (location, *location.parents) if folder in kinds), None)


def is_on_a_network(path: str | os.PathLike[str]) -> bool:
    """Return whether `path`, which need not exist, is on a file system such as NFS, Lustre, SMB or a FUSE mount."""
    if Path(path).resolve().drive.startswith("\\\\"):  # A share's path on Windows, to which a mapped drive resolves.
        return True
    kind = file_system_of(path)
    return bool(kind and not _LOCAL_KIND.fullmatch(kind))
