"""The tasks of binning, which run wherever there is a worker. Each leaves its result in the journal.

A task whose record is there has nothing to do: an earlier run did it, or a worker that died before it could say so.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from oocgbm.binning.edges.sample import RowPicker, Sample
from oocgbm.binning.passes.first_pass import Values, count_rows, survey
from oocgbm.binning.passes.reading import Reading, Scanner, Stretch
from oocgbm.binning.passes.second_pass import Packing
from oocgbm.readers.source import Piece
from oocgbm.runtime.calls import Advance
from oocgbm_storage import FeatureTable
from oocgbm_storage.bin_writer import BinFiles, BinWriter, join_fragments
from oocgbm_storage.journal import Journal


@dataclasses.dataclass(frozen=True)
class FirstPass:
    scanner: Scanner
    journal: Journal
    counts_bytes: bool
    picker: RowPicker | None = None  # None where the bins are known already


class SecondPass:
    def __init__(self, scanner: Scanner, files: BinFiles, table: FeatureTable | None = None) -> None:
        self.files = files
        self.packing = Packing(scanner, files.read_features() if table is None else table)

    def __reduce__(self) -> tuple[Any, ...]:
        """The edges of a wide table are hundreds of megabytes, which workers read from the store."""
        return SecondPass, (self.packing.scanner, self.files)


def count_piece(work: FirstPass, advance: Advance, name: str, piece: Piece, computed: Any = None) -> None:
    if not work.journal.has(name):
        rows = count_rows(work.scanner, Stretch(piece.parts(computed), 0, advance, work.counts_bytes))
        work.journal.save(name, {"rows": rows})


def survey_piece(
    work: FirstPass, advance: Advance, name: str, values_name: str, piece: Piece, first_row: int, computed: Any = None
) -> None:
    """The sample and the counts have a record of their own, which is not needed for long."""
    journal = work.journal
    if journal.has(name) and (work.picker is None or journal.has(values_name)):
        return
    log, spill = journal.new_file("rows"), journal.new_file("sample")
    stretch = Stretch(piece.parts(computed), first_row, advance, work.counts_bytes)
    if work.picker is None:
        reading = survey(work.scanner, stretch, None, journal, log)
    else:
        with contextlib.closing(Sample(work.picker, 0, journal.folder.path_to_write(spill), is_named=True)) as sample:
            values = Values(work.scanner, sample)
            reading = survey(work.scanner, stretch, values, journal, log)
            record = {"file": spill, "sample": sample.to_record(), "counts": values.counts.to_record()}
        journal.save(values_name, record, [spill] if record["sample"] else [])
    journal.save(name, {"log": log, **reading.to_record()}, [log])


def pack_piece(
    work: SecondPass, advance: Advance, name: str, survey_name: str, piece: Piece, rows: range, computed: Any = None
) -> None:
    journal = work.files.journal
    if not journal.has(name):
        first_pass = Reading.from_record(journal.load(survey_name))
        with BinWriter(work.files, rows, work.packing.scanner.budget.threads) as writer:
            work.packing.pack(Stretch(piece.parts(computed), rows.start, advance), first_pass, writer.write_bins)
            sections = zip(work.files.sections(rows), writer.finish(), strict=True)
            journal.save(name, {str(section.start): checksums for section, checksums in sections})


def join_tiles(
    work: SecondPass, advance: Advance, name: str, fragments: Sequence[tuple[range, str]], groups: range
) -> None:
    """`fragments` are the rows of each, and the name of the record that has its checksums."""
    journal = work.files.journal
    if not journal.has(name):
        checked = [(rows, journal.load(owner)[str(rows.start)][0, groups]) for rows, owner in fragments]
        memory = work.packing.scanner.budget.staging(on_gpu=False)
        journal.save(name, {"checksums": join_fragments(work.files, checked, groups, memory)})
