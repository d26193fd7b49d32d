"""Makes a `Source` of a `FeatureMatrix`. Its one part has all the rows, so binning never turns rows into columns."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.added_columns import HELD_BYTES_PER_CELL, AddedTable, with_columns
from oocgbm.readers.annotations import AskedColumns
from oocgbm.readers.by_feature.matrix import FeatureMatrix
from oocgbm.readers.by_feature.spool import Spool
from oocgbm.readers.packed_genotypes import PackedGenotypes
from oocgbm.readers.source import Batch, Part, Piece, ReadLimits, ReadRules, Schema, Source, reading_file
from oocgbm.readers.typed.arrow_table import ArrowTable
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.numpy_vectors import arrow_vector
from oocgbm.readers.typed.part import TypedPart
from oocgbm.readers.typed.table import row_ranges, rows_to_copy
from oocgbm.readers.values.arrow_columns import as_names
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_storage.locations import Location, current_stamp

# A larger batch is no faster, since it only touches fresh pages.
_USEFUL_BATCH_BYTES, _USEFUL_BYTES_PER_THREAD = 16 << 20, 8 << 20
# A thread reads this many genotypes at a time. With fewer, the threads wait for the GIL.
_READ_CELLS = 1 << 24
# Beside its codes, a packed column takes about this much memory for its counts and bins.
_BYTES_BESIDE_A_COLUMN = 256


def source_of(
    matrix: FeatureMatrix, schema: Schema, paths: Sequence[Location], place: Callable[[int], str], params: Params
) -> Source:
    """Return the table `matrix`, which is read from `paths`. `place(row)` names a row in messages."""
    part = _AllRows(matrix, place, paths[0], params)
    stamps = list(map(_stamp, paths))

    def parts() -> Generator[Part, None, None]:
        for path, stamp in zip(paths, stamps, strict=True):
            if _stamp(path) != stamp:
                raise InputError(f"{path} changed while it was being read; files must stay as they are")
        yield part

    packed = matrix.width * matrix.is_packed
    return Source(
        schema,
        parts,
        matrix.rows,
        is_files=True,
        may_change=False,
        paths=tuple(paths),
        packed_columns=packed,
        held_bytes=matrix.held_bytes,
    )


def with_annotations(
    source: Source, annotations: Mapping[str, pa.Array], asked: AskedColumns, id_name: str, label: str | None
) -> Source:
    """Return `source`, which is from `source_of`, with those of its rows' `annotations` that are asked for."""
    schema = source.schema
    chosen, roles = asked.choose(list(annotations), id_name, label, schema.width)
    source = dataclasses.replace(source, schema=dataclasses.replace(schema, own_roles=roles))
    if not chosen:
        return source
    for name in [name for name in chosen if name in (schema.names or ())][:1]:
        raise InputError(f"{schema.origin}: more than one column is named {quote(name)}")
    columns = pa.table({name: annotations[name] for name in chosen})
    table = ArrowTable(columns, schema.origin, Opening(columns.nbytes))
    part = TypedPart(table, 0, table.rows, table.layout.schema.kinds, schema.origin)
    added = AddedTable([Piece(lambda _: (each for each in [part]), table.rows, 0)], np.arange(len(chosen)))
    held = source.held_bytes + columns.nbytes + HELD_BYTES_PER_CELL * table.rows * len(chosen)
    return dataclasses.replace(with_columns(source, added, table.layout.schema), held_bytes=held)


def _stamp(path: Location) -> object:
    with reading_file(path):
        return current_stamp(path)


@dataclasses.dataclass(frozen=True, eq=False)
class _AllRows(Part):
    matrix: FeatureMatrix
    place: Callable[[int], str]
    path: Location
    params: Params

    @property
    def rows(self) -> int:
        return self.matrix.rows

    def best_columns(self, limits: ReadLimits) -> int:
        useful = max(_USEFUL_BATCH_BYTES, _USEFUL_BYTES_PER_THREAD * limits.threads)
        if self.matrix.is_packed:
            return max(1, min(limits.memory // 4, useful) // (self.rows // 4 + _BYTES_BESIDE_A_COLUMN))
        return max(1, min(limits.memory // 8, 4 * useful) // (8 * self.rows + _BYTES_BESIDE_A_COLUMN))

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        wanted, positions = np.unique(np.append(columns, np.array(rules.verbatim, np.int64)), return_inverse=True)
        positions, verbatim = np.split(positions, [len(columns)])
        texts = np.flatnonzero(np.isin(columns, list(rules.as_text))).tolist()
        if rules.allows_packed and self.matrix.is_packed and len(columns) and not texts and not rules.verbatim:
            genotypes = PackedGenotypes.empty(len(wanted), self.rows, limits.threads, rules.packed_memory)
            self._read_packed(wanted, genotypes)
            yield Batch(genotypes, positions, self.place, path=self.path)
            return
        matrix, most_rows = self.matrix, rows_to_copy(limits, 8 * len(wanted))
        if len(wanted) and most_rows < self.rows and not matrix.slices_rows:
            matrix, wanted = self._spooled(wanted, limits), np.arange(len(wanted))
        for start, stop in row_ranges(0, self.rows, most_rows):
            values = matrix.read(wanted, start, stop) if len(wanted) else np.empty((0, stop - start))
            unconverted = [arrow_vector(values[position].copy()) for position in verbatim]
            named = {index: as_names(arrow_vector(values[positions[index]]), rules.missing) for index in texts}
            for index, (codes, _) in named.items():
                values[positions[index]] = codes
            yield Batch(
                values.T,
                positions,
                functools.partial(_place_from, self.place, start),
                dictionaries={index: names for index, (_, names) in named.items()},
                verbatim=unconverted,
                path=self.path,
            )

    def _spooled(self, columns: np.ndarray, limits: ReadLimits) -> FeatureMatrix:
        """Return a copy of `columns` in a scratch file, so that each is decoded once and not for every batch."""
        spool = Spool(self.rows, scratch_folder(self.params))
        for first, last in row_ranges(0, len(columns), rows_to_copy(limits, 8 * self.rows)):
            spool.add(self.matrix.read(columns[first:last], 0, self.rows))
        return spool.finish()

    def _read_packed(self, columns: np.ndarray, genotypes: PackedGenotypes) -> None:
        def read_range(start: int, stop: int) -> None:
            for first, last in row_ranges(start, stop, _READ_CELLS // self.rows):
                genotypes.put(first, self.matrix.read_codes(columns[first:last]))

        run_ranges(genotypes.threads, len(columns), self.rows // 16, read_range)


def _place_from(place: Callable[[int], str], start: int, row: int) -> str:
    return place(start + row)
