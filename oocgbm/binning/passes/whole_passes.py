"""Runs the two passes of binning over a whole source, in this process and in one go."""

from oocgbm.binning.budget import PlanBudget
from oocgbm.binning.passes.feature_values import FeatureValues
from oocgbm.binning.passes.first_pass import run_first_pass
from oocgbm.binning.passes.reading import PassResult, PassSettings, PieceReader
from oocgbm.binning.passes.second_pass import SecondPass
from oocgbm.readers.source import Source
from oocgbm.runtime.progress import task
from oocgbm_storage import FeatureTable, StoreWriter
from oocgbm_storage.journal import Journal
from oocgbm_storage.locations import Location


class WholePasses:
    """Runs binning's two passes without pieces, for a source that is small or that only this process can read."""

    def __init__(self, source: Source, journal: Journal) -> None:
        self.rows = source.rows  # with the skipped ones; None if only reading tells
        self._source, self._journal = source, journal

    def first_pass(
        self, settings: PassSettings, plan: PlanBudget, values: FeatureValues | None
    ) -> tuple[PassResult, list[Location]]:
        """Adds the sample and category counts to `values`. Returns the result and the `RowLog` files. May be rerun."""
        source, log_name = self._source, self._journal.new_file("rows")
        if values is not None and not settings.may_skip:
            values.sample.picker.extend(source.rows or 0)
        in_bytes = source.text_bytes is not None
        with task("Reading", source.text_bytes if in_bytes else source.rows, "bytes" if in_bytes else "rows") as bar:
            reader = PieceReader(settings, source.parts(), 0, bar.advance, in_bytes)
            self._first = run_first_pass(reader, values, self._journal, log_name)
        return self._first, [self._journal.path_of(log_name)]

    def second_pass(
        self, settings: PassSettings, plan: PlanBudget, features: FeatureTable, writer: StoreWriter
    ) -> None:
        """Writes the bins of the rows that the latest first pass saw."""
        with task("Binning", self._first.rows, "rows") as bar:
            reader = PieceReader(settings, self._source.parts(), 0, bar.advance)
            SecondPass(settings, writer.bins.files, writer.feature_files, features).run(
                reader, self._first, writer.bins
            )
