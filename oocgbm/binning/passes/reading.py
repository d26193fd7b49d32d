"""One reading of some consecutive parts of a source. Both passes of binning are made of this."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.category_counts import CategoryColumn, text_checksum
from oocgbm.binning.rows.row_columns import RowColumns, RowValues
from oocgbm.columns.model_categories import codes_of_names
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.readers.source import Batch, Part, ReadRules, host_columns, is_on_gpu
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.binning import Binner, ColumnSummary
from oocgbm_kernels.cpu.binning import CpuBinner

# LightGBM and its model files hold a code in 32 bits.
_CODES = 2**31


@dataclasses.dataclass(frozen=True)
class Cells:
    """Some rows of some features. Rows that are skipped are not among them, and have no number."""

    values: Any  # as in `Batch`
    positions: np.ndarray  # where in `values` each feature of the run is
    first_row: int
    run: int  # the number of the run of features
    part_rows: int | None
    binner: Binner  # for the device that `values` is on
    categories: Callable[[], Iterator[CategoryColumn]]  # made one at a time, and only if asked for


@dataclasses.dataclass
class Reading:
    """What a scan saw."""

    rows: int
    summary: ColumnSummary  # by feature that is read
    digests: dict[str, str]  # of the labels, the weights and the initial scores

    def to_record(self) -> dict[str, Any]:
        return {**vars(self), "summary": vars(self.summary)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(record["rows"], ColumnSummary(**record["summary"]), record["digests"])


@dataclasses.dataclass(frozen=True)
class Stretch:
    """What a scan reads: a whole source, or one piece."""

    parts: Generator[Part, None, None]
    first_row: int
    advance: Callable[[int], None]
    counts_bytes: bool = False  # whether progress is in bytes of text, and not in rows


# Given the most columns that a part should be asked for, or None for any number: indices into `ColumnRoles.features`.
Runs = Callable[[int | None], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Scanner:
    """How to read a source. It pickles, and any number of threads may scan with it."""

    roles: ColumnRoles
    row_columns: RowColumns
    bad_rows: str
    may_change: bool
    budget: Budget

    @property
    def may_skip(self) -> bool:
        return self.bad_rows == "skip" or self.row_columns.may_skip

    def scan(
        self,
        stretch: Stretch,
        runs: Runs,
        take: Callable[[Cells], None],
        *,
        summarize: bool,
        take_rows: Callable[[RowValues], None] | None = None,
    ) -> Reading:
        scan = _Scan(self, stretch, take, take_rows, summarize)
        with contextlib.closing(stretch.parts) as parts:
            for part in parts:
                scan.read_part(part, runs(part.most_columns(self.budget.reading)))
        digests = {name: digest.hexdigest() for name, digest in scan.digests.items()}
        return Reading(scan.next_row - stretch.first_row, scan.summary, digests)


class _Scan:
    def __init__(
        self,
        scanner: Scanner,
        stretch: Stretch,
        take: Callable[[Cells], None],
        take_rows: Callable[[RowValues], None] | None,
        summarize: bool,
    ) -> None:
        self.next_row = stretch.first_row
        self.summary = ColumnSummary.of_no_rows(len(scanner.roles.features))
        self.digests: dict[str, xxhash.xxh3_64] = {}
        self._roles, self._row_columns, self._budget = scanner.roles, scanner.row_columns, scanner.budget
        self._names = {column: pa.array(some, pa.large_string()) for column, some in self._roles.names_by_code.items()}
        as_text = self._roles.as_text.union(self._names)
        self._rules = ReadRules(as_text, bad_rows=scanner.bad_rows, may_be_text=self._roles.may_be_text)
        self._stretch, self._take, self._take_rows, self._summarizes = stretch, take, take_rows, summarize
        self._binners: dict[int | None, Binner] = {None: CpuBinner(scanner.budget.threads)}

    def read_part(self, part: Part, runs: Sequence[np.ndarray]) -> None:
        """The row columns come with the first run, and say which rows stay."""
        part_start, keep = self.next_row, None
        for number, run in enumerate(runs):
            columns, rules = self._roles.columns[run], self._rules
            if number == 0:
                columns = np.concatenate([columns, self._row_columns.columns])
                rules = dataclasses.replace(rules, verbatim=self._row_columns.verbatim)
            self.next_row, read = part_start, 0
            for block in self._roles.expectations.batches(part, columns, self._budget.reading, rules):
                if number > 0:
                    staying = None if keep is None else keep[read : read + block.rows]
                    self._note_bad_rows(block)
                elif (staying := self._take_row_columns(block)) is not None and len(runs) > 1:
                    keep = np.ones(part.rows or 0, bool) if keep is None else keep
                    keep[read : read + block.rows] = staying
                rows_before = self.next_row
                for rows in self._staying_rows(block, staying):
                    self._take_cells(self._with_codes(rows, run), run, number, part.rows)
                read, taken = read + block.rows, self.next_row - rows_before
                share = taken * (number + 1) // len(runs) - taken * number // len(runs)
                self._stretch.advance(block.text_bytes if self._stretch.counts_bytes else share)

    def _take_row_columns(self, block: Batch) -> np.ndarray | None:
        values = self._row_columns.take(block)
        for name, numbers in values.numbers.items():
            self.digests.setdefault(name, xxhash.xxh3_64()).update(numbers.data)
        if self._take_rows:
            self._take_rows(values)
        return values.keep

    def _note_bad_rows(self, block: Batch) -> None:
        """Of a later run. Only fields that were read as missing can turn up there."""
        if block.bad_rows and self._take_rows:
            self._take_rows(RowValues(0, None, {}, "", block.path, bad_rows=block.bad_rows))

    def _staying_rows(self, block: Batch, keep: np.ndarray | None) -> Iterator[Batch]:
        """A block may be a view of any size, so it is copied a little at a time."""
        if keep is None:
            yield from [block] if block.rows else []
            return
        staying, on_gpu = np.flatnonzero(keep), is_on_gpu(block.values)
        step = max(1, self._budget.staging(on_gpu) // 2 // (8 * block.values.shape[1] + 8))
        for start in range(0, len(staying), step):
            rows = staying[start : start + step]
            with block.values.device if on_gpu else contextlib.nullcontext():
                values = block.values[rows]
            yield dataclasses.replace(block, values=values, place=functools.partial(_place_among, block, rows))

    def _with_codes(self, block: Batch, run: np.ndarray) -> Batch:
        columns = self._roles.columns
        named = [index for index in block.dictionaries if index < len(run) and columns[run[index]] in self._names]
        if not named:
            return block
        values, dictionaries = block.values.copy(), dict(block.dictionaries)
        for index in named:
            cells = values[:, block.positions[index]]
            cells[:] = codes_of_names(cells, dictionaries.pop(index), self._names[columns[run[index]]])
        return dataclasses.replace(block, values=values, dictionaries=dictionaries)

    def _take_cells(self, block: Batch, run: np.ndarray, number: int, part_rows: int | None) -> None:
        binner, positions = self._binner(block.values), block.positions[: len(run)]
        if self._summarizes:
            summary = binner.summarize(block.values, positions, self.next_row)
            # The cells of a text column depend on where the block was cut.
            for index, dictionary in block.dictionaries.items():
                if index < len(run):
                    summary.checksum[index] = text_checksum(_codes(_column(block, index)), dictionary, self.next_row)
            self.summary.add(summary, run)
        categories = functools.partial(self._category_columns, block, run)
        self._take(Cells(block.values, positions, self.next_row, number, part_rows, binner, categories))
        self.next_row += block.rows

    def _category_columns(self, block: Batch, run: np.ndarray) -> Iterator[CategoryColumn]:
        for index in np.flatnonzero(self._roles.categorical[run]).tolist():
            cells, feature = _column(block, index), int(run[index])
            for row in np.flatnonzero(cells >= _CODES)[:1]:
                name = self._roles.names[self._roles.features[feature]]
                raise InputError(
                    f"{block.place(row)}: {cells[row]:.17g} in the categorical column {quote(name)} is too large for a "
                    f"code; give numbers below {_CODES:,}, or text, or leave the column out of categorical_feature"
                )
            nans = int(np.isnan(cells).sum())
            yield CategoryColumn(feature, _codes(cells), block.dictionaries.get(index), nans, cells)

    def _binner(self, values: Any) -> Binner:
        device_id = values.device.id if is_on_gpu(values) else None
        if device_id is not None and device_id not in self._binners:
            from oocgbm_kernels.cuda.binning import CudaBinner

            self._budget.check_gpu()
            self._binners[device_id] = CudaBinner(device_id, self._budget.threads)
        return self._binners[device_id]


def _place_among(block: Batch, rows: np.ndarray, row: int) -> str:
    return block.place(int(rows[row]))


def _column(block: Batch, index: int) -> np.ndarray:
    return host_columns(block.values, block.positions[index : index + 1])[:, 0]


def _codes(cells: np.ndarray) -> np.ndarray:
    """Truncated, as in LightGBM."""
    return np.fmax(cells, -1).astype(np.int64)


def check_same_rows(first: Reading, second: Reading, roles: ColumnRoles) -> None:
    differing = np.flatnonzero(first.summary.checksum != second.summary.checksum)
    if first.rows != second.rows:
        raise changed_input(f"{first.rows:,} rows, then {second.rows:,}")
    if len(differing):
        raise changed_input(f"other values in {roles.names[roles.features[differing[0]]]!r}")
    if first.digests != second.digests:
        raise changed_input("other labels or weights")


def changed_input(difference: str) -> InputError:
    return InputError(
        f"the data changed between the two passes of binning ({difference}); files must stay as they are, "
        "a lazy frame whose order varies must be persisted or sorted, "
        "and a batch function must return a fresh iterator of the same rows in the same order each time"
    )
