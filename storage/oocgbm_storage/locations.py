"""`Location`: a local path or a URL, and the operations that treat both alike."""

import os
from pathlib import Path
from typing import Any

from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.remote.connection import S3_PROTOCOLS
from oocgbm_storage.remote.credentials import StorageOptions, Url, conceal, reveal
from oocgbm_storage.remote.path import RemotePath

Location = Path | RemotePath


def to_location(
    path: str | os.PathLike[str], options: StorageOptions | None = None, scratch: str | None = None
) -> Location:
    """Turn a path or URL into a `Location`, without contacting a server. `options` are for fsspec, and `scratch` is a
    local folder for files that are being uploaded or downloaded."""
    if isinstance(path, Path | RemotePath):
        return path
    text = reveal(os.fspath(path))
    if "::" in text.partition("://")[0] and "://" in text:
        raise Inaccessible(f"{conceal(text)}: chained URLs are not supported; cache_dir keeps local copies")
    if (url := Url.parse(text)) is None:
        return Path(text)
    if url.protocol == "file":
        from urllib.request import url2pathname

        return Path(url2pathname(url.place.removeprefix("localhost")))
    if url.query and url.protocol in S3_PROTOCOLS:
        raise Inaccessible(f"{url}: a query is not supported here; a signed URL starts with https://")
    return RemotePath(url._replace(place=url.place.rstrip("/")), options or StorageOptions({}), scratch)


def full_name(path: Location, *, follow_links: bool = False) -> Location:
    """Return `path` as an absolute path, with symbolic links resolved if `follow_links`. A URL stays as it is."""
    if isinstance(path, RemotePath):
        return path
    return Path(os.path.realpath(path) if follow_links else os.path.abspath(path))


def files_in(folder: Location) -> list[Location]:
    """Return all files under a folder, at any depth, sorted by name."""
    if isinstance(folder, RemotePath):
        return list(folder.walk())
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def current_stamp(path: Location) -> tuple[int, Any]:
    """Return a file's size, and its time or version, which changes whenever the file is written."""
    if isinstance(path, RemotePath):
        return path.afresh().stat()[1:]
    status = path.stat()
    return status.st_size, status.st_mtime_ns
