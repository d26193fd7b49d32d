"""Reads one piece of the input and hands on its batches. Both passes of binning read in this way."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.categories import CategoryColumn, text_checksum
from oocgbm.binning.edges.genotype_sample import ReadGenotypes
from oocgbm.binning.passes.sparse_features import FeaturePicker, SparseSummary, entries_by_column, summary_of_columns
from oocgbm.binning.rows.row_columns import RowColumns, RowValues
from oocgbm.columns.model_categories import codes_of_names
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.readers.packed_genotypes import CODE_VALUES, MISSING, PackedGenotypes
from oocgbm.readers.reused_memory import ReusedMemory
from oocgbm.readers.source import Batch, Part, ReadRules, host_columns, is_on_gpu
from oocgbm.readers.sparse_columns import SparseColumns, renumbering
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.binning import Binner, ColumnSummary
from oocgbm_kernels.cpu.binning import CpuBinner

# LightGBM and its model files hold a category code in 32 bits.
_CODE_LIMIT = 2**31

# Divides the features that are read, as `runs.cut_into_runs` does. The argument is the most columns that a run may
# have, or None for no limit. A sparse part sets no limit, and its one run must be all the features in order.
CutRuns = Callable[[int | None], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class FeatureBatch:
    """One batch's values of the features that are read together. `values` and `first_row` leave out skipped rows."""

    values: Any  # as in `Batch`, or `SparseColumns`; the columns of sparse ones are exactly the `features`
    features: np.ndarray  # the run: indices into `ColumnRoles.features`
    positions: np.ndarray  # the column of `values` that holds each of those features
    first_row: int
    run_number: int
    part_rows: int | None  # the rows of the whole part, if they are known
    binner: Binner  # for the device that `values` is on
    categories: Callable[[], Iterator[CategoryColumn]]  # yields the categorical features, one at a time
    read_again: ReadGenotypes | None = None  # for `PackedGenotypes`: returns `values` and `positions` anew


