"""One reading of a source, with its labels and weights checked. Both passes of binning are made of this."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import xxhash

from oocgbm.errors import InputError
from oocgbm.ingest.budget import Budget
from oocgbm.ingest.columns import ColumnRoles
from oocgbm.ingest.source import Block, Part, Source, host_columns, is_on_gpu
from oocgbm.ingest.tables import checked_row_column
from oocgbm.progress import Task
from oocgbm_kernels.binning import Binner, ColumnSummary
from oocgbm_kernels.cpu.binning import CpuBinner

_ROW_COLUMNS = ("label", "weight")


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
            for block in part.blocks(np.concatenate([self.roles.columns[run], others]), self._budget.reading):
                row_columns = self._take_row_columns(block, row, reading) if number == 0 else {}
                binner, positions = self._binner(block.values), block.positions[: len(run)]
                if summarize:
                    reading.summary.add(binner.summarize(block.values, positions, row), run)
                take(Cells(block.values, positions, row, number, part.rows, binner, row_columns))
                share = block.rows * (number + 1) // len(runs) - block.rows * number // len(runs)
                bar.advance(block.text_bytes if bar.unit == "bytes" else share)
                row += block.rows
            reading.rows = row

    def _take_row_columns(self, block: Block, first_row: int, reading: Reading) -> dict[str, np.ndarray]:
        vectors = {"label": block.label, "weight": block.weight}
        for index, name in enumerate(self._row_columns, len(block.positions) - len(self._row_columns)):
            if vectors[name] is not None:
                raise InputError(f"the {name} is given twice: beside the batch, and as {name}_column")
            vectors[name] = host_columns(block.values, block.positions[index : index + 1])[:, 0]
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
