"""Chooses the kind of folder for a path or a URL."""

import os

from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.folders.local import Folder
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote.path import RemotePath


def open_folder(path: str | os.PathLike[str]) -> StoreFolder:
    location = to_location(path)
    return RemoteFolder(location) if isinstance(location, RemotePath) else Folder(location)
