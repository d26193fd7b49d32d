"""PLINK 1's binary genotypes: a .bed file, with its variants in a .bim file and its samples in a .fam file."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.by_feature.matrix import PackedMatrix
from oocgbm.readers.genotypes.genotype_file import GenotypeFile, find_companion
from oocgbm.readers.genotypes.plink_columns import ID
from oocgbm.readers.genotypes.samples import default_label, read_samples
from oocgbm.readers.genotypes.variants import Variants
from oocgbm.readers.source import reading_file
from oocgbm.readers.text.field_lines import read_fields
from oocgbm_storage.locations import Location

_START, _SAMPLE_MAJOR = b"\x6c\x1b\x01", b"\x6c\x1b\x00"
_BIM_NAMES = ("CHROM", "ID", "CM", "POS", "ALT", "REF")
# The filling of this many variants' last bytes is checked. Only with enough of them can a sample not be all zeros.
_CHECKED_VARIANTS, _LEAST_TELLING_VARIANTS = 128, 64


class _BedMatrix(PackedMatrix):
    offset = len(_START)

    def __init__(self, path: Location, rows: int, width: int) -> None:
        self._path, self.rows, self.width = path, rows, width

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        with reading_file(self._path), self._path.open("rb") as file:
            yield file


def open_bed(path: Location, params: Params) -> GenotypeFile:
    with reading_file(path), path.open("rb") as file:
        start, size = file.read(len(_START)), path.stat().st_size
    if start == _SAMPLE_MAJOR:
        raise InputError(
            f"{path} is sample-major, as PLINK before 0.99 wrote it; write it again with plink --bfile ... --make-bed"
        )
    if start != _START:
        raise InputError(f"{path} is not a PLINK .bed file, or is truncated: it does not start as such a file does")
    bim, fam = find_companion(path, [".bim"], "variants"), find_companion(path, [".fam"], "samples")
    fields, samples = read_variant_fields(bim, params.encoding), read_samples(fam, params.encoding)
    variants = Variants.of(*(fields[name] for name in ("ID", "ALT", "REF", "CHROM", "POS")))
    matrix = _BedMatrix(path, len(samples[ID]), len(variants))
    _check_size(path, size - len(_START), matrix, bim, fam)
    _check_last_samples(matrix, path, fam)
    return GenotypeFile(matrix, variants, samples, default_label(samples))


def read_variant_fields(path: Location, encoding: str | None) -> dict[str, Any]:
    """Return the columns CHROM, POS, ID, REF and ALT of a .bim or .pvar file."""
    wanted = [name for name in _BIM_NAMES if name != "CM"]
    fields = read_fields(path, encoding, lambda count: wanted if count == len(wanted) else _BIM_NAMES, wanted)
    for name in [name for name in wanted if name not in fields][:1]:
        raise InputError(f"{path} has no column {name}")
    return fields


def _check_size(path: Location, size: int, matrix: _BedMatrix, bim: Location, fam: Location) -> None:
    """Refuse a .bed file whose `size`, without its first bytes, does not fit the lists. Name the likeliest cause."""
    samples, variants, column_bytes = matrix.rows, matrix.width, -(-matrix.rows // 4)
    if size == variants * column_bytes:
        return
    causes = []
    if size % column_bytes == 0:
        causes.append(f"{bim.name} has the wrong length, since the file holds {size // column_bytes:,} variants")
    if size and size % variants == 0:
        most = 4 * size // variants
        causes.append(f"{fam.name} has the wrong length, since the file holds {most - 3:,} to {most:,} samples")
    if size < variants * column_bytes:
        causes.append("the file is truncated")
    raise InputError(
        f"{path} has {size + len(_START):,} bytes, but the {variants:,} variants in {bim.name} and the {samples:,} "
        f"samples in {fam.name} need {variants * column_bytes + len(_START):,}: "
        + (", or ".join(causes) or "the three files do not belong together")
    )


def _check_last_samples(matrix: _BedMatrix, path: Location, fam: Location) -> None:
    """Refuse a .fam file that is too short or too long by so few lines that the file's size does not show it.

    Writers fill a variant's last byte up with equal bits, whereas a sample has various genotypes.
    """
    columns, length = np.unique(np.linspace(0, matrix.width - 1, _CHECKED_VARIANTS, dtype=int)), -(-matrix.rows // 4)
    last = matrix.read_bytes(columns, length - 1, length)
    used = 2 * ((matrix.rows - 1) % 4 + 1)
    if used < 8 and len(np.unique(last >> used)) > 1:
        raise InputError(f"{fam} has the wrong length: {path.name} holds more than its {matrix.rows:,} samples")
    # Zeros are two copies of the counted allele, which the sample before then has in few variants.
    is_filler = used > 2 and len(last) >= _LEAST_TELLING_VARIANTS and not (last >> used - 2).any()
    if is_filler and 2 * np.count_nonzero(last & 3) > len(last):
        raise InputError(f"{fam} has the wrong length: {path.name} holds fewer than its {matrix.rows:,} samples")
