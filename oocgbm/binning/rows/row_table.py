"""Joins the row columns of a whole table, from the first pass's logs, side files and arrays, and writes them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.binning.rows.row_columns import MOST_LISTED_ROWS, checked_row_column
from oocgbm.binning.rows.row_log import LogRecord, RecordHead, read_logs
from oocgbm.binning.rows.side_files import SUFFIXES, SideFiles
from oocgbm.columns.labels import LabelTally, class_numbers
from oocgbm.errors import InputError
from oocgbm.readers.source import Source
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store
from oocgbm_storage.locations import Location

NUMBER_COLUMNS = ("label", "weight", "init_score", "position")
_ARRAY_CHUNK_ROWS = 1 << 18


class ColumnSink(Protocol):
    """Receives the row columns of a table. A `StoreWriter` is one."""

    def write_column(self, name: str, first_row: int, values: Any) -> None: ...

    def write_kept(self, name: str, values: Any) -> None: ...

    def write_skipped(self, input_rows: int, flags: np.ndarray) -> None: ...


class RowTable:
    """The row columns of a whole table, checked and ready to be written.

    `arrays` (those of `NUMBER_COLUMNS`, and "group" for query sizes) take precedence over the source's own
    columns, and those over side files. Arrays and side files have an entry for each row of the input, skipped or not.

    Attributes:
        rows, input_rows: The number of rows without the skipped ones, and with them.
        label_classes: The texts of the labels 0, 1, ..., if the labels are text.
        given: The names of the arrays.
        side_files: The side files that are read, by role.
        counts: How many rows were "skipped" as bad, "mended" with missing values, or "unlabelled".
        bad_places, unlabelled_places: Where the first few of those rows are.
    """

    def __init__(
        self, logs: Sequence[Location], source: Source, arrays: Mapping[str, Any], reference: Store | None = None
    ) -> None:
        self.rows = self.input_rows = 0
        self.counts: Counter[str] = Counter()
        self.bad_places: list[str] = []
        self.unlabelled_places: list[str] = []
        self.given = frozenset(arrays)
        self._logs = logs
        self._logged: set[str] = set()
        self._origin, self._labels = source.schema.origin, LabelTally()
        self._has_label_words = self._has_label_numbers = False
        self._kept_types: dict[str, pa.DataType] = {}
        self._rows_by_file: Counter[str] = Counter()
        for record in read_logs(logs):
            self._count(record.head, source)
            if "kept" in record.head.arrays:
                for field in record.arrow_batch("kept").schema:
                    self._kept_types[field.name] = _common_type(self._kept_types.get(field.name), field.type)
        if self.rows == 0:
            why = [*self.bad_places, *(f"{place}: the label is missing" for place in self.unlabelled_places)]
            raise InputError(f"{source.schema.origin} has no rows" + (f" but skipped ones; {why[0]}" if why else ""))
        self.label_classes = self._choose_classes(reference)
        self._arrays = fitted_arrays(arrays, self.input_rows)
        open_roles = [role for role in SUFFIXES if role not in self._logged and role not in arrays]
        found = {role: SideFiles(role, source.paths, self._rows_by_file) for role in open_roles}
        self.side_files = {role: files for role, files in found.items() if files.found}

    def write(self, sink: ColumnSink, repeated_query_ids: str = "new") -> None:
        readers = {name: _ChunkReader(chunks) for name in NUMBER_COLUMNS if (chunks := self._chunks(name)) is not None}
        counter, sizes = _QueryCounter(self._origin, repeated_query_ids == "new"), self._given_query_sizes()
        ends = None if sizes is None else np.cumsum(sizes)
        row = input_row = 0
        with task("Writing labels", self.rows, "rows") as bar:
            for record in read_logs(self._logs):
                head, skipped = record.head, record.skipped()
                columns = {name: reader.take(head.input_rows)[~skipped] for name, reader in readers.items()}
                if self.rows < self.input_rows:
                    sink.write_skipped(self.input_rows, skipped)
                    if sizes is not None and ends is not None:
                        np.subtract.at(sizes, np.searchsorted(ends, input_row + np.flatnonzero(skipped), "right"), 1)
                if head.rows:
                    for name, values in (self._logged_numbers(record) | columns).items():
                        sink.write_column(name, row, values)
                    self._write_kept(record, sink)
                    if "group" in self._logged:
                        counter.add(record.arrow_batch("group").column(0))
                row, input_row = row + head.rows, input_row + head.input_rows
                bar.advance(head.rows)
        for reader in readers.values():
            reader.finish()
        if sizes is not None or "group" in self._logged:
            sink.write_column("query_sizes", 0, counter.sizes() if sizes is None else sizes[sizes > 0])

    def input_rows_in(self, path: Path, origin: str) -> InputRows:
        """Returns this table's `InputRows` without making a store: the mask of skipped rows goes to the file `path`."""
        with path.open("wb") as file:
            for record in read_logs(self._logs) if self.rows < self.input_rows else ():
                file.write(record.skipped().data)
        return InputRows(
            origin, self.input_rows, self.rows, lambda start, stop: np.fromfile(path, bool, stop - start, offset=start)
        )

    def _count(self, head: RecordHead, source: Source) -> None:
        if head.rows:
            logged = set(head.arrays) & {*NUMBER_COLUMNS, "group"}
            for name in sorted(logged ^ self._logged) if self.rows else ():
                parts, what = "files" if source.is_files else "batches", "query id" if name == "group" else name
                raise InputError(f"{head.place}: some {parts} have a {what} and others do not")
            self._logged = logged
            self._has_label_numbers |= "label" in logged and "label_codes" not in head.arrays
        self.rows += head.rows
        self.input_rows += head.input_rows
        self._rows_by_file[head.path or "".join(map(str, source.paths))] += head.input_rows
        self.counts.update(skipped=head.skipped, mended=head.mended, unlabelled=head.unlabelled)
        self.bad_places = (self.bad_places + head.bad_places)[:MOST_LISTED_ROWS]
        self.unlabelled_places = (self.unlabelled_places + head.unlabelled_places)[:MOST_LISTED_ROWS]
        self._has_label_words |= head.has_label_words
        if self._has_label_words and self._has_label_numbers:
            raise InputError(f"{head.place}: the labels of some batches are numbers, and those of others text")
        self._labels.add(head.label_places)

    def _choose_classes(self, reference: Store | None) -> list[str] | None:
        if not self._labels.places:
            return None
        known = None if reference is None else reference.binning.get("label_classes")
        if self._has_label_words and known is None and reference is not None and "label" in reference.columns:
            text, place = next(iter(self._labels.places.items()))
            raise InputError(f"{place}: the labels are text, such as {quote(text)}, but {reference.path} has numbers")
        return self._labels.classes(known) or None

    def _chunks(self, name: str) -> Iterator[np.ndarray] | None:
        if name in self._arrays:
            return checked_chunks(name, self._arrays[name])
        return self.side_files[name].row_values() if name in self.side_files else None

    def _given_query_sizes(self) -> np.ndarray | None:
        if "group" in self._arrays:
            return np.array(self._arrays["group"], np.int64)
        return self.side_files["group"].query_sizes() if "group" in self.side_files else None

    def _logged_numbers(self, record: LogRecord) -> dict[str, np.ndarray]:
        numbers = {name: record.array(name) for name in NUMBER_COLUMNS if name in self._logged}
        if self.label_classes is not None:
            numbers["label"] = class_numbers(record.head.label_places, record.array("label_codes"), self.label_classes)
        return numbers

    def _write_kept(self, record: LogRecord, sink: ColumnSink) -> None:
        if not self._kept_types:
            return
        batch = record.arrow_batch("kept")
        for name, kind in self._kept_types.items():
            try:
                sink.write_kept(name, batch[name].cast(kind))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise InputError(
                    f"{record.head.place}: the kept column {quote(name)} holds {batch[name].type} from here on, "
                    "which does not go with what other rows hold"
                ) from None


