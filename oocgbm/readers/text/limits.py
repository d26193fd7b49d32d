"""Limits on a text file's record length and width, which follow from `host_memory` and are tested before allocating."""

from collections.abc import Sequence

import numpy as np

from oocgbm.params import Params
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ColumnKind, Schema, TooLittleMemory, check_width
from oocgbm.readers.table_memory import LEAST_SPARSE_EDGES, SampleSize, advise_memory, least_memory, most_edges
from oocgbm.readers.text.streams import TextFile
from oocgbm.runtime.resources import host_budget
from oocgbm_storage.locations import Location

MOST_RECORD_BYTES = 256_000_000
MOST_BLANK_BYTES = 16_000_000  # above the first row
_LEAST_RECORD_BYTES = 1 << 20
# This many columns take little memory to open. If they are too many, binning refuses them with the exact need.
_ALWAYS_OPENED_COLUMNS = 100_000


class TooManyColumns(TooLittleMemory):
    """A text file is too wide to open within `host_memory`."""

    def __init__(self, message: str, width: int = 0, is_sparse: bool = False) -> None:
        super().__init__(message)
        self.width, self.is_sparse = width, is_sparse
        self.texts = 0  # about how many of the columns hold text


def most_record_bytes(memory: int) -> int:
    """Return the most bytes that a record may have: about half of `memory`, since growing its buffer copies it."""
    return min(max(memory // 2, _LEAST_RECORD_BYTES), MOST_RECORD_BYTES)


def has_room(width: int, memory: int, is_sparse: bool = False) -> bool:
    return width <= _ALWAYS_OPENED_COLUMNS or least_memory(width, is_sparse=is_sparse) <= memory


def check_room(place: str, width: int, memory: int, whole_width: int = 0, is_sparse: bool = False) -> None:
    """Raise if `width` columns do not fit `memory`. The error advises memory for `whole_width` columns, if more."""
    check_width(place, width)
    if not has_room(width, memory, is_sparse):
        message = f"{place} has {width:,} columns, too many for host_memory"
        raise TooManyColumns(message, max(width, whole_width), is_sparse)


_READ_BYTES, _MOST_COUNTED_BYTES = 1 << 20, 1 << 30


def find_most_rows(paths: Sequence[Location], schema: Schema, params: Params, precedent: Precedent) -> int | None:
    """Count the files' lines if `host_memory` is short, since few rows need few bin edges, which may fit. Else None."""
    texts = int((schema.all_kinds() == ColumnKind.TEXT).sum())
    if precedent.features or host_budget(params) >= _least_to_bin(
        schema.width, texts, None, params, schema.starts_with_label
    ):
        return None
    return _count_lines(paths, params)


def _count_lines(paths: Sequence[Location], params: Params) -> int | None:
    """Return the files' total number of lines, or None once they are enough to fill every bin, or pass 1 GiB."""
    enough, lines, size = max(params.max_bin_by_feature or [params.max_bin]) * params.min_data_in_bin, 0, 0
    for path in paths:
        with TextFile.detect(path, params.encoding, 4)[0].open(0) as (stream, _):
            last = b""
            while text := stream.read(_READ_BYTES):
                lines += text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")
                size, last = size + len(text), text[-1:]
                if lines > enough or size > _MOST_COUNTED_BYTES:
                    return None
            lines += last not in b"\r\n"
    return lines


def with_least_memory(
    error: TooManyColumns, paths: Sequence[Location], params: Params, precedent: Precedent
) -> TooLittleMemory:
    """Return `error` as a `TooLittleMemory` that names the least `host_memory` in which these files can be read."""
    if precedent.features:
        least = least_memory(error.width, precedent.edges, is_sparse=error.is_sparse)
    else:
        least = _least_to_bin(error.width, error.texts, _count_lines(paths, params), params, error.is_sparse)
    return TooLittleMemory(f"{error}; {advise_memory('host_memory', least)}")


def _least_to_bin(width: int, texts: int, rows: int | None, params: Params, is_sparse: bool) -> int:
    """Return the least bytes to bin `width` features, `texts` of them text, with `rows` rows (None if unknown)."""
    max_bins = np.array(params.max_bin_by_feature or [params.max_bin])
    sample_rows = SampleSize.for_edges(params.bin_construct_sample_cnt, int(max_bins.max())).rows_without_zeros(width)
    sample_rows = min(sample_rows, rows or sample_rows)
    edges = most_edges(max_bins, params, sample_rows) * (1 if params.max_bin_by_feature else width)
    edges = min(edges, LEAST_SPARSE_EDGES * width) if is_sparse else edges
    return least_memory(width, edges, sample_rows, texts, is_sparse=is_sparse)
