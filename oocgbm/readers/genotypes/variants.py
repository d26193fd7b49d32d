"""The variants of a cohort, with a column for each allele that is counted, and the names of their features."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm_storage.names import Names


@dataclasses.dataclass(frozen=True)
class Variants:
    """Arrays of large strings, with an item for each column of genotypes."""

    ids: pa.Array
    counted: pa.Array  # the allele whose copies are counted
    other: pa.Array

    @classmethod
    def of(cls, ids: Any, counted: Any, other: Any, chromosomes: Any, positions: Any) -> Self:
        """Return the variants with these fields, each an array or a list of strings. The id `.` stands for none.

        A variant without an id gets one such as 1:1234:A:G, which is the same whichever allele a cohort counts.
        """
        ids, counted, other = map(as_strings, (ids, counted, other))
        counted, other = pc.ascii_upper(counted), pc.ascii_upper(other)
        if pc.any(is_unnamed := pc.equal(ids, ".")).as_py():
            chromosomes = pc.replace_substring_regex(as_strings(chromosomes), "(?i)^chr", "")
            alleles = pc.min_element_wise(counted, other), pc.max_element_wise(counted, other)
            ids = pc.if_else(is_unnamed, joined_by(":", chromosomes, as_strings(positions), *alleles), ids)
        return cls(ids, counted, other)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(*map(pa.concat_arrays, zip(*((p.ids, p.counted, p.other) for p in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> Names:
        return as_names_list(joined_by("_", self.ids, self.counted))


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
