"""Closes a store's folder to those who may not read what is being written into it."""

import contextlib
import logging
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from oocgbm_storage.access import EVERYONE, Access, Readers, is_owned_by_user
from oocgbm_storage.errors import StoreError
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.locations import Location

_log = logging.getLogger("oocgbm")


@contextlib.contextmanager
def restricted_store(path: Location, access: Access) -> Iterator[None]:
    """Close a local store's folder to those who lack `access`, around a block that writes into it.

    New files take their permissions from the folder. If the block adds nothing, the folder is put back as it was.
    """
    if not isinstance(path, Path) or (readers := access.readers_at(path)) == EVERYONE:
        yield
        return
    folder = LocalFolder(path)
    with contextlib.ExitStack() as stack:
        with folder.explain("create", ""):
            if readers.create_folder(folder.locate("")):
                stack.callback(folder.discard_if_empty)
            elif not readers.is_closed_enough(status := path.stat()):
                stack.enter_context(_restricted_for_now(folder, readers, status))
        yield


@contextlib.contextmanager
def _restricted_for_now(folder: LocalFolder, readers: Readers, before: os.stat_result) -> Iterator[None]:
    root, names = folder.locate(""), folder.names()
    try:
        readers.restrict(root, stat.S_IMODE(before.st_mode))
    except OSError:
        # If the folder is this user's, the failure only means that its file system has no permissions.
        if not is_owned_by_user(before):
            raise StoreError(
                f"{folder.path} is open to users who may not read the input, and only its owner can close it; "
                "write a store of your own, or let them read the input (chmod)"
            ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError, StoreError):
            if folder.names() == names:
                if sys.platform != "win32" and readers.group is not None:
                    os.chown(root, -1, before.st_gid)
                os.chmod(root, stat.S_IMODE(before.st_mode))
            elif names:
                _log.warning("%s is now closed to those who may not read the new input; chmod -R opens it", folder.path)
