"""A store's files on a local or mounted file system."""

import abc
import contextlib
import errno
import io
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oocgbm_storage.errors import StoreError
from oocgbm_storage.retries import Damaged, Unreadable, may_pass, retried

if TYPE_CHECKING:
    from oocgbm_storage.folders import StoreFolder

# One call takes no more buffers than this on Linux and macOS.
MOST_BUFFERS = 1024

_DIRECT_ALIGNMENT = 4096
_BOUNCE_BYTES = 2 << 20
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
_BINARY = getattr(os, "O_BINARY", 0)
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


class BaseFolder(abc.ABC):
    """The errors of every kind of `StoreFolder`."""

    path: Any

    @abc.abstractmethod
    def locate(self, name: str) -> str: ...

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def damaged(self, name: str, how: str) -> StoreError:
        error = Damaged(f"{self.describe(name)} is damaged: {how}")
        error.location = self.locate(name)
        return error

    def wrong_size(self, name: str, found: int, size: int) -> StoreError:
        return self.damaged(name, f"it has {found:,} bytes instead of {size:,}")

    @contextlib.contextmanager
    def explain(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if action == "read" and isinstance(error, FileNotFoundError):
                raise StoreError(f"{self.describe(name)} is missing") from error
            kind = Unreadable if action in ("read", "list") and may_pass(error) else StoreError
            raise kind(f"cannot {action} {self.describe(name)}: {error.strerror or error}") from error


class Folder(BaseFolder):
    """The local `StoreFolder`."""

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
            os.makedirs(os.path.dirname(self.locate(name)), exist_ok=True)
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
        """None where the file system does not say."""
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(self._root)
            return usage.free if usage.total else None
        return None

    @retried
    def read(self, name: str, most_bytes: int = -1) -> bytes:
        with self.explain("read", name), open(self.locate(name), "rb") as file:
            return file.read(most_bytes)

    @contextlib.contextmanager
    def reading(self, name: str, size: int, *, direct: bool = False) -> Iterator["OpenFile"]:
        """Opens a file that must be `size` bytes long."""
        with self.explain("read", name), contextlib.closing(_open_to_read(self.locate(name), direct)) as file:
            if file.size() != size:
                raise self.wrong_size(name, file.size(), size)
            yield file

    @contextlib.contextmanager
    def updating(self, name: str, size: int) -> Iterator["OpenFile"]:
        """Opens a file for writes at any position. A new one is `size` zeros."""
        with self.explain("write", name), contextlib.closing(OpenFile(self._create(name, os.O_RDWR))) as file:
            if file.size() != size:
                os.ftruncate(file.descriptor, size)
            yield file

    def write(self, name: str, pieces: Iterable[Any]) -> None:
        """Writes a new file from buffers. It is not durable before `sync`."""
        with self.explain("write", name), open(self._create(name, os.O_WRONLY | os.O_EXCL), "wb") as file:
            file.writelines(pieces)

    def link(self, name: str, source: "StoreFolder", source_name: str) -> None:
        with self.explain(f"link {source.describe(source_name)} to", name):
            os.makedirs(os.path.dirname(self.locate(name)), exist_ok=True)
            os.link(source.path_to_read(source_name), self.locate(name))

    def replace(self, name: str, draft: str) -> None:
        with self.explain("write", name):
            replace_file(self.locate(draft), self.locate(name))

    def publish(self, name: str, draft: str) -> None:
        """Gives a file its name once it is durable."""
        self.sync(draft)
        with self.explain("write", name):
            os.makedirs(os.path.dirname(self.locate(name)), exist_ok=True)
        self.replace(name, draft)

    def swap(self, name: str, draft: str, expected: bytes | None) -> bool:
        self.sync(draft)
        self.sync_folder("")
        self.sync_folder("..")
        if (self.read(name) if self.exists(name) else None) != expected:
            return False
        self.replace(name, draft)
        self.sync_folder("")
        return True

    def sync(self, name: str) -> None:
        with self.explain("write", name):
            _sync(self.locate(name), os.O_RDWR)

    def sync_folder(self, name: str) -> None:
        with self.explain("write", name):
            sync_folder(self.locate(name))

    def folders_under(self, name: str) -> Iterator[str]:
        for folder, _, _ in os.walk(self.locate(name)):
            yield os.path.relpath(folder, self._root)

    def check_writable(self) -> None:
        path = Path(self._root)
        nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        if not os.path.isdir(nearest):
            raise StoreError(f"cannot write a store at {self.path}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"cannot write a store at {self.path}: no permission to write in {nearest}")

    def create(self) -> bool:
        """Makes the folder, and says whether it is new."""
        with self.explain("create", ""):
            try:
                os.makedirs(self._root)
            except FileExistsError:
                return False
        return True

    def discard(self, name: str) -> None:
        """Removes a file or a whole folder as far as it can. The next writer removes what is left."""
        location = self.locate(name)
        if os.path.isdir(location) and not os.path.islink(location):
            shutil.rmtree(location, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                os.unlink(location)

    def discard_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._root)

    def lock(self, name: str) -> "Lock":
        with self.explain("lock", name):
            try:
                return Lock(self.locate(name))
            except BlockingIOError:
                raise StoreError(f"another writer is at work on {self.path}: it holds {self.describe(name)}") from None

    def _create(self, name: str, flags: int) -> int:
        location, flags = self.locate(name), flags | os.O_CREAT | _BINARY
        try:
            return os.open(location, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(location), exist_ok=True)
            return os.open(location, flags, 0o666)


class OpenFile:
    """A file in the hands of one thread. Buffers are flat uint8 arrays."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def close(self) -> None:
        os.close(self.descriptor)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None:
        """Fills the buffers, in turn, with the bytes from `offset` on."""
        remaining = sum(map(len, buffers))
        while remaining:
            count = self._read_some(offset, buffers)
            offset, remaining = offset + count, remaining - count
            if remaining:
                buffers = skip_bytes(buffers, count)

    def write(self, offset: int, buffer: np.ndarray) -> None:
        while len(buffer):
            if hasattr(os, "pwrite"):
                count = os.pwrite(self.descriptor, buffer.data, offset)
            else:
                os.lseek(self.descriptor, offset, os.SEEK_SET)
                count = os.write(self.descriptor, buffer.data)
            offset, buffer = offset + count, buffer[count:]

    def _read_some(self, offset: int, buffers: Sequence[Any]) -> int:
        if hasattr(os, "preadv"):
            count = os.preadv(self.descriptor, buffers, offset)
        else:
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            count = io.FileIO(self.descriptor, closefd=False).readinto(buffers[0]) or 0
        if count == 0:
            raise _ended_early()
        return count


class _DirectFile(OpenFile):
    """Reads past the page cache, which needs offsets, addresses and lengths to be aligned."""

    def __init__(self, location: str) -> None:
        super().__init__(os.open(location, os.O_RDONLY | getattr(os, "O_DIRECT")))  # noqa: B009 (Linux only)
        self._location = location
        self._refused = False
        self._bounce = np.empty(0, np.uint8)

    def _read_some(self, offset: int, buffers: Sequence[Any]) -> int:
        if self._refused:
            return super()._read_some(offset, buffers)
        try:
            aligned = _aligned_head(buffers) if offset % _DIRECT_ALIGNMENT == 0 else []
            return super()._read_some(offset, aligned) if aligned else self._read_through_bounce(offset, buffers)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # Some file systems take the flag and then refuse the read.
        plain = os.open(self._location, os.O_RDONLY)
        self.close()
        self.descriptor, self._refused = plain, True
        return super()._read_some(offset, buffers)

    def _read_through_bounce(self, offset: int, buffers: Sequence[np.ndarray]) -> int:
        lead = offset % _DIRECT_ALIGNMENT
        wanted = min(lead + sum(map(len, buffers)), _BOUNCE_BYTES)
        span = wanted + -wanted % _DIRECT_ALIGNMENT
        if len(self._bounce) < span:
            memory = np.empty(span + _DIRECT_ALIGNMENT, np.uint8)
            self._bounce = memory[-memory.ctypes.data % _DIRECT_ALIGNMENT :][:span]
        count = min(super()._read_some(offset - lead, [self._bounce[:span]]), wanted) - lead
        if count <= 0:
            raise _ended_early()
        unplaced = self._bounce[lead : lead + count]
        for buffer in buffers:
            buffer[: len(unplaced)] = unplaced[: len(buffer)]
            unplaced = unplaced[len(buffer) :]
        return count


class Lock:
    """An exclusive lock on a file that lasts until `release`. The system frees the lock of a process that dies.

    `exclusive` is false on a file system that has no locks.
    """

    def __init__(self, location: str) -> None:
        self.path = Path(location)
        while True:
            self._file = open(location, "ab", buffering=0)  # noqa: SIM115 (open until `release`)
            try:
                self.exclusive = _lock(self._file.fileno())
                # The last holder may have removed this file between our opening and locking it.
                with contextlib.suppress(FileNotFoundError):
                    if not self.exclusive or os.path.samestat(os.fstat(self._file.fileno()), os.stat(location)):
                        return
            except BaseException:
                self._file.close()
                raise
            self._file.close()

    def is_held(self) -> bool:
        return not self._file.closed

    def release(self) -> None:
        if sys.platform == "win32":
            self._file.close()  # Windows removes no open file, so it cannot remove the next holder's either.
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        self._file.close()


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except ImportError:
        return False
    except PermissionError as error:
        raise BlockingIOError from error
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _open_to_read(location: str, direct: bool) -> OpenFile:
    if direct and hasattr(os, "O_DIRECT") and hasattr(os, "preadv"):
        try:
            return _DirectFile(location)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    return OpenFile(os.open(location, os.O_RDONLY | _BINARY))


def replace_file(source: str | Path, destination: str | Path) -> None:
    """Windows refuses to replace a file that is open. A reader or a virus scanner soon lets go, so wait a little."""
    for pause in _REPLACE_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(pause)
    os.replace(source, destination)


def sync_folder(location: str | Path) -> None:
    """Makes the folder's list of files durable. Windows and some network file systems have no such call."""
    try:
        if sys.platform != "win32":
            _sync(os.fspath(location), os.O_RDONLY)
    except OSError as error:
        if error.errno not in _UNSUPPORTED | {errno.EACCES}:
            raise


def _sync(location: str, flags: int) -> None:
    descriptor = os.open(location, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _ended_early() -> OSError:
    return OSError(errno.EIO, "it was cut short while it was being read")


def skip_bytes(buffers: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """What is left of the buffers after their first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


def _aligned_head(buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The start of the buffers that a direct read can fill in place; nothing if one bounced read would be quicker."""
    head = []
    for buffer in buffers:
        length = len(buffer) - len(buffer) % _DIRECT_ALIGNMENT
        if length == 0 or buffer.ctypes.data % _DIRECT_ALIGNMENT:
            break
        head.append(buffer[:length])
        if length < len(buffer):
            break
    return head if len(head) >= len(buffers) - 1 else []
