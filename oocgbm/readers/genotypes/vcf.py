"""VCF and BCF, which cyvcf2 reads. They have no index of their variants' ids, so they are read once, into a spool."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.variant_record import UNKNOWN_ALLELE
from oocgbm.params import Params
from oocgbm.readers.by_feature.spool import Spool
from oocgbm.readers.genotypes.genotype_file import GenotypeFile
from oocgbm.readers.genotypes.samples import samples_named
from oocgbm.readers.genotypes.variants import Variants
from oocgbm.readers.libraries import library_for, reading_as
from oocgbm.readers.scratch_file import LocalCopy
from oocgbm.readers.source import check_width, reading_file
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage.locations import Location

_BATCH_CELLS, _MOST_BATCH_VARIANTS = 1 << 20, 1 << 14
# htslib's allele numbers for a missing allele, and for the second allele of a haploid sample.
_NO_CALL, _NO_ALLELE = -1, -2
_NO_DOSAGES = np.empty(0, np.float32)
_BGZF_START, _BGZF_MARK = b"\x1f\x8b\x08\x04", b"BC\x02\x00"
_BGZF_END = _BGZF_START + b"\0\0\0\0\0\xff\x06\0" + _BGZF_MARK + b"\x1b\0\x03\0" + bytes(8)


def open_vcf(path: Location, params: Params) -> GenotypeFile:
    cyvcf2, folder = library_for(path, "cyvcf2", "genotypes"), scratch_folder(params)
    _check_end(path)
    copy = LocalCopy(path, folder)
    with reading_as(path, "VCF or BCF"):
        file = cyvcf2.VCF(copy.name)
    try:
        if not (samples := file.samples):
            raise InputError(f"{path} has no samples")
        spool, lists = Spool(len(samples), folder), []
        with task("Reading variants", None, "features") as bar:
            for fields, values in _batches(file, path, len(samples)):
                spool.add(values)
                lists.append(Variants.of(*zip(*fields, strict=True)))
                bar.advance(len(values))
                check_width(str(path), bar.completed)
    finally:
        file.close()
    return GenotypeFile(spool.finish(), Variants.join(lists), samples_named(samples), None)


def _check_end(path: Location) -> None:
    """Refuse a file that was cut off between two blocks of bgzip, or within a line of plain text. htslib only warns."""
    with reading_file(path), path.open("rb") as file:
        start = file.read(16)
        file.seek(max(path.stat().st_size - len(_BGZF_END), 0))
        end = file.read()
    if start.startswith(_BGZF_START) and start.endswith(_BGZF_MARK) and end != _BGZF_END:
        raise InputError(f"{path} is truncated: it lacks the block with which bgzip ends a file")
    if start.startswith(b"#") and not end.endswith(b"\n"):
        raise InputError(f"{path} is truncated: its last line has no line end")


def _batches(file: Any, path: Location, samples: int) -> Iterator[tuple[list[tuple[str, ...]], np.ndarray]]:
    """Yield the arguments of `Variants.of` for each of some columns, and their values [columns, samples]."""
    values = np.empty((min(max(_BATCH_CELLS // samples, 1), _MOST_BATCH_VARIANTS), samples), np.float32)
    fields: list[tuple[str, ...]] = []
    place, has_values = "at its first variant", False
    while True:
        with reading_as(f"{path}, which may be truncated or damaged {place},", "VCF or BCF"):
            if (record := next(file, None)) is None:
                break
            formats = record.FORMAT
            calls = record.genotype.array() if "GT" in formats else np.full((samples, 3), _NO_CALL, np.int16)
            dosages = record.format("DS") if "DS" in formats else None
        has_values = has_values or "GT" in formats or dosages is not None
        place, alts = f"after {record.CHROM}:{record.POS}", record.ALT or [UNKNOWN_ALLELE]
        if calls.shape[1] > 3:
            raise InputError(f"{path}, {record.CHROM}:{record.POS}: a sample has over two alleles, which is not read")
        if dosages is not None and (dosages.dtype.kind != "f" or dosages.shape[1] != len(alts)):
            raise InputError(
                f"{path}, {record.CHROM}:{record.POS}: DS must be a Float with a value for each ALT allele"
            )
        for index, alt in enumerate(alts):
            _count_copies(
                calls, index + 1, _NO_DOSAGES if dosages is None else dosages[:, index].copy(), values[len(fields)]
            )
            fields.append((record.ID or ".", alt, record.REF, record.CHROM, str(record.POS)))
            if len(fields) == len(values):
                yield fields, values
                fields = []
    if not has_values:
        raise InputError(f"{path} has no variants with calls (GT) or dosages (DS); likelihoods are not read")
    if fields:
        yield fields, values[: len(fields)]


@compiled
def _count_copies(calls: np.ndarray, allele: int, dosages: np.ndarray, out: np.ndarray) -> None:
    """Write each sample's dosage, or else its copies of `allele`. A haploid sample counts double, as in PLINK.

    A line of `calls` has the sample's one or two alleles, and then whether they are phased.
    """
    for row in range(len(out)):
        first = calls[row, 0]
        is_haploid = calls.shape[1] == 2 or calls[row, 1] == _NO_ALLELE
        second = first if is_haploid else calls[row, 1]
        if len(dosages) and dosages[row] == dosages[row]:
            out[row] = dosages[row] * (2 if is_haploid and first >= 0 else 1)
        elif first < 0 or second < 0:
            out[row] = np.nan
        else:
            out[row] = (first == allele) + (second == allele)
