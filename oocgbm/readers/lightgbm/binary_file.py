"""`BinaryFile`: an open binary Dataset of LightGBM, with its features, labels and columns."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.readers.lightgbm.fields import SIGNATURE, Damage
from oocgbm.readers.lightgbm.groups import GroupReader, Groups
from oocgbm.readers.lightgbm.header import find_row_columns, read_header
from oocgbm.readers.source import reading_file
from oocgbm_storage.files import open_to_read
from oocgbm_storage.folders.base import Readable
from oocgbm_storage.locations import Location, current_stamp
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.remote.reading import RangeReader

_CHUNK_ROWS = 1 << 18


def find_binary_file(data: Any, params: Params) -> Location | None:
    """Return the file that `data` names, if that is one file and a binary Dataset of LightGBM."""
    patterns = data if isinstance(data, list | tuple) else [data]
    if len(patterns) != 1 or not isinstance(patterns[0], str | os.PathLike):
        return None
    path = locate(patterns[0], params)
    path = path if isinstance(path, RemotePath) else path.expanduser()
    # The readers of tables explain a file that cannot be read.
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path if file.read(len(SIGNATURE)) == SIGNATURE else None
    return None


class BinaryFile:
    """The binary Dataset at `path`. Opening it reads only the header. `check_width` may refuse its feature count."""

    def __init__(self, path: Location, check_width: Callable[[int], None]) -> None:
        self.path = path
        with self.explaining(), path.open("rb") as file:
            self._stamp = current_stamp(path)
            self._size = self._stamp[0]
            self.header = read_header(file, self._size, path, check_width)
            self._places = find_row_columns(file, self._size, self.header)
        self.has_weights, self.has_queries = self._places.weight is not None, self._places.queries > 0

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn damage and failed reads into an `InputError` that names the file."""
        try:
            with reading_file(self.path):
                yield
        except Damage as damage:
            raise damage.as_error(self.path) from None

    def read_groups(self, most_edges: int) -> Groups:
        with self.explaining(), self.path.open("rb") as file:
            return GroupReader(self.path, self.header, most_edges).read(file, self._size, self._places.stop)

    def row_values(self, name: str) -> Iterator[np.ndarray]:
        """Yield the column "label" or "weight", a chunk at a time."""
        offset, rows = getattr(self._places, name), self.header.rows
        for start in range(0, rows, _CHUNK_ROWS):
            yield self._read_array(offset + 4 * start, min(_CHUNK_ROWS, rows - start), "<f4")

    def query_sizes(self) -> np.ndarray:
        bounds = self._read_array(self._places.query_bounds, self._places.queries + 1, "<i4")
        if bounds[0] != 0 or bounds[-1] != self.header.rows or (bounds[1:] < bounds[:-1]).any():
            raise Damage("its queries do not cover its rows").as_error(self.path)
        return np.diff(bounds)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read ranges that do not overlap, in the file's order. Return their bytes, and where each starts."""
        order, places = np.lexsort((sizes, offsets)), np.empty(len(sizes), np.int64)
        places[order] = np.cumsum(sizes[order]) - sizes[order]
        content = np.empty(sizes.sum(), np.uint8)
        with reading_file(self.path), self._open() as file:
            file.read_ranges(offsets[order], sizes[order], content)
        return content, places

    def check_unchanged(self) -> None:
        with reading_file(self.path):
            if current_stamp(self.path) != self._stamp:
                raise InputError(f"{self.path} changed while it was being read; files must stay as they are")

    def _read_array(self, offset: int, count: int, dtype: str) -> np.ndarray:
        return self.read_ranges(np.array([offset]), np.array([count * np.dtype(dtype).itemsize]))[0].view(dtype)

    def _open(self) -> contextlib.AbstractContextManager[Readable]:
        if isinstance(self.path, RemotePath):
            return contextlib.nullcontext(RangeReader(self.path.read_range, self._size))
        return contextlib.closing(open_to_read(str(self.path), direct=False))
