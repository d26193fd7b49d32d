"""Merges runs of small row segments while their bins are renumbered, since each would otherwise need new files."""

import itertools
from collections.abc import Callable

import numpy as np

from oocgbm_storage.copying import Effort
from oocgbm_storage.manifest import RowSegment
from oocgbm_storage.renumbering import Renumberer, segments_with_starts
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction
from oocgbm_storage.writer import StoreWriter

# Copying this much takes about as long as making the files of a new array durable.
_SMALL_BYTES = 1 << 20
_LEAST_MERGED_SEGMENTS = 8


def renumbered_segments(
    store: Store, renumberer: Renumberer, transaction: Transaction, effort: Effort
) -> list[RowSegment]:
    """Return the row segments of `store` with their bins renumbered. Each long run of small ones becomes one."""
    segments = []
    for is_small, group in itertools.groupby(segments_with_starts(store), lambda placed: _is_small(placed[0])):
        run = list(group)
        if is_small and len(run) >= _LEAST_MERGED_SEGMENTS:
            segments.append(_merged(store, run, renumberer, transaction, effort))
        else:
            segments += [renumberer.renumbered(segment, start, transaction, effort) for segment, start in run]
    return segments


def _is_small(segment: RowSegment) -> bool:
    """Return whether a segment is cheap to copy whole. One that has no record of its skipped rows must stay apart."""
    kept = sum(file.size for files in segment.kept.values() for file in files)
    arrays = [*segment.bin_arrays(), *segment.columns.values()]
    return segment.input_rows is not None and kept + sum(array.nbytes for array in arrays) <= _SMALL_BYTES


def _merged(
    store: Store, run: list[tuple[RowSegment, int]], renumberer: Renumberer, transaction: Transaction, effort: Effort
) -> RowSegment:
    """Write one row segment with the rows of the consecutive segments in `run`, each given with its first row."""
    table, first_row = renumberer.table, run[0][1]
    rows = range(first_row, first_row + sum(segment.rows for segment, _ in run))
    earlier = [segment for segment, start in segments_with_starts(store) if start < first_row]

    def span(count: Callable[[RowSegment], int]) -> tuple[int, int]:
        """Return the start and stop of the run among the things, such as queries, that `count` counts in a segment."""
        start = sum(map(count, earlier))
        return start, start + sum(count(segment) for segment, _ in run)

    with StoreWriter(transaction, table, len(rows), binning={}, **effort.for_writer) as writer:
        renumberer.copy(rows, np.arange(len(table)), writer, effort)
        for segment, start in run:
            for name in (name for name in store.columns if name != "query_sizes"):
                writer.write_column(name, start - first_row, store.read_column(name, start, start + segment.rows))
            for name in store.kept_names:
                writer.write_kept(name, store.read_kept(name, start, start + segment.rows).combine_chunks())
        if store.queries:
            queries = span(lambda segment: segment.columns["query_sizes"].layout.rows)
            writer.write_column("query_sizes", 0, store.read_column("query_sizes", *queries))
        if (skipped := store.read_skipped(*span(lambda segment: segment.input_rows or segment.rows))).any():
            writer.write_skipped(len(skipped), skipped)
        return writer.finish_segment()
