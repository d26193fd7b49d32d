"""Joins small sparse matrices that come one after the other, since every part costs some work for each column."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oocgbm.readers.objects.tables import is_sparse, split_batch
from oocgbm.readers.typed.matrix import NUMERIC_KINDS

_LEAST_ENTRIES_PER_COLUMN = 2
# Each matrix that is held also has this much memory of its own, counted in entries.
_ENTRIES_PER_MATRIX = 64


def join_sparse_batches(batches: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Yield `batches`, with neighbours that are small sparse matrices joined. Each comes with the number it joins."""
    held: list[list[Any]] = []
    held_kind, size = None, 0
    for batch in batches:
        kind = _kind_to_join(batch)
        if held and kind != held_kind:
            yield _joined(held)
        if kind is None:
            yield batch, 1
        else:
            table, *vectors = split_batch(batch, "a batch")
            size = (size if held else 0) + table.nnz + table.shape[0] + _ENTRIES_PER_MATRIX
            # A batch function may fill the same arrays again.
            held.append([table.tocsr(copy=True), *(None if each is None else np.array(each) for each in vectors)])
            held_kind = kind
            if size >= _LEAST_ENTRIES_PER_COLUMN * table.shape[1]:
                yield _joined(held)
            del table, vectors
        del batch
    if held:
        yield _joined(held)


def _kind_to_join(batch: Any) -> tuple[Any, ...] | None:
    """Return what joined batches must share, or None for a batch that stays alone. A bad one does, to be named."""
    table, *vectors = split_batch(batch, "a batch")
    if not is_sparse(table) or table.ndim != 2 or table.nnz >= _LEAST_ENTRIES_PER_COLUMN * table.shape[1]:
        return None
    for vector in (each for each in vectors if each is not None):
        if type(vector) is not np.ndarray or vector.shape != table.shape[:1] or vector.dtype.kind not in NUMERIC_KINDS:
            return None
    return table.shape[1], table.dtype, *(None if each is None else each.dtype for each in vectors)


def _joined(held: list[list[Any]]) -> tuple[Any, int]:
    """Return the `held` batches as one, and their number. The list is emptied."""
    tables, *vectors = zip(*held, strict=True)
    held.clear()
    table = sys.modules["scipy.sparse"].vstack(tables, "csr")
    return (table, *(None if each[0] is None else np.concatenate(each) for each in vectors)), len(tables)
