"""The variants of a cohort, with a column for each allele that is counted, and the names of their features."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.model.loci import Loci
from oocgbm.readers.values.strings import numbers_of
from oocgbm_storage.names import Names

_LARGEST_POSITION = 2**53


@dataclasses.dataclass(frozen=True)
class Variants:
    """Arrays of large strings, with an item for each column of genotypes."""

    ids: pa.Array
    counted: pa.Array  # the allele whose copies are counted
    other: pa.Array
    loci: Loci | None = None  # A .raw file has none.

    @classmethod
    def of(cls, ids: Any, counted: Any, other: Any, chromosomes: Any, positions: Any) -> Self:
        """Return the variants with these fields, each an array or a list of strings. The id `.` stands for none.

        A variant without an id gets one such as 1:1234:A:G, which is the same whichever allele a cohort counts.
        """
        ids, counted, other, chromosomes, positions = map(as_strings, (ids, counted, other, chromosomes, positions))
        loci = _loci_of(chromosomes, positions)
        counted, other = pc.ascii_upper(counted), pc.ascii_upper(other)
        if pc.any(is_unnamed := pc.equal(ids, ".")).as_py():
            chromosomes = pc.replace_substring_regex(chromosomes, "(?i)^chr", "")
            alleles = pc.min_element_wise(counted, other), pc.max_element_wise(counted, other)
            ids = pc.if_else(is_unnamed, joined_by(":", chromosomes, positions, *alleles), ids)
        return cls(ids, counted, other, loci)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        ids, counted, other = map(pa.concat_arrays, zip(*((p.ids, p.counted, p.other) for p in parts), strict=True))
        return cls(ids, counted, other, Loci.join([part.loci for part in parts if part.loci]))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> Names:
        return as_names_list(joined_by("_", self.ids, self.counted))


def _loci_of(chromosomes: pa.Array, positions: pa.Array) -> Loci:
    """A position that is no number, or is negative, is unknown."""
    encoded, numbers = pc.dictionary_encode(chromosomes.fill_null("")), numbers_of(positions.fill_null(""))[0]
    numbers = np.where((numbers > 0) & (numbers < _LARGEST_POSITION), numbers, 0).astype(np.int64)
    return Loci(encoded.dictionary.to_pylist(), np.array(encoded.indices), numbers)


def joined_by(separator: str, *texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*texts, pa.scalar(separator, pa.large_string()))


def as_names_list(texts: pa.Array) -> Names:
    """Return an array of large strings, none of them null, as `Names` that share its memory."""
    _, offsets, text = texts.buffers()
    return Names.from_utf8(text or b"", np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset))


def as_strings(values: Any) -> pa.Array:
    """Return `Names`, a list or an Arrow array as an array of large strings."""
    if isinstance(values, Names):
        buffers = [None, *map(pa.py_buffer, values.utf8()[::-1])]
        return pa.Array.from_buffers(pa.large_string(), len(values), buffers)
    return (values if isinstance(values, pa.Array) else pa.array(values)).cast(pa.large_string())
