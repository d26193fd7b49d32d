"""Rewrites a store's tiles after some features' bins are renumbered, or the features move within the packed row.

Only the tiles that hold such a feature are written. The others are linked, and an array with none is kept as it is.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping

import numpy as np

from oocgbm_storage.array_writer import ArrayWriter
from oocgbm_storage.features import GROUP_BYTES, FeatureTable
from oocgbm_storage.layout import Layout, bin_layouts
from oocgbm_storage.manifest import ArrayEntry, RowSegment
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction

# Maps a feature to the new number of each of its old bins. NO_BIN marks a bin that no row may be in.
BinNumbers = Mapping[int, np.ndarray]
NO_BIN = -1
OnBytes = Callable[[int], object]

_STEP_CELLS = 1 << 21


class NoSuchBin(Exception):
    """A stored row is in an old bin that has no new number (`NO_BIN`). The argument is the feature's index."""


def renumber_bins(
    store: Store, table: FeatureTable, numbers: BinNumbers, transaction: Transaction, on_bytes: OnBytes
) -> list[RowSegment]:
    """Rewrite the store's tiles to suit the new feature `table`, and return the row segments for the new manifest.

    `numbers[feature]` maps old bins to new ones. `on_bytes` is called with counts that add up to the new bins' size.
    """
    segments, first_feature = store.manifest.row_segments, 0
    bins: list[list[list[ArrayEntry]]] = [[] for _ in segments]
    for index, part in enumerate(table.segments()):
        local = {f - first_feature: some for f, some in numbers.items() if 0 <= f - first_feature < len(part)}
        rewriter, first_block = _Rewriter(store.feature_segment(index), part, local, transaction, on_bytes), 0
        for arrays, segment in zip(bins, segments, strict=True):
            try:
                arrays.append(rewriter.rewrite(segment.bins[index], first_block))
            except NoSuchBin as error:
                raise NoSuchBin(first_feature + error.args[0]) from None
            first_block += segment.bins[index][0].layout.blocks
        first_feature += len(part)
    return [dataclasses.replace(segment, bins=arrays) for segment, arrays in zip(segments, bins, strict=True)]


def write_renumbered(
    store: Store, table: FeatureTable, numbers: BinNumbers, path: str | os.PathLike[str], on_bytes: OnBytes
) -> Store:
    """Write a copy of `store` at `path`, with the new feature `table`. Unchanged files are hard-linked.

    `numbers[feature]` maps old bins to new ones. `on_bytes` is called with counts that add up to the new bins' size.
    """
    with Transaction(path, overwrite=False) as transaction:
        segments = renumber_bins(store, table, numbers, transaction, on_bytes)
        files = transaction.write_features(table)
        manifest = dataclasses.replace(store.manifest, feature_segments=files, row_segments=segments)
        return transaction.commit(transaction.adopt(manifest, store))


