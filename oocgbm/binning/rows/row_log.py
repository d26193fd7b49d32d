"""A temporary file of the row columns that the first pass took from each batch.

Only the whole table tells which label is the positive one, where a query ends, or which line of a side file belongs to
which row. So each piece logs its rows, and one process then goes through the logs in order. A record is a line of JSON,
followed by the bytes of the arrays that it lists.
"""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import MOST_LISTED_ROWS, RowValues
from oocgbm.columns.labels import LabelTally
from oocgbm.errors import InputError
from oocgbm.readers.values.arrow_columns import as_one_array
from oocgbm_storage.locations import Location


class RowLog:
    """Writes the row columns of each batch to a temporary file, which `read_logs` reads. It must be closed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "wb")  # noqa: SIM115
        self._labels = LabelTally()  # refuses a column of free text long before the end of the pass

    def close(self) -> None:
        self._file.close()

    def add(self, values: RowValues) -> None:
        arrays = dict(values.numbers)
        skipped = [row.rows_before for row in values.bad_rows if row.is_skipped]
        keep = np.ones(values.rows, bool) if values.keep is None and skipped else values.keep
        if keep is not None and None not in skipped:
            arrays["stays"] = np.insert(keep, np.array(skipped, np.int64), False)
        if values.label_texts is not None:
            arrays["label_codes"] = values.label_texts.codes
            self._labels.add(values.label_texts.places)
        if values.query_ids is not None:
            arrays["group"] = _encode({"": values.query_ids})
        if values.kept:
            arrays["kept"] = _encode(values.kept)
        head = RecordHead(
            rows=values.rows,
            place=values.place,
            path=None if values.path is None else str(values.path),
            skipped=len(skipped),
            mended=len(values.bad_rows) - len(skipped),
            unlabelled=0 if values.keep is None else len(values.keep) - values.rows,
            bad_places=[row.message for row in values.bad_rows[:MOST_LISTED_ROWS]],
            unlabelled_places=list(values.unlabelled),
            label_places={} if values.label_texts is None else values.label_texts.places,
            has_label_words=values.label_texts is not None and not values.label_texts.are_numbers,
            arrays={name: (array.dtype.str, array.shape) for name, array in arrays.items()},
        )
        self._file.write(json.dumps(vars(head)).encode() + b"\n")
        self._file.writelines(np.ascontiguousarray(array).data for array in arrays.values())


@dataclasses.dataclass
class RecordHead:
    """The line of JSON that starts a batch's record in a `RowLog`: its row counts, and the arrays that follow."""

    rows: int  # without the skipped ones
    place: str  # names the first row in messages
    path: str | None
    skipped: int  # bad rows
    mended: int  # bad rows whose bad fields were read as missing
    unlabelled: int  # rows that are skipped for a missing label
    bad_places: list[str]
    unlabelled_places: list[str]
    label_places: dict[str, str]  # as `LabelTexts.places`
    has_label_words: bool
    arrays: dict[str, Any]  # the type and shape of each; "stays" is a mask over the rows of the input

    @property
    def input_rows(self) -> int:
        return self.rows + self.skipped + self.unlabelled


class LogRecord:
    """One batch's record in a `RowLog` file. Its arrays can be read only until the next record is read."""

    def __init__(self, head: RecordHead, file: BinaryIO) -> None:
        self.head, self._file = head, file
        self._starts: dict[str, int] = {}
        self.end = file.tell()
        for name, (dtype, shape) in head.arrays.items():
            self._starts[name] = self.end
            self.end += np.dtype(dtype).itemsize * math.prod(shape)

    def array(self, name: str) -> np.ndarray:
        dtype, shape = self.head.arrays[name]
        self._file.seek(self._starts[name])
        return np.frombuffer(self._file.read(np.dtype(dtype).itemsize * math.prod(shape)), dtype).reshape(shape)

    def arrow_batch(self, name: str) -> pa.RecordBatch:
        return pa.ipc.open_stream(pa.py_buffer(self.array(name))).read_next_batch()

    def skipped(self) -> np.ndarray:
        return ~self.array("stays") if self.head.rows < self.head.input_rows else np.zeros(self.head.rows, bool)


def read_logs(paths: Iterable[Location]) -> Iterator[LogRecord]:
    for path in paths:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            while line := file.readline():
                try:
                    record = LogRecord(RecordHead(**json.loads(line)), file)
                    if record.end > size:
                        raise ValueError
                except (ValueError, TypeError):
                    raise InputError(f"{path} is damaged; remove the unfinished store and bin again") from None
                yield record
                file.seek(record.end)


def _encode(arrays: dict[str, pa.Array]) -> np.ndarray:
    batch = pa.record_batch({name: _plain(array) for name, array in arrays.items()})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _plain(array: pa.Array) -> pa.Array:
    """Returns the array in one chunk and without a dictionary, and with any type of text as `pa.string()`."""
    array = as_one_array(array)
    if pa.types.is_dictionary(array.type):
        array = _plain(array.dictionary).take(array.indices)
    return array.cast(pa.string()) if array.type in (pa.large_string(), pa.string_view()) else array