@dataclasses.dataclass
class PassResult:
    """The row count, feature statistics and checksums from one pass over a piece or table. Both passes must agree."""

    rows: int
    summary: ColumnSummary  # of each feature that is read
    digests: dict[str, str]  # hashes of the labels, the weights and the initial scores

    def to_record(self) -> dict[str, Any]:
        return {**vars(self), "summary": vars(self.summary)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(record["rows"], ColumnSummary(**record["summary"]), record["digests"])


@dataclasses.dataclass(frozen=True)
class PassSettings:
    """How a pass reads every piece of one source. It can be pickled, and any number of threads may share it."""

    roles: ColumnRoles
    row_columns: RowColumns
    bad_rows: str
    may_change: bool  # whether the source might give other values in the second pass
    budget: Budget
    is_packed: np.ndarray  # whether each of `roles.features` is read as `PackedGenotypes`
    has_annotations: bool = False  # whether a sparse table's row columns can be read without its entries

    @property
    def may_skip(self) -> bool:
        return self.bad_rows == "skip" or self.row_columns.may_skip


class PieceReader:
    """Reads the `parts` of one piece, once. A source that is not cut into pieces counts as a single piece.

    It calls `advance` with its progress in rows, or in bytes of text if `counts_bytes` is set.
    """

    def __init__(
        self,
        settings: PassSettings,
        parts: Generator[Part, None, None],
        first_row: int,
        advance: Callable[[int], None],
        counts_bytes: bool = False,
    ) -> None:
        self.settings, self.first_row = settings, first_row
        self._parts, self._advance, self._counts_bytes = parts, advance, counts_bytes
        self._roles, self._row_columns, self._budget = settings.roles, settings.row_columns, settings.budget
        self._names = {column: pa.array(some, pa.large_string()) for column, some in self._roles.names_by_code.items()}
        as_text = self._roles.as_text.union(self._names)
        self._rules = ReadRules(
            as_text, bad_rows=settings.bad_rows, may_be_text=self._roles.may_be_text, allows_sparse=True
        )
        self._packed_rules = ReadRules(allows_packed=True, packed_memory=ReusedMemory())
        self._binners: dict[int | None, Binner] = {None: CpuBinner(self._budget.threads)}
        self._next_row, self._summary = first_row, ColumnSummary.of_no_rows(len(self._roles.features))
        self._sparse_summary = SparseSummary(self._summary)
        self._digests: dict[str, xxhash.xxh3_64] = {}

    def read(
        self,
        cut_runs: CutRuns,
        take: Callable[[FeatureBatch], None] | None,
        *,
        summarize: bool,
        take_rows: Callable[[RowValues], None] | None = None,
    ) -> PassResult:
        """Gives the piece's features to `take`, and its labels and other row columns to `take_rows`.

        `cut_runs` divides the features into sets that are read together. `summarize` asks for their statistics.
        """
        self._take, self._take_rows, self._summarizes = take, take_rows, summarize
        with contextlib.closing(self._parts) as parts:
            for part in parts:
                if (columns := self._sparse_columns(part)) is not None:
                    self._read_columns(part, columns)
                else:
                    self._read_part(part, cut_runs(part.best_columns(self._budget.reading)))
        self._sparse_summary.settle()
        digests = {name: digest.hexdigest() for name, digest in self._digests.items()}
        return PassResult(self._next_row - self.first_row, self._summary, digests)

    def _sparse_columns(self, part: Part) -> Iterator[SparseColumns] | None:
        """Returns the features as whole columns, if the part has them so and they are all plain numbers."""
        roles, expected = self._roles, self._roles.expectations
        is_plain = not (roles.categorical.any() or expected.missing_numbers or expected.misfits or self._names)
        return part.sparse_columns(roles.columns, self._budget.reading) if is_plain and self._take else None

    def _read_columns(self, part: Part, runs: Iterator[SparseColumns]) -> None:
        """Reads the row columns of `part`, and then its features, which `runs` has in order."""
        assert self._take is not None
        rules = dataclasses.replace(self._rules, verbatim=self._row_columns.verbatim, allows_sparse=False)
        masks, first, count = [], 0, len(self._roles.features)
        for batch in self._roles.expectations.batches(part, self._row_columns.columns, self._budget.reading, rules):
            masks.append(np.ones(batch.rows, bool) if (keep := self._take_row_columns(batch)) is None else keep)
        staying = np.flatnonzero(np.concatenate(masks))
        numbers, rows = renumbering(staying, part.rows or 0), len(staying)
        del masks, staying
        for whole in runs if rows else ():
            columns, run = whole.chosen(numbers, rows), np.arange(first, first := first + whole.width)
            if self._summarizes:
                self._summary.add(summary_of_columns(columns, self._next_row), run)
            binner = self._binners[None]
            self._take(FeatureBatch(columns, run, run - run[0], self._next_row, 0, rows, binner, lambda: iter(())))
            self._advance(rows * first // count - rows * int(run[0]) // count)
        self._next_row += rows

    def _read_part(self, part: Part, runs: Sequence[np.ndarray]) -> None:
        """Reads `part` once for each array of features in `runs`. The first reading also takes the row columns."""
        part_start, keep, is_packed = self._next_row, None, self.settings.is_packed
        # The row columns come first where they have no room beside the features, or would mean copying all entries.
        apart = int(is_packed[runs[0][:1]].any() or (self.settings.has_annotations and self._rules.bad_rows != "skip"))
        count, runs = len(runs), [runs[0][:0]] * apart + list(runs)
        for number, run in enumerate(runs):
            if is_packed[run[:1]].any():
                self._take_genotypes(part, run, number - apart, keep)
                self._advance(_share(self._next_row, number - apart, count))
                continue
            columns, rules = self._roles.columns[run], self._rules
            if number == 0:
                columns = np.concatenate([columns, self._row_columns.columns])
                rules = dataclasses.replace(rules, verbatim=self._row_columns.verbatim)
            self._next_row, read, picker = part_start, 0, None
            self._categorical = np.flatnonzero(self._roles.categorical[run])
            for batch in self._roles.expectations.batches(part, columns, self._budget.reading, rules):
                if number > 0:
                    staying = None if keep is None else keep[read : read + batch.rows]
                    # A later run skips no row, but it may read bad fields as missing.
                    if batch.bad_rows and self._take_rows:
                        self._take_rows(RowValues(0, None, {}, "", batch.path, bad_rows=batch.bad_rows))
                elif (staying := self._take_row_columns(batch)) is not None and len(runs) > 1:
                    keep = np.ones(part.rows or 0, bool) if keep is None else keep
                    keep[read : read + batch.rows] = staying
                rows_before = self._next_row
                if isinstance(batch.values, SparseRows):
                    picker = picker or FeaturePicker(batch.positions[: len(run)], batch.values.width)
                    batch = dataclasses.replace(batch, values=picker.pick(batch.values), positions=picker.positions)
                for rows in self._staying_rows(batch, staying) if number >= apart else ():
                    self._take_features(self._with_codes(rows, run), run, number - apart, part.rows)
                read, stayed = read + batch.rows, self._next_row - rows_before
                self._advance(batch.text_bytes if self._counts_bytes else _share(stayed, number - apart, count))

    def _take_genotypes(self, part: Part, run: np.ndarray, number: int, keep: np.ndarray | None) -> None:
        """Reads the packed features `run` from a part that has all the table's rows. `keep` marks those that stay."""
        expectations, columns, limits = self._roles.expectations, self._roles.columns, self._budget.reading
        rules = self._packed_rules

        def read() -> tuple[PackedGenotypes, np.ndarray]:
            (batch,) = expectations.batches(part, columns[run], limits, rules)
            return batch.values if keep is None else batch.values.staying(keep, rules.packed_memory), batch.positions

        self._next_row = (part.rows or 0) if keep is None else int(np.count_nonzero(keep))
        if not self._next_row:
            return
        genotypes, positions = read()
        if self._summarizes:
            self._summary.add(_summary_of(genotypes, positions), run)
        if self._take:
            binner = self._binner(genotypes)
            self._take(FeatureBatch(genotypes, run, positions, 0, number, part.rows, binner, lambda: iter(()), read))

    def _take_row_columns(self, batch: Batch) -> np.ndarray | None:
        """Gives the batch's row columns to `take_rows`. Returns a mask of the unskipped rows, or None for all."""
        values = self._row_columns.take(batch)
        for name, numbers in values.numbers.items():
            self._digests.setdefault(name, xxhash.xxh3_64()).update(numbers.data)
        if self._take_rows:
            self._take_rows(values)
        return values.keep

    def _staying_rows(self, batch: Batch, keep: np.ndarray | None) -> Iterator[Batch]:
        """Yields the rows that `keep` marks (None is all). They are copied a few at a time, as a batch may be huge."""
        if keep is None:
            yield from [batch] if batch.rows else []
            return
        staying, on_gpu = np.flatnonzero(keep), is_on_gpu(batch.values)
        step = max(1, self._budget.staging(on_gpu) // 2 // (8 * batch.values.shape[1] + 8))
        step = batch.rows if isinstance(batch.values, SparseRows) else step
        for start in range(0, len(staying), step):
            rows = staying[start : start + step]
            with batch.values.device if on_gpu else contextlib.nullcontext():
                values = batch.values[rows]
            yield dataclasses.replace(batch, values=values, place=functools.partial(_place_among, batch, rows))

    def _with_codes(self, batch: Batch, run: np.ndarray) -> Batch:
        """Returns the batch, which has the features `run`, with pandas codes for the text of `category` features."""
        columns = self._roles.columns
        named = [index for index in batch.dictionaries if index < len(run) and columns[run[index]] in self._names]
        if not named:
            return batch
        values, dictionaries = batch.values, dict(batch.dictionaries)
        is_sparse = isinstance(values, SparseRows)
        cells = values.values.copy() if is_sparse else values.copy()
        for index in named:
            some = values.columns == index if is_sparse else (slice(None), batch.positions[index])
            cells[some] = codes_of_names(cells[some], dictionaries.pop(index), self._names[columns[run[index]]])
        values = dataclasses.replace(values, values=cells) if is_sparse else cells
        return dataclasses.replace(batch, values=values, dictionaries=dictionaries)

    def _take_features(self, batch: Batch, run: np.ndarray, number: int, part_rows: int | None) -> None:
        binner, positions = self._binner(batch.values), batch.positions[: len(run)]
        if self._summarizes:
            self._summarize(batch, run, binner)
        if self._take:
            found = functools.partial(self._category_columns, batch, run)
            self._take(FeatureBatch(batch.values, run, positions, self._next_row, number, part_rows, binner, found))
        self._next_row += batch.rows

    def _summarize(self, batch: Batch, run: np.ndarray, binner: Binner) -> None:
        # A text column's cells index the batch's own dictionary, so its checksum is made from the texts.
        texts = [index for index in batch.dictionaries if index < len(run)]
        checksums = [text_checksum(_codes(_column(batch, i)), batch.dictionaries[i], self._next_row) for i in texts]
        if isinstance(batch.values, SparseRows):
            self._sparse_summary.add(batch.values, self._next_row, texts)
            self._summary.checksum[texts] += np.array(checksums, np.uint64)
        else:
            summary = binner.summarize(batch.values, batch.positions[: len(run)], self._next_row)
            summary.checksum[texts] = checksums
            self._summary.add(summary, run)

    def _category_columns(self, batch: Batch, run: np.ndarray) -> Iterator[CategoryColumn]:
        rows, indices = batch.values, self._categorical
        if not isinstance(rows, SparseRows):
            for index in indices.tolist():
                cells = self._checked_codes(_column(batch, index), int(run[index]), batch.place)
                yield CategoryColumn(int(run[index]), cells, _codes(cells), batch.dictionaries.get(index))
            return
        for index, entries in zip(
            indices.tolist(), entries_by_column(rows, indices, self._roles.categorical), strict=True
        ):
            cells = self._checked_codes(rows.values[entries], index, functools.partial(_place_of_entry, batch, entries))
            unlisted, is_nan = len(rows) - len(cells), rows.nan_fill is not None and rows.nan_fill[index]
            zeros, nans = (0, unlisted) if is_nan else (unlisted, 0)
            yield CategoryColumn(index, cells, _codes(cells), batch.dictionaries.get(index), entries, zeros, nans)

    def _checked_codes(self, cells: np.ndarray, feature: int, place: Callable[[int], str]) -> np.ndarray:
        for row in np.flatnonzero(cells >= _CODE_LIMIT)[:1]:
            raise InputError(
                f"{place(row)}: {cells[row]:.17g} in the categorical column "
                f"{quote(self._roles.name_of(feature))} is too large for a code; give numbers below "
                f"{_CODE_LIMIT:,}, or text, or leave the column out of categorical_feature"
            )
        return cells

    def _binner(self, values: Any) -> Binner:
        device_id = values.device.id if is_on_gpu(values) else None
        if device_id is not None and device_id not in self._binners:
            from oocgbm.runtime.devices import open_gpu_binner  # loads the training kernels, which binning does not use

            self._budget.check_gpu()
            self._binners[device_id] = open_gpu_binner(device_id, self._budget.threads)
        return self._binners[device_id]


def _share(rows: int, run: int, runs: int) -> int:
    """Returns how many of `rows` count as done when one of their `runs` has been read."""
    return rows * (run + 1) // runs - rows * run // runs


def _summary_of(genotypes: PackedGenotypes, positions: np.ndarray) -> ColumnSummary:
    """Summarises the columns `positions`, without checksums: a source of genotypes watches its files for changes."""
    counts = genotypes.counts[positions]
    has_value = np.column_stack([counts, genotypes.rows - counts.sum(axis=1)]) > 0
    values = np.where(has_value, CODE_VALUES.astype(np.float64), np.nan)
    minimum, maximum = np.fmin.reduce(values, 1, initial=np.inf), np.fmax.reduce(values, 1, initial=-np.inf)
    return ColumnSummary(minimum, maximum, has_value[:, MISSING], np.zeros(len(positions), np.uint64))


def _place_among(batch: Batch, rows: np.ndarray, row: int) -> str:
    return batch.place(int(rows[row]))


def _place_of_entry(batch: Batch, entries: np.ndarray, index: int) -> str:
    return batch.place(int(batch.values.starts.searchsorted(entries[index], "right")) - 1)


def _column(batch: Batch, index: int) -> np.ndarray:
    return host_columns(batch.values, batch.positions[index : index + 1])[:, 0]


def _codes(cells: np.ndarray) -> np.ndarray:
    """Returns the cells as category codes: truncated as in LightGBM, and -1 where missing or negative."""
    return np.fmax(cells, -1).astype(np.int64)


def changed_input(difference: str) -> InputError:
    return InputError(
        f"the data changed between the two passes of binning ({difference}); files must stay as they are, "
        "a lazy frame whose order varies must be persisted or sorted, "
        "and a batch function must return a fresh iterator of the same rows in the same order each time"
    )
