"""How the entries of sparse features are encoded, and the choice of bundles and tiles for them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from oocgbm_storage.feature_runs import FeatureRuns, run_heads
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.layout import (
    METADATA_NAME,
    ROW_BITS,
    TILE_BYTES,
    BlockRange,
    array_metadata,
    block_ranges,
)

ENTRY_BYTES = 4
COUNTS_KEY = "counts/c.0.0"

# An entry's feature and bin share the bits that its row leaves.
_SHARED_BITS = 8 * ENTRY_BYTES - ROW_BITS
_BUNDLE_ENTRIES = 256


@dataclasses.dataclass(frozen=True)
class SparseLayout(BlockRange):
    """A zarr group with an array of uint32 entries for each tile. A tile holds a *slab* of bundles in one block."""

    chunks: int  # the number of bundles
    slabs: int

    def tile_key(self, slab: int, block: int) -> str:
        return f"tile-{slab}-{block}/c.0"

    def tile_metadata(self, slab: int, block: int, entries: int) -> tuple[str, bytes]:
        """Return the key and content of the zarr.json of a tile that has this many entries."""
        return f"tile-{slab}-{block}/{METADATA_NAME}", _single_chunk_metadata(entries)

    def counts_metadata(self) -> tuple[str, bytes]:
        return f"counts/{METADATA_NAME}", _single_chunk_metadata(self.blocks, self.chunks)


class Bundles(NamedTuple):
    """The bundles of one array. Each holds the array's features from its first one up to the next bundle's."""

    first_features: np.ndarray  # int64 [bundles], counted within the feature segment
    bin_bits: np.ndarray  # uint8 [bundles]
    slab_starts: np.ndarray  # int64 [slabs + 1]: the first bundle of each slab, and then the number of bundles

    @classmethod
    def parse(cls, attributes: Mapping[str, Any], layout: SparseLayout, features: FeatureRuns) -> Self:
        """Return the bundles that a zarr group's `attributes` list. Raise ValueError unless they fit `features`."""
        first, bits, slab_starts = (np.array(attributes[field], np.int64) for field in cls._fields)
        fits = (
            first.shape == bits.shape == (layout.chunks,)
            and slab_starts.shape == (layout.slabs + 1,)
            and (slab_starts[0], slab_starts[-1], first[0]) == (0, layout.chunks, features.starts[0])
            and (np.diff(slab_starts) > 0).all()
            and (np.diff(first) > 0).all()
            and 1 <= bits.min() <= bits.max() <= _SHARED_BITS
        )
        if fits:
            last = features.at(np.r_[features.count_below(first[1:]), len(features)] - 1)
            fits = (last - first < 1 << (_SHARED_BITS - bits)).all()
        if not fits:
            raise ValueError("its bundles do not fit its features")
        return cls(first, bits.astype(np.uint8), slab_starts)

    def bundle_of(self, features: np.ndarray) -> np.ndarray:
        return self.first_features.searchsorted(features, "right") - 1

    def encode(self, features: np.ndarray, rows: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Return the uint32 entry for each feature, row and bin. Rows count from the start of their block."""
        bundles = self.bundle_of(features)
        places = (features - self.first_features[bundles]).astype(np.uint32) << ROW_BITS | rows.astype(np.uint32)
        return places << self.bin_bits[bundles] | bins.astype(np.uint32)


class SparsePlan(NamedTuple):
    """An array of sparse features that is about to be written."""

    layout: SparseLayout
    features: np.ndarray  # int64, ascending, counted within the feature segment
    bundles: Bundles

    def zarr_metadata(self) -> bytes:
        attributes = {
            **dataclasses.asdict(self.layout),
            "feature_runs": FeatureRuns.encode(self.features),
            **{field: values.tolist() for field, values in self.bundles._asdict().items()},
        }
        metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        return json.dumps(metadata, separators=(",", ":")).encode()


def plan_sparse(
    table: FeatureTable,
    rows: int,
    block_rows: int,
    features: np.ndarray | None = None,
    density: np.ndarray | None = None,
) -> list[SparsePlan]:
    """Return the arrays for the sparse features of one feature segment, or for those among the ascending `features`.

    There is one for the whole blocks and one for the shorter last block. `density` replaces the table's own estimate.
    """
    features = np.flatnonzero(table.is_sparse) if features is None else features[table.is_sparse[features]]
    if len(features) == 0:
        return []
    if min(rows, block_rows) > 1 << ROW_BITS:
        raise ValueError(f"a block with sparse features has at most {1 << ROW_BITS} rows, not {min(rows, block_rows)}")
    shares = (table.density if density is None else density)[features].astype(np.float64)
    bin_bits = np.maximum(np.frexp((table.num_bins[features] - 1).astype(np.float32))[1], 1).astype(np.uint8)
    plans = []
    for span in block_ranges(rows, block_rows):
        bundles = _cut_bundles(features, bin_bits, shares * span.block_rows)
        layout = SparseLayout(
            span.first_row, span.rows, span.block_rows, len(bundles.bin_bits), len(bundles.slab_starts) - 1
        )
        plans.append(SparsePlan(layout, features, bundles))
    return plans


def _cut_bundles(features: np.ndarray, bin_bits: np.ndarray, expected: np.ndarray) -> Bundles:
    """Cut `features`, which have `expected` entries each in a block, into bundles and those into slabs."""
    before = np.cumsum(expected) - expected
    is_first = expected >= _BUNDLE_ENTRIES
    is_first[run_heads((before / _BUNDLE_ENTRIES).astype(np.int64))] = True
    starts = np.flatnonzero(is_first)
    # A bundle is halved until its feature numbers fit beside its bins, so a wide feature shrinks few bundles.
    while True:
        bits = np.maximum.reduceat(bin_bits, starts)
        first, last = features[starts], features[np.r_[starts[1:], len(features)] - 1]
        is_long = last - first >= 1 << (_SHARED_BITS - bits.astype(np.int64))
        if not is_long.any():
            break
        starts = np.sort(np.r_[starts, features.searchsorted((first + last + 1)[is_long] // 2)])
    total = max(before[-1] + expected[-1], 1)
    slabs = np.ceil(total * ENTRY_BYTES / TILE_BYTES)
    slab_of = np.minimum(before[starts] * slabs // total, slabs - 1)
    return Bundles(first.astype(np.int64), bits, np.r_[run_heads(slab_of), len(starts)])


def _single_chunk_metadata(*shape: int) -> bytes:
    return json.dumps(array_metadata("uint32", shape, shape, separator=".")).encode()
