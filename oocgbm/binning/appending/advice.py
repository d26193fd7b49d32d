"""Advises `oocgbm rewrite` once appends have made a store slow to train on, or far larger than it need be."""

import math
import os
import shlex
import subprocess

import numpy as np

from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import format_bytes
from oocgbm_storage import Store
from oocgbm_storage.layout import block_rows_for
from oocgbm_storage.sparse_layout import ENTRY_BYTES
from oocgbm_storage.sparsity import choose_sparse

_MOST_SLOWDOWN = 1.3
# A round's time is counted in scanned bytes. These stand for its fixed cost, and that of each block and each array.
# They suit a store that is sparse or paged from disk. Small blocks cost less once dense bins are all in memory.
_ROUND_BYTES, _BLOCK_BYTES, _ARRAY_BYTES = 10e6, 200e3, 20e3
_LEAST_SAVED_BYTES = 10e6


def advise_rewrite(store: Store) -> None:
    """Warns, with the command to run, if a rewrite would speed up rounds or halve the store. No bins are read."""
    compact_bytes, segments = _bytes_when_compact(store), store.manifest.row_segments
    if _slowdown(store) > _MOST_SLOWDOWN:
        appends = len(segments) + len(store.manifest.feature_segments) - 2
        problem = f"{appends:,} appends have cut {store.path} into small pieces, which can slow training"
    elif store.nbytes - compact_bytes > max(compact_bytes, _LEAST_SAVED_BYTES):
        problem = f"{store.path} has {format_bytes(store.nbytes)} of bins, where {format_bytes(compact_bytes)} would do"
    else:
        return
    # A path that starts with a dash would be taken for an option.
    path = os.path.join(os.curdir, store.path) if str(store.path).startswith("-") else str(store.path)
    words = ["oocgbm", "rewrite", path, "-o", path, "overwrite=true"]
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    log.warning("%s; to mend that, run: %s", problem, command)


def _slowdown(store: Store) -> float:
    """Estimates how many times as long a round takes on `store` as on its rewrite."""
    table, segments = store.features, store.manifest.row_segments
    # The tile shape that the user chose is no fault of the appends.
    block_rows = block_rows_for(store.rows, table, None)
    block_rows = min([block_rows, *(segment.block_rows for segment in segments if segment.rows > segment.block_rows)])
    widths = len(np.unique(np.where(table.is_sparse, 0, table.bits)))
    fresh = math.ceil(store.rows / block_rows) * (_BLOCK_BYTES + widths * _ARRAY_BYTES)
    arrays = sum(array.layout.blocks for segment in segments for array in segment.bin_arrays())
    present = (len(store.block_starts) - 1) * _BLOCK_BYTES + arrays * _ARRAY_BYTES
    return (_ROUND_BYTES + store.nbytes + present) / (_ROUND_BYTES + store.nbytes + fresh)


def _bytes_when_compact(store: Store) -> float:
    """Estimates, rather too high than too low, the bytes of bins in a rewrite of `store`."""
    table = store.features
    # The rows outside a feature's median bin lie on one side or the other of a cut beside it.
    density = np.minimum(2 * table.split_support, 1)
    if store.origin.get("has_reference"):  # The statistics are then those of another table.
        density = np.ones(len(table))
    compact = choose_sparse(table, table.most_frequent_bin, density)
    return float(np.where(compact.is_sparse, ENTRY_BYTES * density, table.bits / 8).sum()) * store.rows
