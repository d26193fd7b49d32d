"""Reads a store's features without their bin edges, and then the edges of a few. Edges take up to 2 kB a feature."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from oocgbm_storage.checksums import run_checksums, text_checksum
from oocgbm_storage.feature_file import (
    EDGE_BYTES,
    StripPlaces,
    as_table,
    numbers_of,
    opened_batch,
    read_features,
    read_segment,
    read_strip_places,
)
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.parts import ArrowEntry, FeatureFileEntry
from oocgbm_storage.retries import retried


class StoreFeatures:
    """The features of a store, in the files `entries`. Only as much is read as has been asked for."""

    def __init__(self, folder: StoreFolder, entries: Sequence[ArrowEntry]) -> None:
        self._folder, self._entries = folder, entries
        self._table: FeatureTable | None = None
        self._places: dict[ArrowEntry, StripPlaces] = {}

    def read_table(self) -> FeatureTable:
        if self._table is None:
            self._table = read_features(self._folder, self._entries)
            vars(self).pop("_outline", None)
        return self._table

    @property
    def comes_whole(self) -> bool:
        """Whether all the edges have been read, or can only be read all at once."""
        return self._table is not None or not any(isinstance(entry, FeatureFileEntry) for entry in self._entries)

    def read_outline(self, with_edges: np.ndarray | None = None) -> FeatureTable:
        """Return the features, with at least the edges of the features `with_edges`."""
        if self.comes_whole:
            return self.read_table()
        return self._outline.table if with_edges is None else self._outline.with_edges(np.unique(with_edges))

    @functools.cached_property
    def _outline(self) -> "FeatureOutline":
        return FeatureOutline(self._folder, self._entries)

    def read_places(self, entry: ArrowEntry) -> StripPlaces:
        """Return how strips are packed, according to the feature file `entry` of format 1."""
        if entry not in self._places:
            self._places[entry] = read_strip_places(self._folder, self.read_outline(), entry)
        return self._places[entry]


class FeatureOutline:
    """The features in the files `entries`. `table` has everything about them but, perhaps, their edges."""

    def __init__(self, folder: StoreFolder, entries: Sequence[ArrowEntry]) -> None:
        self._segments = [_Segment(folder, entry) for entry in entries]

    @functools.cached_property
    def table(self) -> FeatureTable:
        return FeatureTable.join([segment.table for segment in self._segments])

    def with_edges(self, features: np.ndarray) -> FeatureTable:
        """Return `table` with at least the edges of `features`, which are ascending and distinct."""
        bounds = itertools.pairwise(self.table.segment_starts.tolist())
        shares = (features[(features >= start) & (features < stop)] - start for start, stop in bounds)
        return FeatureTable.join(
            [segment.with_edges(some) for segment, some in zip(self._segments, shares, strict=True)]
        )


class _Segment:
    """One feature file. Its edges are left unread if its entry says where they lie."""

    def __init__(self, folder: StoreFolder, entry: ArrowEntry) -> None:
        self._folder, self._entry = folder, entry
        if not isinstance(entry, FeatureFileEntry):
            self.table = read_segment(folder, entry)
            return
        with opened_batch(folder, entry, _read_outline(folder, entry)) as batch:
            table, self._checksums = as_table(batch), numbers_of(batch["edges_checksum"], np.uint64)
        self._offsets = table.edge_offsets
        self.table = dataclasses.replace(table, edges=np.empty(0), edge_offsets=np.zeros_like(self._offsets))

    def with_edges(self, features: np.ndarray) -> FeatureTable:
        if not isinstance(entry := self._entry, FeatureFileEntry):
            return self.table
        counts = np.zeros(len(self._offsets), np.int64)
        counts[features + 1] = self._offsets[features + 1] - self._offsets[features]
        features = features[counts[features + 1] > 0]
        offsets, sizes = entry.edges_start + EDGE_BYTES * self._offsets[features], EDGE_BYTES * counts[features + 1]
        edges = (
            _read_edges(self._folder, entry, offsets, sizes, self._checksums[features])
            if len(features)
            else np.empty(0)
        )
        return dataclasses.replace(self.table, edges=np.asarray(edges, np.float64), edge_offsets=np.cumsum(counts))


@retried
def _read_outline(folder: StoreFolder, entry: FeatureFileEntry) -> np.ndarray:
    """Return a buffer with the bytes of a feature file. Those of the edges are never touched, and take no memory."""
    content = np.empty(entry.size, np.uint8)
    head, tail = content[: entry.edges_start], content[entry.edges_stop :]
    with folder.reading(entry.path, entry.size) as file:
        file.read_into(0, [head])
        file.read_into(entry.edges_stop, [tail])
    if text_checksum([head, tail]) != entry.outline_checksum:
        raise folder.damaged(entry.path)
    return content


@retried
def _read_edges(
    folder: StoreFolder, entry: ArrowEntry, offsets: np.ndarray, sizes: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    content = np.empty(sizes.sum(), np.uint8)
    with folder.reading(entry.path, entry.size) as file:
        file.read_ranges(offsets, sizes, content)
    if (run_checksums(content, sizes) != expected).any():
        raise folder.damaged(entry.path)
    return content.view("<f8")
