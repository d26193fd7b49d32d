"""A store's folder on a local or mounted file system, and who may read it."""

import contextlib
import logging
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oocgbm_storage.access import EVERYONE, Access, Readers, is_owned_by_user, mode_within
from oocgbm_storage.errors import StoreError
from oocgbm_storage.files import BINARY, OpenFile, open_to_read, replace_file, sync_file, sync_folder
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.locations import Location
from oocgbm_storage.locks import Lock
from oocgbm_storage.retries import retried

_log = logging.getLogger("oocgbm")


class LocalFolder(StoreFolder):
    """A store's folder on a local file system. Its new files can be read only by users whom the folder admits."""

    is_remote = False
    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._root = os.path.abspath(path)  # The process may change its working folder later.

    def locate(self, name: str) -> str:
        return os.path.join(self._root, name) if name else self._root

    def path_to_read(self, name: str) -> Path:
        return Path(self.locate(name))

    def path_to_write(self, name: str) -> Path:
        with self.explain("write", name):
            self._make_parents(name)
        return self.path_to_read(name)

    def exists(self, name: str = "") -> bool:
        return os.path.lexists(self.locate(name))

    def size(self, name: str) -> int | None:
        with contextlib.suppress(OSError):
            return os.path.getsize(self.locate(name))
        return None

    def is_folder(self) -> bool:
        return os.path.isdir(self._root)

    @retried
    def names(self) -> list[str]:
        with self.explain("list", ""):
            return sorted(os.listdir(self._root))

    def free_bytes(self) -> int | None:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(self._root)
            return usage.free if usage.total else None
        return None

    @retried
    def read(self, name: str, most_bytes: int = -1) -> bytes:
        with self.explain("read", name), open(self.locate(name), "rb") as file:
            return file.read(most_bytes)

    @contextlib.contextmanager
    def reading(self, name: str, size: int, *, direct: bool = False) -> Iterator[OpenFile]:
        with self.explain("read", name), contextlib.closing(open_to_read(self.locate(name), direct)) as file:
            if file.size() != size:
                raise self.wrong_size(name, file.size(), size)
            yield file

    @contextlib.contextmanager
    def updating(self, name: str, size: int) -> Iterator[OpenFile]:
        with self.explain("write", name), contextlib.closing(OpenFile(self._create(name, os.O_RDWR))) as file:
            if file.size() != size:
                os.ftruncate(file.descriptor, size)
            yield file

    def write(self, name: str, buffers: Iterable[Any]) -> None:
        with self.explain("write", name), open(self._create(name, os.O_WRONLY | os.O_EXCL), "wb") as file:
            file.writelines(buffers)

    def link(self, name: str, source: StoreFolder, source_name: str) -> None:
        with self.explain(f"link {source.describe(source_name)} to", name):
            self._make_parents(name)
            os.link(source.path_to_read(source_name), self.locate(name))

    def publish(self, name: str, draft: str) -> None:
        self.sync(draft)
        with self.explain("write", name):
            self._make_parents(name)
            replace_file(self.locate(draft), self.locate(name))

    def swap(self, name: str, draft: str, expected: bytes | None) -> bool:
        self.sync(draft)
        self.sync_folder("")
        self.sync_folder("..")
        if (self.read(name) if self.exists(name) else None) != expected:
            return False
        with self.explain("write", name):
            replace_file(self.locate(draft), self.locate(name))
        self.sync_folder("")
        return True

    def sync(self, name: str) -> None:
        with self.explain("write", name):
            sync_file(self.locate(name))

    def sync_folder(self, name: str) -> None:
        with self.explain("write", name):
            sync_folder(self.locate(name))

    def folders_under(self, name: str) -> Iterator[str]:
        return (os.path.relpath(folder, self._root) for folder, _, _ in os.walk(self.locate(name)))

    def check_writable(self) -> None:
        path = Path(self._root)
        nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        if not os.path.isdir(nearest):
            raise StoreError(f"cannot write a store at {self.path}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"cannot write a store at {self.path}: no permission to write in {nearest}")

    def create(self) -> bool:
        with self.explain("create", ""):
            return EVERYONE.create_folder(self._root)

    def discard(self, name: str) -> None:
        location = self.locate(name)
        if os.path.isdir(location) and not os.path.islink(location):
            shutil.rmtree(location, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                os.unlink(location)

    def discard_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._root)

    def lock(self, name: str) -> Lock:
        with self.explain("lock", name):
            try:
                return Lock(self.locate(name))
            except BlockingIOError:
                raise StoreError(f"another writer is at work on {self.path}: it holds {self.describe(name)}") from None

    def _create(self, name: str, flags: int) -> int:
        arguments = self.locate(name), flags | os.O_CREAT | BINARY, mode_within(self._root) & 0o666
        with contextlib.suppress(FileNotFoundError):  # Every write to a tile opens it, and its folder is rarely new.
            return os.open(*arguments)
        self._make_parents(name)
        return os.open(*arguments)

    def _make_parents(self, name: str) -> None:
        """Create the folders above `name` one by one, because `makedirs` gives its mode only to the last."""
        if name and not os.path.isdir(folder := os.path.dirname(self.locate(name))):
            self._make_parents(os.path.dirname(name))
            os.makedirs(folder, mode_within(self._root), exist_ok=True)


@contextlib.contextmanager
def restricted_store(path: Location, access: Access) -> Iterator[None]:
    """Limit the local store folder `path` to users who may read the inputs, whose permissions are `access`.

    The `with` body's new files take the folder's permissions. If it adds nothing, the folder is put back as it was.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(path, Path) and (readers := access.readers_at(path)) != EVERYONE:
            folder = LocalFolder(path)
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