class _ChunkReader:
    """Reads any number of rows at a time from an iterator of arrays."""

    def __init__(self, chunks: Iterator[np.ndarray]) -> None:
        self._chunks = chunks
        self._chunk = next(chunks)

    def take(self, count: int) -> np.ndarray:
        slices = [self._chunk[:count]]
        while count > len(self._chunk):
            count, self._chunk = count - len(self._chunk), next(self._chunks)
            slices.append(self._chunk[:count])
        self._chunk = self._chunk[count:]
        return np.concatenate(slices)

    def finish(self) -> None:
        """Exhausts the iterator, so that a side file with too many lines raises its error."""
        for _ in self._chunks:
            pass


def fitted_arrays(arrays: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Returns the `arrays` of a `RowTable`, with initial scores as [rows, classes]. Refuses those of other lengths."""
    fitted = dict(arrays)
    for name, array in arrays.items():
        count = int(np.sum(array)) if name == "group" else len(array)
        if name == "init_score" and array.ndim == 1 and count and count % rows == 0:
            fitted[name] = array.reshape(-1, rows).T  # LightGBM's order: class after class
        elif count != rows:
            has = f"adds up to {count:,} rows" if name == "group" else f"has {count:,} values"
            raise InputError(f"{name} {has}, but the data has {rows:,} rows")
    return fitted


def checked_chunks(name: str, array: Any, *, can_skip: bool = True) -> Iterator[np.ndarray]:
    for start in range(0, len(array), _ARRAY_CHUNK_ROWS):
        place = lambda row: f"the data, row {start + row} (counting from 0)"  # noqa: B023, E731
        yield checked_row_column(name, array[start : start + _ARRAY_CHUNK_ROWS], place, can_skip=can_skip)


def _common_type(first: pa.DataType | None, second: pa.DataType) -> pa.DataType:
    """Returns an Arrow type that holds both `first` (which may be None) and `second`, or text if there is none."""
    try:
        schemas = [pa.schema({"": first or second}), pa.schema({"": second})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


class _QueryCounter:
    """Turns the rows' query ids into query sizes. An id that comes back after others is refused unless `may_repeat`."""

    def __init__(self, origin: str, may_repeat: bool) -> None:
        self._origin, self._may_repeat = origin, may_repeat
        self._starts = [np.empty(0, np.int64)]
        self._ids: list[pa.Array] = []  # one for each query, kept only to find repeats
        self._rows = self._queries = self._checked_queries = 0
        self._last: str | None = None

    def add(self, ids: pa.Array) -> None:
        changes = np.flatnonzero(pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False)) + 1
        # Ids are compared as text, since shards of different formats give them in different types.
        starts = changes if str(ids[0]) == self._last else np.r_[0, changes]
        self._starts.append(starts + self._rows)
        self._last, self._rows, self._queries = str(ids[-1]), self._rows + len(ids), self._queries + len(starts)
        if not self._may_repeat:
            self._ids.append(ids.take(starts).cast(pa.large_string()))
        # In unsorted data nearly every row starts a query, so repeats must be found long before memory runs out.
        if self._queries > 4 * self._checked_queries:
            self._refuse_repeats()

    def sizes(self) -> np.ndarray:
        self._refuse_repeats()
        return np.diff(np.concatenate([*self._starts, [self._rows]]))

    def _refuse_repeats(self) -> None:
        self._checked_queries = self._queries
        if not self._ids:
            return
        self._ids = [ids := pa.concat_arrays(self._ids)]
        order = np.asarray(pc.sort_indices(ids))  # a sort needs far less memory than a hash table
        ascending = ids.take(order)
        if len(repeats := order[1:][np.asarray(pc.equal(ascending[1:], ascending[:-1]))]):
            query = int(repeats.min())
            row = np.concatenate(self._starts)[query]
            raise InputError(
                f"{self._origin}: the query id {quote(ids[query].as_py())} comes back in row {row:,} (counting from "
                "0), after other ids; sort the rows by query, or give repeated_query_ids=new if it is another query"
            )
