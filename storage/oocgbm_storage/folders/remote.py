"""A store's folder on an object store or another fsspec file system."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oocgbm_storage.errors import Inaccessible, StoreError
from oocgbm_storage.files import OpenFile
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.remote import writing
from oocgbm_storage.remote.lock import LockHeld, RemoteLock, check_locks
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.remote.reading import RangeReader, WrongSize
from oocgbm_storage.scratch_stores import Lease, scratch_lease


class RemoteFolder(StoreFolder):
    """A store's folder at a URL. Files are written in a local scratch folder, and `sync` or `publish` uploads them."""

    is_remote = True
    path: RemotePath

    def __init__(self, path: RemotePath) -> None:
        self.path = path.afresh()
        self._scratch: Lease | None = None
        self._making_scratch = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (self.path,)

    def exists(self, name: str = "") -> bool:
        return self.path_to_read(name).exists()

    def is_folder(self) -> bool:
        return self.path.is_dir()

    def size(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return self.path_to_read(name).stat().st_size
        return None

    def names(self) -> list[str]:
        return [entry.name for entry in self.path.iterdir()]

    def read(self, name: str, most_bytes: int = -1) -> bytes:
        if self._awaits_upload(name):
            return self._outbox().read(name, most_bytes)
        with self.explain("read", name):
            return (self.path / name).read_bytes() if most_bytes < 0 else (self.path / name).read_range(0, most_bytes)

    def reading(self, name: str, size: int, *, direct: bool = False) -> contextlib.AbstractContextManager[Readable]:
        return self._outbox().reading(name, size) if self._awaits_upload(name) else self._downloading(name, size)

    def path_to_read(self, name: str) -> Path | RemotePath:
        return self._outbox().path_to_read(name) if self._awaits_upload(name) else self.path / name

    def path_to_write(self, name: str) -> Path:
        return self._outbox().path_to_write(name)

    def check_writable(self) -> None:
        if self.path.is_web or self.path.is_file():
            problem = f"{self.path.url.protocol} is for reading only" if self.path.is_web else "it is not a folder"
            raise StoreError(f"cannot write a store at {self.path}: {problem}")

    def lock(self, name: str) -> RemoteLock:
        try:
            return RemoteLock(self.path / name, "a writer")
        except LockHeld as holder:
            raise StoreError(
                f"another writer is at work on {self.path}: {holder} holds {self.describe(name)}"
            ) from None

    def write(self, name: str, buffers: Iterable[Any]) -> None:
        self._outbox().write(name, buffers)

    def updating(self, name: str, size: int) -> contextlib.AbstractContextManager[OpenFile]:
        return self._outbox().updating(name, size)

    def link(self, name: str, source: StoreFolder, source_name: str) -> None:
        original = source.path_to_read(source_name)
        with self.explain(f"copy {original} to", name):
            if isinstance(original, RemotePath):
                writing.copy(self.path / name, original)
            else:
                writing.upload(self.path / name, original)

    def sync(self, name: str) -> None:
        if self._awaits_upload(name):
            self.publish(name, name)

    def publish(self, name: str, draft: str) -> None:
        check_locks(self.path / name)
        with self.explain("write", name):
            writing.upload(self.path / name, self._outbox().locate(draft))
        self._outbox().discard(draft)

    def swap(self, name: str, draft: str, expected: bytes | None) -> bool:
        content = self._outbox().read(draft)
        self._outbox().discard(draft)
        return writing.swap(self.path / name, expected, content)

    def discard(self, name: str) -> None:
        if self._scratch is not None:
            self._outbox().discard(name)
        with contextlib.suppress(Inaccessible):
            check_locks(self.path / name)
            writing.remove_tree(self.path / name)

    @contextlib.contextmanager
    def _downloading(self, name: str, size: int) -> Iterator[RangeReader]:
        """Open a remote file that must be `size` bytes long. To save a request, the reads themselves check the size."""
        file = self.path / name
        reader = RangeReader(file.read_range, size)
        with self.explain("read", name):
            try:
                yield reader
                if not reader.has_read and file.stat().st_size != size:
                    raise WrongSize
            except WrongSize:
                raise self.wrong_size(name, file.stat().st_size, size) from None

    def _awaits_upload(self, name: str) -> bool:
        return self._scratch is not None and os.path.isfile(self._scratch.path / name)

    def _outbox(self) -> LocalFolder:
        with self._making_scratch, self.explain("find local room (scratch_dir) for", ""):
            if self._scratch is None:
                self._scratch = scratch_lease(self.path.scratch_folder())
            return LocalFolder(self._scratch.path)
