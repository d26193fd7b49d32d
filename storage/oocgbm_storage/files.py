"""Reads and writes local files at any position, bypassing the page cache if asked, and makes them durable."""

import contextlib
import errno
import io
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

if sys.platform == "win32":
    from oocgbm_storage import windows
elif sys.platform == "darwin":
    import fcntl

# One call takes no more buffers than this on Linux and macOS.
MOST_BUFFERS = 1024

_DIRECT_ALIGNMENT = 4096
_BOUNCE_BYTES = 2 << 20
_COPY_BYTES = 4 << 20
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
BINARY = getattr(os, "O_BINARY", 0)
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


class OpenFile:
    """An open local file, for one thread at a time. Its buffers are flat uint8 arrays."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def close(self) -> None:
        os.close(self.descriptor)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None:
        """Fill the buffers, in turn, with the bytes from `offset` on."""
        remaining = sum(map(len, buffers))
        while remaining:
            count = self._read_some(offset, buffers)
            offset, remaining = offset + count, remaining - count
            if remaining:
                buffers = skip_bytes(buffers, count)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
        """Read ascending ranges back to back into `out`, and return its size. Ranges that touch are one read."""
        filled = 0
        for offset, size in zip(*(field.tolist() for field in join_ranges(offsets, sizes)), strict=True):
            self.read_into(offset, [out[filled : filled + size]])
            filled += size
        return filled

    def copy_into(self, file: IO[bytes], ranges: Iterable[tuple[int, int]]) -> None:
        """Copy these (start, stop) ranges to the same offsets in another file."""
        for start, stop in ranges:
            file.seek(start)
            for offset in range(start, stop, _COPY_BYTES):
                self.read_into(offset, [buffer := np.empty(min(_COPY_BYTES, stop - offset), np.uint8)])
                file.write(buffer.data)

    def write(self, offset: int, buffer: np.ndarray) -> None:
        while len(buffer):
            if hasattr(os, "pwrite"):
                count = os.pwrite(self.descriptor, buffer.data, offset)
            else:
                os.lseek(self.descriptor, offset, os.SEEK_SET)
                count = os.write(self.descriptor, buffer.data)
            offset, buffer = offset + count, buffer[count:]

    def write_all(self, offset: int, buffers: Sequence[Any]) -> int:
        """Write up to `MOST_BUFFERS` buffers back to back, in one call if possible. Return the offset after them."""
        count = os.pwritev(self.descriptor, buffers, offset) if len(buffers) > 1 and hasattr(os, "pwritev") else 0
        offset += count
        for buffer in skip_bytes(buffers, count):
            self.write(offset, buffer)
            offset += len(buffer)
        return offset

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
    """A file whose reads bypass the page cache, and for that need aligned offsets, addresses and lengths."""

    def __init__(self, location: str) -> None:
        super().__init__(_open_past_cache(location))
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
        plain = os.open(self._location, os.O_RDONLY | BINARY)
        self.close()
        self.descriptor, self._refused = plain, True
        return super()._read_some(offset, buffers)

    def _read_through_bounce(self, offset: int, buffers: Sequence[np.ndarray]) -> int:
        lead = offset % _DIRECT_ALIGNMENT
        wanted = min(lead + sum(map(len, buffers)), _BOUNCE_BYTES)
        length = wanted + -wanted % _DIRECT_ALIGNMENT
        if len(self._bounce) < length:
            memory = np.empty(length + _DIRECT_ALIGNMENT, np.uint8)
            self._bounce = memory[-memory.ctypes.data % _DIRECT_ALIGNMENT :][:length]
        count = min(super()._read_some(offset - lead, [self._bounce[:length]]), wanted) - lead
        if count <= 0:
            raise _ended_early()
        unplaced = self._bounce[lead : lead + count]
        for buffer in buffers:
            buffer[: len(unplaced)] = unplaced[: len(buffer)]
            unplaced = unplaced[len(buffer) :]
        return count


def can_bypass_cache() -> bool:
    return sys.platform in ("win32", "darwin") or hasattr(os, "O_DIRECT")


def _open_past_cache(location: str) -> int:
    if sys.platform == "win32":
        return windows.open_unbuffered(location)
    descriptor = os.open(location, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return descriptor


def open_to_read(location: str, direct: bool) -> OpenFile:
    if direct and can_bypass_cache():
        # Some file systems refuse. If the fault is the file's, the plain call meets it too.
        with contextlib.suppress(OSError):
            return _DirectFile(location)
    return OpenFile(os.open(location, os.O_RDONLY | BINARY))


def change_time(path: Path, status: os.stat_result) -> int:
    """Return a time that any change to a file moves, and that no tool sets back. `status` is the file's."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError):
            return windows.change_time(os.fspath(path))
    return status.st_ctime_ns


def replace_file(source: str | Path, destination: str | Path) -> None:
    """Rename `source` over `destination`, retrying for a few seconds, since Windows refuses while either is open."""
    for pause in _REPLACE_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(pause)
    os.replace(source, destination)


def sync_folder(location: str | Path) -> None:
    """Make the folder's list of files durable. Windows and some network file systems have no such call."""
    try:
        if sys.platform != "win32":
            sync_file(os.fspath(location), os.O_RDONLY, empties_drive=True)
    except OSError as error:
        if error.errno not in UNSUPPORTED | {errno.EACCES}:
            raise


def sync_file(location: str, flags: int = os.O_RDWR, empties_drive: bool = False) -> None:
    """Make a file durable. On macOS that takes `empties_drive` too, which is slow but also covers all earlier syncs."""
    # Opened as text, a file that ends in Ctrl-Z would lose that byte on Windows.
    descriptor = os.open(location, flags | BINARY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and empties_drive:
            with contextlib.suppress(OSError):  # Not every file system can.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _ended_early() -> OSError:
    return OSError(errno.EIO, "it was cut short while it was being read")


def join_ranges(offsets: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and sizes of ascending ranges, with those that touch joined and empty ones left out."""
    is_first = np.ones(len(offsets), bool)
    is_first[1:] = offsets[1:] != offsets[:-1] + sizes[:-1]
    heads = np.flatnonzero(is_first)
    sizes = np.add.reduceat(sizes, heads)
    return offsets[heads][sizes > 0], sizes[sizes > 0]


def skip_bytes(buffers: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """Return what is left of the buffers after their first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


def _aligned_head(buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the leading `buffers` that O_DIRECT can fill in place, the last cut to a multiple of 4096 bytes. Return []
    if that leaves out two or more, since one read into a spare buffer and a copy is then quicker."""
    head = []
    for buffer in buffers:
        length = len(buffer) - len(buffer) % _DIRECT_ALIGNMENT
        if length == 0 or buffer.ctypes.data % _DIRECT_ALIGNMENT:
            break
        head.append(buffer[:length])
        if length < len(buffer):
            break
    return head if len(head) >= len(buffers) - 1 else []
