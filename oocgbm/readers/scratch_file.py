"""A nameless file in `scratch_dir`, for input that must be rewritten before it can be read in the order wanted."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.source import reading_file
from oocgbm.runtime.progress import beat
from oocgbm_storage.locations import Location
from oocgbm_storage.scratch_stores import scratch_lease

_COPY_BYTES = 8 << 20


class ScratchFile:
    """Holds arrays in `folder` for as long as this object lives. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self.size, self._folder, self._lock = 0, folder, threading.Lock()
        with _in_scratch(folder):
            self._file = tempfile.TemporaryFile(prefix="oocgbm-input-", dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, array: np.ndarray) -> int:
        """Write `array` at the end, in C order, and return its offset."""
        beat()
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with self.opened() as file:
            offset, self.size = file.seek(self.size), self.size + len(content)
            while content:
                content = content[file.write(content) :]
        return offset

    def read(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        with self.opened() as file:
            file.seek(offset)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with self._lock, _in_scratch(self._folder):
            yield self._file


class LocalCopy:
    """The `name` under which a library can open `path`. A file at a URL is copied to `folder`, while this lives."""

    def __init__(self, path: Location, folder: Path) -> None:
        if isinstance(path, Path):
            self.name = str(path.absolute())
            return
        self._lease = scratch_lease(folder)
        self.name = str(self._lease.folder / "input")
        with reading_file(path), path.open() as remote, _in_scratch(folder), open(self.name, "wb") as local:
            while content := remote.read(_COPY_BYTES):
                beat()
                local.write(content)


@contextlib.contextmanager
def _in_scratch(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot keep a copy of the input in {folder}: {error.strerror or error}; set scratch_dir"
        ) from None
