"""Holds the rows that bin edges are made from, in memory or in a file, and hands them over feature by feature."""

import contextlib
import functools
import itertools
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from oocgbm.binning.edges.genotype_sample import GenotypeSample
from oocgbm.binning.edges.row_picker import RowPicker
from oocgbm.binning.edges.sample_chunks import ReadBytes, SampleChunk
from oocgbm.binning.edges.sorted_sample import SampleSorter, SortedSample
from oocgbm.errors import InputError
from oocgbm_storage import StoreError
from oocgbm_storage.locations import Location
from oocgbm_storage.remote.path import RemotePath


class Sample:
    """The rows that were picked to make bin edges from: up to `memory` bytes in memory, and the rest in a file.

    The file is a temporary one in the folder `scratch`. With `is_named`, the file is `scratch` itself, and another
    `Sample` can take it over with `add_record`.
    """

    def __init__(self, picker: RowPicker, memory: int, scratch: Path, *, is_named: bool = False) -> None:
        self.picker = picker
        self.dtype = np.dtype(np.float32)  # until float64 values are added
        self.genotypes: GenotypeSample | None = None  # of the features that have no chunks
        self._room = memory
        self._scratch, self._is_named = scratch, is_named
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()
        self._chunks: list[SampleChunk] = []

    def add(self, chunk: SampleChunk) -> None:
        self.dtype = np.promote_types(self.dtype, chunk.dtype)
        if chunk.data is not None and len(chunk.data) <= self._room:
            self._room -= len(chunk.data)
        elif chunk.data is not None:
            chunk.offset, chunk.data = self._spill(chunk.data), None
        self._chunks.append(chunk)

    def to_record(self) -> list[dict[str, Any]]:
        """Returns where each chunk lies in the named file, for another `Sample`'s `add_record`. All must be on disk."""
        return [chunk.to_record() for chunk in self._chunks]

    def add_record(self, record: list[dict[str, Any]], path: Location) -> None:
        chunks = map(SampleChunk.from_record, record)
        if isinstance(path, RemotePath):
            return self._fetch(chunks, path) if record else None
        for chunk in chunks:
            chunk.path = path
            self.add(chunk)

    def finish(self, table_rows: int, features: int) -> None:
        """Fixes the final sample, now that the table's size is known. Surplus rows that were picked early drop out."""
        self.rows = min(self.picker.size, table_rows)
        self.picker.extend(table_rows)
        self.picker.settle()
        self._chunks = [chunk for chunk in self._chunks if chunk.keys.min() <= self.picker.limit]
        self.lengths = np.zeros(features, np.int64)  # a bound on the values that `read` lists for each feature
        for chunk, read in self._open(0, features):
            chunk.add_lengths(read, self.picker.limit, self.lengths)
        if self.genotypes is not None:
            self.genotypes.finish(self.rows, self.lengths)

    def read(self, features: slice, *, sort: bool = True) -> SortedSample:
        """Returns the sample of some features. Several threads may call this at once."""
        sorter = SampleSorter(self.lengths[features], self.rows, self.dtype)
        for chunk, read in self._open(features.start, features.stop):
            chunk.copy_into(read, self.picker.limit, sorter.sample, features.start)
        if sort:
            sorter.sort()
        return sorter.sample if self.genotypes is None else self.genotypes.copy_into(sorter.sample, features)

    def close(self) -> None:
        self._chunks = []
        if self._file is not None:
            with contextlib.suppress(OSError):  # Closing fails only after a failed write, which was reported.
                self._file.close()

    def _fetch(self, chunks: Iterator[SampleChunk], path: RemotePath) -> None:
        """Adds `chunks` from another `Sample`'s file in object storage. Reading on demand would take many requests."""
        with path.open() as file:
            for chunk in chunks:
                chunk.data = _read_file(file, contextlib.nullcontext(), path, chunk.offset, 0, chunk.size)
                self.add(chunk)

    def _spill(self, data: np.ndarray) -> int:
        try:
            if self._file is None and self._is_named:
                self._file = self._scratch.open("xb")
            elif self._file is None:
                self._file = tempfile.TemporaryFile(prefix="oocgbm-sample-", dir=self._scratch)  # noqa: SIM115
            offset = self._file.tell()
            self._file.write(data.data)
            self._file.flush()
        except OSError as error:
            if self._is_named:
                raise StoreError(f"cannot write {self._scratch}: {error.strerror}") from error
            raise InputError(
                f"cannot keep the sample in {self._scratch}: {error.strerror}; set scratch_dir or raise host_memory"
            ) from None
        return offset

    def _open(self, first: int, stop: int) -> Iterator[tuple[SampleChunk, ReadBytes]]:
        """Yields each chunk that has any of the features `first:stop`, with a function that reads its bytes."""
        wanted = (chunk for chunk in self._chunks if chunk.first_column < stop and first < chunk.stop_column)
        for path, chunks in itertools.groupby(wanted, lambda chunk: chunk.path):
            lock = contextlib.nullcontext() if path else self._file_lock
            with path.open("rb") if path else contextlib.nullcontext(self._file) as file:
                for chunk in chunks:
                    if chunk.data is not None:
                        yield chunk, functools.partial(_read_memory, chunk.data)
                    else:
                        yield chunk, functools.partial(_read_file, file, lock, path or self._scratch, chunk.offset)


def _read_memory(data: np.ndarray, start: int, stop: int) -> np.ndarray:
    return data[start:stop]


def _read_file(
    file: Any, lock: contextlib.AbstractContextManager[Any], path: Location, offset: int, start: int, stop: int
) -> np.ndarray:
    data = np.empty(stop - start, np.uint8)
    with lock:
        file.seek(offset + start)
        if file.readinto(data.data) != len(data):
            raise StoreError(f"{path} is damaged: it is too short")
    return data
