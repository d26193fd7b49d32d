"""One reading of a source, with its labels and weights checked. Both passes of binning are made of this."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import xxhash

from oocgbm.errors import InputError
from oocgbm.ingest.budget import Budget
from oocgbm.ingest.category_counts import CategoryColumn, text_checksum
from oocgbm.ingest.columns import ColumnRoles
from oocgbm.ingest.source import Block, Part, ReadRules, Source, host_columns, is_on_gpu, quote
from oocgbm.ingest.tables import checked_row_column
from oocgbm.progress import Task
from oocgbm_kernels.binning import Binner, ColumnSummary
from oocgbm_kernels.cpu.binning import CpuBinner

_ROW_COLUMNS = ("label", "weight")
# LightGBM and its model files hold a code in 32 bits.
_CODES = 2**31


@dataclasses.dataclass(frozen=True)
class Cells:
    """Some rows of some features."""

    values: Any  # as in `Block`
    positions: np.ndarray  # where in `values` each feature of the run is
    first_row: int
    run: int  # the number of the run of features
    part_rows: int | None
    binner: Binner  # for the device that `values` is on
    row_columns: dict[str, np.ndarray]  # float64 labels and weights; they come with a part's first run only
    categories: Callable[[], Iterator[CategoryColumn]]  # made one at a time, and only if asked for


@dataclasses.dataclass
class Reading:
    """What a pass saw."""

    summary: ColumnSummary  # by feature that is read
    rows: int = 0
    digests: dict[str, xxhash.xxh3_64] = dataclasses.field(default_factory=dict)  # of the labels and the weights


# Given the most columns that a part should be asked for, or None for any number: indices into `ColumnRoles.features`.
Runs = Callable[[int | None], Sequence[np.ndarray]]


class Scanner:
    def __init__(self, source: Source, roles: ColumnRoles, budget: Budget, arrays: dict[str, Any]) -> None:
        """`arrays` are labels and weights for the whole table, which replace the source's own."""
        self.source = source
        self.roles = roles
        self._budget = budget
        self._arrays = arrays
        given = zip(_ROW_COLUMNS, (roles.label, roles.weight), strict=True)
        self._row_columns = {name: column for name, column in given if column is not None and name not in arrays}
        self._binners: dict[int | None, Binner] = {None: CpuBinner(budget.threads)}

    def scan(self, runs: Runs, take: Callable[[Cells], None], bar: Task, *, summarize: bool) -> Reading:
        reading = Reading(ColumnSummary.of_no_rows(len(self.roles.features)))
        with closing(self.source.parts()) as parts:
            for part in parts:
                self._scan_part(part, runs(part.most_columns(self._budget.reading)), take, bar, reading, summarize)
        for name, array in self._arrays.items():
            if len(array) != reading.rows:
                raise InputError(f"{name} has {len(array):,} values, but the data has {reading.rows:,} rows")
        return reading

    def _scan_part(
        self,
        part: Part,
        runs: Sequence[np.ndarray],
        take: Callable[[Cells], None],
        bar: Task,
        reading: Reading,
        summarize: bool,
    ) -> None:
        part_start = reading.rows
        for number, run in enumerate(runs):
            others = np.array(list(self._row_columns.values()) if number == 0 else [], np.int64)
            row = part_start
            columns = np.concatenate([self.roles.columns[run], others])
            rules = [ReadRules(self.roles.as_text)] if self.roles.as_text else []
            for block in part.blocks(columns, self._budget.reading, *rules):
                row_columns = self._take_row_columns(block, row, reading) if number == 0 else {}
                binner, positions = self._binner(block.values), block.positions[: len(run)]
                if summarize:
                    reading.summary.add(self._summarize(block, len(run), row), run)
                categories = functools.partial(self._category_columns, block, run)
                take(Cells(block.values, positions, row, number, part.rows, binner, row_columns, categories))
                share = block.rows * (number + 1) // len(runs) - block.rows * number // len(runs)
                bar.advance(block.text_bytes if bar.unit == "bytes" else share)
                row += block.rows
            reading.rows = row

    def _summarize(self, block: Block, features: int, first_row: int) -> ColumnSummary:
        summary = self._binner(block.values).summarize(block.values, block.positions[:features], first_row)
        # The cells of a text column depend on where the block was cut.
        for index, dictionary in block.dictionaries.items():
            if index < features:
                summary.checksum[index] = text_checksum(_codes(_cells(block, index)), dictionary, first_row)
        return summary

    def _category_columns(self, block: Block, run: np.ndarray) -> Iterator[CategoryColumn]:
        for index in np.flatnonzero(self.roles.categorical[run]).tolist():
            cells, feature = _cells(block, index), int(run[index])
            for row in np.flatnonzero(cells >= _CODES)[:1]:
                name = self.roles.names[self.roles.features[feature]]
                raise InputError(
                    f"{block.place(row)}: {cells[row]:.17g} in the categorical column {quote(name)} is too large for a "
                    f"code; give numbers below {_CODES:,}, or text, or leave the column out of categorical_feature"
                )
            yield CategoryColumn(feature, _codes(cells), block.dictionaries.get(index), int(np.isnan(cells).sum()))

    def _take_row_columns(self, block: Block, first_row: int, reading: Reading) -> dict[str, np.ndarray]:
        vectors = {"label": block.label, "weight": block.weight}
        for index, name in enumerate(self._row_columns, len(block.positions) - len(self._row_columns)):
            if vectors[name] is not None:
                raise InputError(f"the {name} is given twice: beside the batch, and as {name}_column")
            vectors[name] = _cells(block, index)
        for name, array in self._arrays.items():
            vectors[name] = array[first_row : first_row + block.rows]
            if len(vectors[name]) < block.rows:
                raise InputError(f"{name} has {len(array):,} values, but the data has more rows")

        found = {}
        for name, vector in vectors.items():
            if first_row > 0 and (vector is not None) != (name in reading.digests):
                raise InputError(f"{block.place(0)}: some batches have a {name} and others do not")
            if vector is not None:
                found[name] = checked_row_column(name, vector, block.place)
                reading.digests.setdefault(name, xxhash.xxh3_64()).update(found[name].data)
        return found

    def _binner(self, values: Any) -> Binner:
        device_id = values.device.id if is_on_gpu(values) else None
        if device_id is not None and device_id not in self._binners:
            from oocgbm_kernels.cuda.binning import CudaBinner

            self._budget.check_gpu()
            self._binners[device_id] = CudaBinner(device_id, self._budget.threads)
        return self._binners[device_id]


def _cells(block: Block, index: int) -> np.ndarray:
    return host_columns(block.values, block.positions[index : index + 1])[:, 0]


def _codes(cells: np.ndarray) -> np.ndarray:
    """Truncated, as in LightGBM."""
    return np.fmax(cells, -1).astype(np.int64)


def check_same_rows(first: Reading, second: Reading, roles: ColumnRoles) -> None:
    differing = np.flatnonzero(first.summary.checksum != second.summary.checksum)
    digests = [{name: digest.digest() for name, digest in reading.digests.items()} for reading in (first, second)]
    if first.rows != second.rows:
        raise changed_input(f"{first.rows:,} rows, then {second.rows:,}")
    if len(differing):
        raise changed_input(f"other values in {roles.names[roles.features[differing[0]]]!r}")
    if digests[0] != digests[1]:
        raise changed_input("other labels or weights")


def changed_input(difference: str) -> InputError:
    return InputError(
        f"the data changed between the two passes of binning ({difference}); files must stay as they are, "
        "and a batch function must return a fresh iterator of the same rows in the same order each time"
    )
