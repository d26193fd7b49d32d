"""BGEN's genotype probabilities, which the library bgen turns into dosages, and Oxford's .sample file."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.by_feature.matrix import FeatureMatrix
from oocgbm.readers.genotypes.genotype_file import GenotypeFile, find_companion
from oocgbm.readers.genotypes.plink_columns import ID
from oocgbm.readers.genotypes.samples import Samples, samples_named
from oocgbm.readers.genotypes.variants import Variants, as_strings, joined_by
from oocgbm.readers.libraries import library_for, reading_as
from oocgbm.readers.scratch_file import LocalCopy
from oocgbm.readers.source import check_width
from oocgbm.readers.text.field_lines import read_fields
from oocgbm.readers.typed.table import row_ranges
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location
from oocgbm_storage.names import RUN_LENGTH

# The library keeps an object for each variant of a file that has no index.
_BYTES_PER_VARIANT = 600
_SAMPLE_NAMES = {"ID": ID, "ID_1": "FID", "ID_2": ID, "SEX": "SEX"}


def open_bgen(path: Location, params: Params) -> GenotypeFile:
    bgen, copy, lists = library_for(path, "bgen", "genotypes"), LocalCopy(path, scratch_folder(params)), []
    with reading_as(path, "BGEN"):
        reader = bgen.BgenReader(copy.name, delay_parsing=True)
        header, end = reader.header, 0
        check_width(str(path), header.nvariants)
        with task("Listing variants", header.nvariants, "features") as bar:
            for start, stop in row_ranges(0, header.nvariants, RUN_LENGTH):
                fields = []
                for variant in map(reader.__getitem__, range(start, stop)):
                    fields.append(_fields_of(variant, path))
                    end = max(end, variant.next_variant_offset)
                lists.append(Variants.of(*zip(*fields, strict=True)))
                bar.advance(stop - start)
        own_ids = reader.samples if header.has_sample_ids else []
    if not lists:
        raise InputError(f"{path} has no variants")
    if (size := path.stat().st_size) < end:
        raise InputError(f"{path} is truncated: it has {size:,} bytes, but its last variant ends at {end:,}")
    samples, label = samples_named(own_ids), None
    if not own_ids or path.with_suffix(".sample").is_file():
        samples, label = _read_sample_file(listing := find_companion(path, [".sample"], "samples"), params.encoding)
        if (count := len(samples[ID])) != header.nsamples:
            raise InputError(
                f"{listing} has the wrong length: it lists {count:,}, but {path.name} holds {header.nsamples:,}"
            )
        _check_order(samples, listing, as_strings(own_ids), path)
    return GenotypeFile(_BgenMatrix(reader, copy, path), Variants.join(lists), samples, label)


def _check_order(samples: Samples, listing: Location, own_ids: pa.Array, path: Location) -> None:
    """Refuse a .sample file that has the BGEN file's `own_ids` in another order. It may give the samples new ids."""
    spellings = [samples[ID]]
    if "FID" in samples:
        spellings += [samples["FID"], joined_by("_", samples["FID"], samples[ID])]
    if any(ids.equals(own_ids) for ids in spellings):
        return
    for ids in [ids for ids in spellings if ids.sort().equals(own_ids.sort())][:1]:
        row = pc.index(pc.equal(ids, own_ids), False).as_py()
        raise InputError(
            f"{listing} lists the samples in another order than {path.name}: number {row + 1:,} is "
            f"{quote(ids[row].as_py())}, and not {quote(own_ids[row].as_py())}; put it back in order, or remove it and "
            "add its columns with join="
        )


def _fields_of(variant: Any, path: Location) -> tuple[str, ...]:
    """Return the arguments of `Variants.of` for one variant, whose second allele is counted."""
    if len(alleles := variant.alleles) != 2:
        raise InputError(
            f"{path}, {variant.chrom}:{variant.pos} has {len(alleles)} alleles, but only variants of two are read "
            "from BGEN; split it or drop it"
        )
    name = next((name for name in (variant.rsid, variant.varid) if name not in ("", ".")), ".")
    return name, alleles[1], alleles[0], variant.chrom, str(variant.pos)


def _read_sample_file(path: Location, encoding: str | None) -> tuple[Samples, str | None]:
    """Return the samples, and the name of their phenotype if they have exactly one. The second line gives types."""
    samples, phenotypes = {}, []
    for column in read_fields(path, encoding, lambda count: list(map(str, range(count))), is_even=True).values():
        if len(column) < 2:
            raise InputError(f"{path} is not a .sample file: it lacks the line of types")
        (name, kind), texts = column[:2].to_pylist(), column[2:]
        name = _SAMPLE_NAMES.get(name.upper(), name)
        numbers, is_word = numbers_of(texts)
        is_text = name in ("FID", ID) or is_word.any()
        samples[name] = texts if is_text else pa.array(numbers, mask=np.isnan(numbers))
        phenotypes += [name] * (kind in ("P", "B") and samples[name].null_count < len(texts))
    if ID not in samples:
        raise InputError(f"{path} has no column ID_2 or ID")
    return samples, phenotypes[0] if len(phenotypes) == 1 else None


class _BgenMatrix(FeatureMatrix):
    slices_rows = False

    def __init__(self, reader: Any, copy: LocalCopy, path: Location) -> None:
        self._reader, self._copy, self._path = reader, copy, path
        self.rows, self.width = reader.header.nsamples, reader.header.nvariants
        self.held_bytes = _BYTES_PER_VARIANT * self.width

    def read(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        out = np.empty((len(columns), stop - start), np.float32)
        with reading_as(self._path, "BGEN"):
            for line, column in zip(out, columns.tolist(), strict=True):
                variant = self._reader[column]
                line[:] = variant.alt_dosage[start:stop]
                # A haploid sample counts double, as in PLINK.
                line[variant.ploidy[start:stop] == 1] *= 2
        return out
