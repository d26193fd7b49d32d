"""The tasks of binning in pieces, which run on any thread or worker. Each saves its result in the journal as `name`.

A task whose record exists has nothing to do: an earlier run did the work, or a worker that died before it could say so.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from oocgbm.binning.edges.sample import RowPicker, Sample
from oocgbm.binning.passes.first_pass import FeatureValues, count_rows, run_first_pass
from oocgbm.binning.passes.reading import PassResult, PassSettings, PieceReader
from oocgbm.binning.passes.second_pass import SecondPass
from oocgbm.readers.source import Piece
from oocgbm.runtime.calls import Advance
from oocgbm_storage import FeatureTable
from oocgbm_storage.bin_writer import BinFiles, BinWriter, join_fragments
from oocgbm_storage.journal import Journal


@dataclasses.dataclass(frozen=True)
class FirstPassWork:
    """What all the tasks of the first pass share."""

    settings: PassSettings
    journal: Journal
    counts_bytes: bool
    picker: RowPicker | None = None  # None where the bins are known already


class SecondPassWork:
    """What all the tasks of the second pass share."""

    def __init__(self, settings: PassSettings, files: BinFiles, table: FeatureTable | None = None) -> None:
        self.settings, self.files = settings, files
        self.second_pass = SecondPass(settings.roles, files.read_features() if table is None else table)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the feature table, which can be hundreds of megabytes. Workers read it from the store."""
        return SecondPassWork, (self.settings, self.files)


def count_piece(work: FirstPassWork, advance: Advance, name: str, piece: Piece, computed: Any = None) -> None:
    """Counts the rows of a piece that are not skipped."""
    if not work.journal.has(name):
        rows = count_rows(PieceReader(work.settings, piece.parts(computed), 0, advance, work.counts_bytes))
        work.journal.save(name, {"rows": rows})


def read_piece(
    work: FirstPassWork, advance: Advance, name: str, values_name: str, piece: Piece, start: int, computed: Any = None
) -> None:
    """Runs the first pass over a piece from row `start`. Its sample and counts are saved as `values_name`."""
    journal = work.journal
    if journal.has(name) and (work.picker is None or journal.has(values_name)):
        return
    log, spill = journal.new_file("rows"), journal.new_file("sample")
    reader = PieceReader(work.settings, piece.parts(computed), start, advance, work.counts_bytes)
    if work.picker is None:
        result = run_first_pass(reader, None, journal, log)
    else:
        with contextlib.closing(Sample(work.picker, 0, journal.folder.path_to_write(spill), is_named=True)) as sample:
            values = FeatureValues(work.settings, sample)
            result = run_first_pass(reader, values, journal, log)
            record = {"file": spill, "sample": sample.to_record(), "counts": values.counts.to_record()}
        journal.save(values_name, record, [spill] if record["sample"] else [])
    journal.save(name, {"log": log, **result.to_record()}, [log])


def pack_piece(
    work: SecondPassWork, advance: Advance, name: str, rows_name: str, piece: Piece, rows: range, computed: Any = None
) -> None:
    """Runs the second pass over a piece, whose first pass is saved as `rows_name`. Saves its tiles' checksums."""
    journal = work.files.journal
    if not journal.has(name):
        first = PassResult.from_record(journal.load(rows_name))
        with BinWriter(work.files, rows, work.settings.budget.threads) as writer:
            reader = PieceReader(work.settings, piece.parts(computed), rows.start, advance)
            work.second_pass.run(reader, first, writer.write_bins)
            sections = zip(work.files.sections(rows), writer.finish(), strict=True)
            journal.save(name, {str(section.start): checksums for section, checksums in sections})


def join_tiles(
    work: SecondPassWork, advance: Advance, name: str, fragments: Sequence[tuple[range, str]], groups: range
) -> None:
    """Joins a block's tiles from its `fragments`, each given as its rows and the record with its checksums."""
    journal = work.files.journal
    if not journal.has(name):
        checked = [(rows, journal.load(owner)[str(rows.start)][0, groups]) for rows, owner in fragments]
        memory = work.settings.budget.staging(on_gpu=False)
        journal.save(name, {"checksums": join_fragments(work.files, checked, groups, memory)})
