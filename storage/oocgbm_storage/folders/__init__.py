"""Gives a store the same file operations on a disk (`local`), at a URL (`remote`) and through a cache (`cached`).

Start with `base`, which defines the operations.
"""

import os

from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote.path import RemotePath


def open_folder(path: str | os.PathLike[str]) -> StoreFolder:
    location = to_location(path)
    return RemoteFolder(location) if isinstance(location, RemotePath) else LocalFolder(location)