class _Rewriter:
    """Rewrites the tiles of one segment of features. `store` is a view of that segment, `table` gives its new packing,
    and `numbers[feature]` maps old bin numbers to new ones."""

    def __init__(
        self, store: Store, table: FeatureTable, numbers: BinNumbers, transaction: Transaction, on_bytes: OnBytes
    ) -> None:
        self._store, self._table, self._numbers = store, table, numbers
        self._transaction, self._on_bytes = transaction, on_bytes
        old = store.features
        is_changed = (old.byte_offset != table.byte_offset) | (old.bit_shift != table.bit_shift)
        is_changed |= old.bits != table.bits
        is_changed[list(numbers)] = True
        changed = np.flatnonzero(is_changed)
        self._leaving, self._arriving = _by_group(old, changed), _by_group(table, changed)

    def rewrite(self, arrays: list[ArrayEntry], first_block: int) -> list[ArrayEntry]:
        shape = arrays[0].layout
        first_groups = itertools.accumulate((array.layout.groups for array in arrays), initial=0)
        by_start = {(first, array.layout.width): array for first, array in zip(first_groups, arrays, strict=False)}
        written, first_group = [], 0
        for layout in bin_layouts(self._table, shape.rows, shape.block_rows, None):
            if old := by_start.get((first_group, layout.width)):
                layout = dataclasses.replace(layout, chunks=old.layout.chunks)
            written.append(self._rewrite_array(old, layout, first_group, first_block))
            first_group += layout.groups
        return written

    def _rewrite_array(self, old: ArrayEntry | None, layout: Layout, first_group: int, first_block: int) -> ArrayEntry:
        def stays(slab: int) -> bool:
            groups = layout.groups_in(slab)
            is_touched = any(first_group + g in self._leaving or first_group + g in self._arriving for g in groups)
            return old is not None and old.layout.groups_in(slab) == groups and not is_touched

        staying = list(map(stays, range(layout.slabs)))
        if old is not None and old.layout == layout and all(staying):
            self._on_bytes(layout.groups * layout.rows * layout.width)
            return old
        writer = ArrayWriter(self._transaction, "bins", layout)
        for block in range(layout.blocks):
            checksums = self._store.strip_checksums(first_block + block)[first_group:]
            for slab, is_staying in enumerate(staying):
                groups = layout.groups_in(slab)
                if old is not None and is_staying:
                    old_name = f"{old.path}/{layout.chunk_key(slab, block)}"
                    self._transaction.link(writer.name_of(slab, block), self._store.folder, old_name)
                    writer.checksums[block, groups] = checksums[groups]
                else:
                    step = max(1, 4 * _STEP_CELLS // layout.strip_stride)
                    for start in groups[::step]:
                        some = range(first_group + start, first_group + min(start + step, groups.stop))
                        strips = self._strips(first_block + block, some, layout.rows_in(block), layout.width)
                        writer.write(block * layout.block_rows, start, strips)
                self._on_bytes(len(groups) * layout.rows_in(block) * layout.width)
        return writer.finish()

    def _strips(self, block: int, groups: range, rows: int, width: int) -> np.ndarray:
        """Return the renumbered and repacked bins of `groups` in one block, as uint8 [groups, rows, width]."""
        old, strips = self._store.features, np.zeros((len(groups), rows, width), np.uint8)
        before = [np.empty((rows, size), np.uint8) for size in old.group_widths[groups.start : groups.stop]]
        if before:
            self._store.read_strips(block, groups.start, [strip.reshape(-1) for strip in before])
        for group, strip, content in zip(groups, strips, before, strict=False):
            if group in self._leaving:
                content &= _mask_without(old, self._leaving[group])[: content.shape[1]]
            strip[:, : content.shape[1]] = content[:, :width]
        step = max(1, _STEP_CELLS // rows)
        for group, strip in zip(groups, strips, strict=True):
            arriving = self._arriving.get(group, [])
            for start in range(0, len(arriving), step):
                features = arriving[start : start + step]
                for feature, bins in zip(features, self._store.read_feature_bins(block, features), strict=True):
                    self._put(strip, feature, bins)
        return strips

    def _put(self, strip: np.ndarray, feature: int, bins: np.ndarray) -> None:
        if feature in self._numbers:
            bins = self._numbers[feature][bins]
            if bins.min() == NO_BIN:
                raise NoSuchBin(feature)
        byte = int(self._table.byte_offset[feature]) % GROUP_BYTES
        if self._table.bits[feature] == 16:
            strip.view("<u2")[:, byte // 2] = bins
        else:
            strip[:, byte] |= bins.astype(np.uint8) << self._table.bit_shift[feature]


def _by_group(table: FeatureTable, features: np.ndarray) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for feature, group in zip(features.tolist(), (table.byte_offset[features] // GROUP_BYTES).tolist(), strict=True):
        found.setdefault(group, []).append(feature)
    return found


def _mask_without(table: FeatureTable, features: list[int]) -> np.ndarray:
    """Return a uint8 [32] mask that clears the bits of `features`, which all lie in one group, and keeps the rest."""
    first_bits = table.byte_offset[features] % GROUP_BYTES * 8 + table.bit_shift[features]
    steps = np.zeros(8 * GROUP_BYTES + 1, np.int64)
    steps[first_bits] += 1
    steps[first_bits + table.bits[features]] -= 1
    return np.packbits(np.cumsum(steps[:-1]) == 0, bitorder="little")
