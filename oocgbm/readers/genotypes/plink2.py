"""PLINK 2's binary genotypes and dosages: a .pgen file, which pgenlib reads, with a .pvar and a .psam file."""

import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.by_feature.matrix import FeatureMatrix
from oocgbm.readers.genotypes.genotype_file import GenotypeFile, find_companion
from oocgbm.readers.genotypes.plink1 import read_variant_fields
from oocgbm.readers.genotypes.plink_columns import ID
from oocgbm.readers.genotypes.samples import default_label, read_samples
from oocgbm.readers.genotypes.variants import Variants
from oocgbm.readers.libraries import library_for, reading_as
from oocgbm.readers.packed_genotypes import pack_values
from oocgbm.readers.scratch_file import LocalCopy
from oocgbm.readers.source import reading_file
from oocgbm.readers.sparse_rows import starts_of
from oocgbm.readers.typed.table import row_ranges
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage.locations import Location

_HEADER_BYTES, _BLOCK_VARIANTS = 12, 1 << 16
_FIXED_CALLS, _INDEXED = 0x02, (0x10, 0x11)
_DOSAGE_BITS = 0x60
_MISSING = -9
_UNPACKED_CELLS = 1 << 20


class _Header(NamedTuple):
    variants: int
    samples: int
    may_have_dosages: bool = True
    least_size: int = 0


def open_pgen(path: Location, params: Params) -> GenotypeFile:
    pgenlib = library_for(path, "pgenlib", "genotypes")
    pvar, psam = (
        find_companion(path, [".pvar", ".pvar.zst", ".bim"], "variants"),
        find_companion(path, [".psam", ".fam"], "samples"),
    )
    fields, samples = read_variant_fields(pvar, params.encoding), read_samples(psam, params.encoding)
    with reading_file(path), path.open("rb") as file:
        header, size = _read_header(file, path), path.stat().st_size
    if size < header.least_size:
        raise InputError(f"{path} is truncated: it has {size:,} bytes, but its header calls for {header.least_size:,}")
    for listing, count, expected in (
        (pvar, len(fields["ID"]), header.variants),
        (psam, len(samples[ID]), header.samples),
    ):
        if count != expected:
            raise InputError(f"{listing} has the wrong length: it lists {count:,}, but {path.name} holds {expected:,}")
    alts = pc.split_pattern(fields["ALT"], ",")
    records, alt_counts = pc.list_parent_indices(alts), np.asarray(pc.list_value_length(alts))
    ids, others, *place = (fields[name].take(records) for name in ("ID", "REF", "CHROM", "POS"))
    copy = LocalCopy(path, scratch_folder(params))
    with reading_as(path, ".pgen"):
        offsets = starts_of(alt_counts + 1).astype(np.uintp) if alt_counts.max() > 1 else None
        reader = pgenlib.PgenReader(copy.name.encode(errors="surrogateescape"), allele_idx_offsets=offsets)
    matrix = _PgenMatrix(reader, copy, path, header, alt_counts)
    return GenotypeFile(matrix, Variants.of(ids, alts.flatten(), others, *place), samples, default_label(samples))


def _read_header(file: BinaryIO, path: Location) -> _Header:
    """Read what pgenlib does not tell: whether any variant has dosages, and where the last one ends."""

    def read(size: int) -> bytes:
        if len(content := file.read(size)) < size:
            raise InputError(f"{path} is truncated: it ends within its header")
        return content

    start = read(_HEADER_BYTES)
    if not start.startswith(b"\x6c\x1b"):
        raise InputError(f"{path} is not a PLINK .pgen file: it does not start as such a file does")
    mode, control, header = start[2], start[11], _Header(*np.frombuffer(start, "<u4", 2, 3).tolist())
    if mode == _FIXED_CALLS:
        return header._replace(
            may_have_dosages=False, least_size=len(start) + header.variants * -(-header.samples // 4)
        )
    if mode not in _INDEXED or control & 8:
        return header
    has_wide_types, length_bytes, has_dosages, end = control & 4, (control & 3) + 1, False, 0
    blocks = range(0, header.variants, _BLOCK_VARIANTS)
    for first, offset in zip(blocks, np.frombuffer(read(8 * len(blocks)), "<u8").tolist(), strict=True):
        count = min(_BLOCK_VARIANTS, header.variants - first)
        types = np.frombuffer(read(count if has_wide_types else -(-count // 2)), np.uint8)
        lengths = np.frombuffer(read(count * length_bytes), np.uint8).reshape(count, -1) @ 256 ** np.arange(
            length_bytes
        )
        has_dosages, end = (
            has_dosages or bool(has_wide_types and (types & _DOSAGE_BITS).any()),
            offset + int(lengths.sum()),
        )
        # The numbers of alleles follow, and a flag for each variant whose REF is only provisional.
        read(count * (control >> 4 & 3) + -(-count // 8) * (control >> 6 == 3))
    return header._replace(may_have_dosages=has_dosages, least_size=end)


class _PgenMatrix(FeatureMatrix):
    """A column for each ALT allele. `alt_counts` says how many of those each variant has."""

    slices_rows = False

    def __init__(self, reader: Any, copy: LocalCopy, path: Location, header: _Header, alt_counts: np.ndarray) -> None:
        self._reader, self._copy, self._path, self._lock = reader, copy, path, threading.Lock()
        self._first_columns = starts_of(alt_counts)
        self.rows, self.width, self.is_packed = header.samples, int(alt_counts.sum()), not header.may_have_dosages

    def read(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        out, calls = np.empty((len(columns), stop - start), np.float32), np.empty(self.rows, np.int8)
        dosages = np.empty(self.rows, np.float32)
        with self._lock, reading_as(self._path, ".pgen"):
            for line, (record, allele, alts) in zip(out, self._places(columns), strict=True):
                # pgenlib has no dosages for a variant of several ALT alleles.
                if is_calls := self.is_packed or alts > 1:
                    self._reader.read(record, calls, allele)
                else:
                    self._reader.read_dosages(record, dosages)
                line[:] = (calls if is_calls else dosages)[start:stop]
        out[out == _MISSING] = np.nan
        return out

    def read_codes(self, columns: np.ndarray) -> np.ndarray:
        codes = np.empty((len(columns), -(-self.rows // 4)), np.uint8)
        for start, stop in row_ranges(0, len(columns), _UNPACKED_CELLS // self.rows):
            calls = np.empty((stop - start, self.rows), np.int8)
            with self._lock, reading_as(self._path, ".pgen"):
                for line, (record, allele, _) in zip(calls, self._places(columns[start:stop]), strict=True):
                    self._reader.read(record, line, allele)
            packed = pack_values(calls, _MISSING)
            assert packed is not None
            codes[start:stop] = packed
        return codes

    def _places(self, columns: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """Yield each column's variant, the number of its allele, and how many ALT alleles the variant has."""
        records = self._first_columns.searchsorted(columns, "right") - 1
        firsts, stops = self._first_columns[records], self._first_columns[records + 1]
        return zip(records.tolist(), (columns - firsts + 1).tolist(), (stops - firsts).tolist(), strict=True)
