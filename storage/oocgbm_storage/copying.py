"""Copies chosen rows of a store's bins into a new store."""

import itertools
from collections.abc import Callable

import numpy as np

from oocgbm_storage.features import GROUP_BYTES
from oocgbm_storage.store import Store
from oocgbm_storage.writer import StoreWriter

_STEP_BYTES = 8 << 20


def copy_bins(
    source: Store,
    mask_of: Callable[[int, int], np.ndarray],
    writer: StoreWriter,
    first_group: int,
    on_rows: Callable[[int], object],
) -> None:
    """Copy the bins of some rows of `source` to the writer's groups from `first_group` on.

    `mask_of(start, stop)` says which of those rows to copy. `on_rows` is told how many each block gave.
    """
    widths, written = source.features.group_widths.tolist(), 0
    for block, (start, stop) in enumerate(itertools.pairwise(source.block_starts.tolist())):
        chosen = np.flatnonzero(mask_of(start, stop))
        step = max(1, _STEP_BYTES // ((stop - start) * GROUP_BYTES))
        for group in range(0, len(widths) if len(chosen) else 0, step):
            strips = [np.empty((stop - start, width), np.uint8) for width in widths[group : group + step]]
            source.read_strips(block, group, [strip.reshape(-1) for strip in strips])
            packed = np.zeros((len(strips), len(chosen), GROUP_BYTES), np.uint8)
            for rows, strip in zip(packed, strips, strict=True):
                rows[:, : strip.shape[1]] = strip.take(chosen, axis=0)
            writer.write_bins(written, first_group + group, packed)
        written += len(chosen)
        on_rows(len(chosen))
