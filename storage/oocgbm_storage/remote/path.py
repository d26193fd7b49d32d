"""A file or folder at a URL, with as much of `pathlib.Path` as oocgbm uses."""

import dataclasses
import errno
import io
import os
import posixpath
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, cast

from oocgbm_storage.remote.connection import Connection, Declined, Result, connection_to
from oocgbm_storage.remote.credentials import WEB_PROTOCOLS, StorageOptions, Url
from oocgbm_storage.remote.failures import Cause
from oocgbm_storage.remote.reading import RangeReader, RemoteFile

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "modify", "created")
# A listing, or a file of unknown size, may take as long as a request for this much.
_LISTING_BYTES, _WHOLE_FILE_BYTES = 30 << 20, 4 << 20


class Status(NamedTuple):
    """The type, size and version of a remote file, named as in `os.stat_result`. The size is -1 if it is unknown."""

    st_mode: int
    st_size: int
    version: str
    """A text that changes with the file's content, such as its ETag. It is empty if the file system has none."""

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> Self:
        mode = stat.S_IFDIR if details["type"] == "directory" else stat.S_IFREG
        version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), "")
        return cls(mode, -1 if details.get("size") is None else int(details["size"]), version.strip('"'))


@dataclasses.dataclass(frozen=True)
class RemotePath:
    """A file or folder at a URL. It prints without its credentials, but pickles with them, for workers.

    Unlike those of Path, `exists`, `is_file` and `is_dir` raise if the request fails. A path from `iterdir` or `walk`
    answers them from the saved listing, and so do its `with_name` siblings; `afresh` returns one that asks the server.
    """

    url: Url
    options: StorageOptions = dataclasses.field(default=StorageOptions({}), compare=False)
    scratch: str | None = dataclasses.field(default=None, compare=False)  # where files wait for their upload
    _listing: Mapping[str, Status] | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        return str(self.url)

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        listing = {self.name: self._listing[self.name]} if self._listing and self.name in self._listing else None
        return RemotePath, (self.url, self.options, self.scratch, listing)

    def __truediv__(self, name: str) -> Self:
        return self._at(posixpath.join(self.url.place, name)) if name else self

    @property
    def is_web(self) -> bool:
        """Whether the URL is http or https. A web server has files, but no folders to list."""
        return self.url.protocol in WEB_PROTOCOLS

    @property
    def name(self) -> str:
        return posixpath.basename(self.url.place)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def parts(self) -> tuple[str, ...]:
        return (f"{self.url.protocol}:/", *self.url.place.split("/"))

    @property
    def parent(self) -> Self:
        return self._at(posixpath.dirname(self.url.place) or self.url.place)

    @property
    def parents(self) -> list[Self]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    def with_name(self, name: str) -> Self:
        return dataclasses.replace(self.parent / name, _listing=self._listing)

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def absolute(self) -> Self:
        return self

    def afresh(self) -> Self:
        return self._at(self.url.place)

    @property
    def connection(self) -> Connection:
        return connection_to(self.url, self.options)

    def request(self, action: str, call: Callable[[Any, str], Result], size: int = 0) -> Result:
        return self.connection.request(action, self.url, call, size)

    def stat(self) -> Status:
        if self._listing is None:
            return self.request("read", lambda system, name: Status.of(system.info(name)))
        if self.name not in self._listing:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return self._listing[self.name]

    def exists(self) -> bool:
        return self._mode() != 0

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        return not self.is_web and stat.S_ISDIR(self._mode())

    def iterdir(self) -> Iterator[Self]:
        """List the folder. A missing folder is empty, since an object store cannot tell the two apart."""
        listing = self._list(lambda system, name: system.ls(name, detail=True))
        return (dataclasses.replace(self / name, _listing=listing) for name in sorted(listing))

    def walk(self) -> Iterator[Self]:
        """Yield the files under this folder, at any depth, sorted by name."""
        for name, status in sorted(self._list(_find).items()):
            if stat.S_ISREG(status.st_mode):
                yield dataclasses.replace(self / name, _listing={posixpath.basename(name): status})

    def read_range(self, start: int, stop: int) -> bytes:
        """Read the bytes [start, stop) in one request. The result is shorter if the file ends before `stop`."""
        try:
            content = self.request(
                "read", lambda system, name: system.cat_file(name, start=start, end=stop), stop - start
            )
        except Declined as error:
            if error.cause is not Cause.BEYOND_THE_END:
                raise
            return b""
        if len(content) > stop - start and start:
            raise OSError(errno.ESPIPE, "the server does not send ranges of a file; download it first", str(self))
        return content[: stop - start]

    def read_bytes(self) -> bytes:
        return self.request("read", lambda system, name: system.cat_file(name), _WHOLE_FILE_BYTES)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        if mode != "rb":
            raise io.UnsupportedOperation(f"{self} can only be opened to read bytes")
        status = self.stat()
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        if status.st_size < 0:
            raise OSError(errno.ESPIPE, "the server does not tell the file's size; download it first", str(self))
        return cast(io.BufferedReader, RemoteFile(RangeReader(self.read_range, status.st_size), self.scratch_folder))

    def scratch_folder(self) -> Path:
        folder = Path(self.scratch or tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)  # A worker's machine may not have it yet.
        return folder

    def _at(self, place: str) -> Self:
        return type(self)(self.url._replace(place=place), self.options, self.scratch)

    def _mode(self) -> int:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return 0

    def _list(self, entries: Callable[[Any, str], list[dict[str, Any]]]) -> dict[str, Status]:
        def by_name(system: Any, name: str) -> dict[str, Status]:
            prefix = f"{name.strip('/')}/".lstrip("/")
            named = {entry["name"].strip("/"): entry for entry in entries(system, name)}
            # A file lists as itself, and so does the empty object with which some tools mark a folder.
            return {key[len(prefix) :]: Status.of(entry) for key, entry in named.items() if key.startswith(prefix)}

        try:
            return {} if self.is_web else self.request("list", by_name, _LISTING_BYTES)
        except FileNotFoundError:
            return {}


def _find(system: Any, name: str) -> list[dict[str, Any]]:
    found = system.find(name, detail=True)
    # For a file, adlfs gives a list of its name, without the details.
    return list(found.values() if isinstance(found, Mapping) else map(system.info, found))
