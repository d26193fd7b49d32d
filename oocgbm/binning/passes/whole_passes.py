"""The two passes of binning over a whole source, in this process and in one go."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Protocol

from oocgbm.binning.budget import Budget
from oocgbm.binning.passes.first_pass import Values, survey
from oocgbm.binning.passes.reading import Reading, Scanner, Stretch
from oocgbm.binning.passes.second_pass import Packing
from oocgbm.readers.source import Source
from oocgbm.runtime.progress import task
from oocgbm_storage import FeatureTable, StoreWriter
from oocgbm_storage.journal import Journal

# Gives the budget of a process with so much memory.
Plan = Callable[[int], Budget]


class StartOver(Exception):
    """The survey is to be called again, with fresh values."""


@dataclasses.dataclass(frozen=True)
class Surveyed:
    reading: Reading
    logs: Sequence[str | os.PathLike[str]]  # the row logs, in order


class Passes(Protocol):
    @property
    def rows(self) -> int | None:
        """Skipped ones included, if that is known before the first pass."""

    def survey(self, scanner: Scanner, plan: Plan, values: Values | None) -> Surveyed:
        """Fills `values`. It may be called again, with other roles."""

    def pack(self, scanner: Scanner, plan: Plan, features: FeatureTable, writer: StoreWriter) -> None:
        """Writes the bins of the rows that the last survey saw."""


class WholePasses:
    """For a source that only this process can read, or that is too small to be worth cutting."""

    def __init__(self, source: Source, journal: Journal) -> None:
        self.rows = source.rows
        self._source, self._journal = source, journal

    def survey(self, scanner: Scanner, plan: Plan, values: Values | None) -> Surveyed:
        source, log = self._source, self._journal.new_file("rows")
        if values is not None and not scanner.may_skip:
            values.sample.picker.extend(source.rows or 0)
        in_bytes = source.text_bytes is not None
        with task("Reading", source.text_bytes if in_bytes else source.rows, "bytes" if in_bytes else "rows") as bar:
            self._reading = survey(
                scanner, Stretch(source.parts(), 0, bar.advance, in_bytes), values, self._journal, log
            )
        return Surveyed(self._reading, [self._journal.path_of(log)])

    def pack(self, scanner: Scanner, plan: Plan, features: FeatureTable, writer: StoreWriter) -> None:
        with task("Binning", self._reading.rows, "rows") as bar:
            stretch = Stretch(self._source.parts(), 0, bar.advance)
            Packing(scanner, features).pack(stretch, self._reading, writer.write_bins)
