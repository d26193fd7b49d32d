"""The first pass over a piece: checks its rows, logs their row columns, draws the sample and counts the categories."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from oocgbm.binning.edges.row_picker import RowPicker
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.passes.feature_values import FeatureValues, Wanted
from oocgbm.binning.passes.reading import CutRuns, PassResult, PassSettings, PieceReader
from oocgbm.binning.passes.runs import cut_into_runs
from oocgbm.binning.rows.row_log import RowLog
from oocgbm.readers.source import Piece
from oocgbm.runtime.calls import Advance
from oocgbm_storage.journal import Journal


def run_first_pass(reader: PieceReader, values: FeatureValues | None, journal: Journal, log_name: str) -> PassResult:
    """Adds a piece's sample and category counts to `values`, if given, and its row columns to the file `log_name`."""
    cut_runs = _even_runs(reader.settings, len(reader.settings.roles.features))
    # Only the log's calls are wrapped, since an OSError from the input is no failure of the store.
    explained = journal.folder.explain("write", log_name)
    log = explained(RowLog)(journal.folder.path_to_write(log_name))
    try:
        result = reader.read(cut_runs, values.add if values else None, summarize=True, take_rows=explained(log.add))
    except BaseException:
        with contextlib.suppress(OSError):
            log.close()
        raise
    explained(log.close)()
    return result


@dataclasses.dataclass(frozen=True)
class FirstPassWork:
    """The settings that every task of the first pass (`count_piece` and `read_piece`) is given."""

    settings: PassSettings
    journal: Journal
    counts_bytes: bool
    sampling: tuple[RowPicker, Wanted] | None = None  # None where the feature table is known already


def count_piece(work: FirstPassWork, advance: Advance, name: str, piece: Piece, computed: Any = None) -> None:
    """A task that saves a piece's number of unskipped rows as `name` in the journal, the record of finished work."""
    if not work.journal.has(name):
        features = len(work.settings.roles.features) if work.settings.bad_rows == "skip" else 0
        reader = PieceReader(work.settings, piece.parts(computed), 0, advance, work.counts_bytes)
        seen = reader.read(_even_runs(work.settings, features), None, summarize=False)
        work.journal.save(name, {"rows": seen.rows})


def read_piece(
    work: FirstPassWork,
    advance: Advance,
    name: str,
    values_name: str,
    piece: Piece,
    start: int,
    sample_rows: int,
    computed: Any = None,
) -> None:
    """A task that runs the first pass over a piece, whose first row is row `start` of the store.

    It saves the `PassResult` in the journal as `name`, and the sample and category counts as `values_name`.
    `sample_rows` is the sample's size after earlier pieces. `computed` is the piece's data if dask had to compute it.
    """
    journal = work.journal
    if journal.has(name) and (work.sampling is None or journal.has(values_name)):
        return
    log, spill = journal.new_file("rows"), journal.new_file("sample")
    reader = PieceReader(work.settings, piece.parts(computed), start, advance, work.counts_bytes)
    if work.sampling is None:
        result = run_first_pass(reader, None, journal, log)
    else:
        shared, wanted = work.sampling
        shared.extend(start)
        (picker := shared.copy()).shrink(sample_rows)
        with contextlib.closing(Sample(picker, 0, journal.folder.path_to_write(spill), is_named=True)) as sample:
            values = FeatureValues(work.settings, sample, wanted)
            result = run_first_pass(reader, values, journal, log)
            record = {"file": spill, **values.to_record()}
        journal.save(values_name, record, [spill] if record["sample"] else [])
    journal.save(name, {"log": log, **result.to_record()}, [log])


def _even_runs(settings: PassSettings, features: int) -> CutRuns:
    return functools.partial(cut_into_runs, np.arange(features), is_packed=settings.is_packed)
