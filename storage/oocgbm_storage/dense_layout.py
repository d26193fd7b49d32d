"""Where the column chunks of dense features lie in their tiles, and the choice of arrays and tiles for them."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np

from oocgbm_storage.checksums import line_checksums, run_checksums
from oocgbm_storage.feature_runs import FeatureRuns
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.layout import TILE_BYTES, BlockRange, array_metadata, balance, block_ranges, ceil_divide

# Smaller column chunks share a checksum, so that checksums take about 1% of a store at most.
_SHARED_CHECKSUM_BYTES = 1 << 10


@dataclasses.dataclass(frozen=True)
class DenseLayout(BlockRange):
    """A zarr array of uint8 [features, blocks * column_bytes], for features of one width.

    A tile holds a *slab* of `tile_features` features in one block. It is cut into chunks of `features_per_checksum`
    features, of which the last may have fewer.
    """

    bits: int
    features: int
    tile_features: int
    features_per_checksum: int

    @property
    def column_bytes(self) -> int:
        return ceil_divide(self.block_rows * self.bits, 8)

    @property
    def tile_bytes(self) -> int:
        return self.tile_features * self.column_bytes

    @property
    def slabs(self) -> int:
        return ceil_divide(self.features, self.tile_features)

    @property
    def tile_chunks(self) -> int:
        return ceil_divide(self.tile_features, self.features_per_checksum)

    @property
    def chunks(self) -> int:
        """The number of chunks in a block."""
        return self.chunks_in(self.slabs - 1).stop

    def features_in(self, slab: int) -> range:
        return range(slab * self.tile_features, min((slab + 1) * self.tile_features, self.features))

    def chunks_in(self, slab: int) -> range:
        first = slab * self.tile_chunks
        return range(first, first + ceil_divide(len(self.features_in(slab)), self.features_per_checksum))

    def first_features(self, chunks: np.ndarray) -> np.ndarray:
        """Return the position in the array of each chunk's first feature. The chunk after the last gives the end."""
        slabs, within = np.divmod(chunks, self.tile_chunks)
        return np.minimum(slabs * self.tile_features + within * self.features_per_checksum, self.features)

    def tile_key(self, slab: int, block: int) -> str:
        return f"c/{slab}/{block}"

    def checksums_of(self, columns: np.ndarray) -> np.ndarray:
        """Return the checksums of `columns`, uint8 [features, column_bytes], which are whole chunks of one tile."""
        if self.features_per_checksum == 1:
            return line_checksums(columns)
        bounds = np.r_[0 : len(columns) : self.features_per_checksum, len(columns)]
        return run_checksums(np.ascontiguousarray(columns).reshape(-1), np.diff(bounds) * self.column_bytes)


class DensePlan(NamedTuple):
    """An array of dense features that is about to be written."""

    layout: DenseLayout
    features: np.ndarray  # int64, ascending, counted within the feature segment

    def zarr_metadata(self) -> bytes:
        layout = self.layout
        shape = layout.features, layout.blocks * layout.column_bytes
        metadata = array_metadata("uint8", shape, (layout.tile_features, layout.column_bytes))
        attributes = {**dataclasses.asdict(layout), "feature_runs": FeatureRuns.encode(self.features)}
        return json.dumps(metadata | {"attributes": attributes}, separators=(",", ":")).encode()


def plan_dense(
    table: FeatureTable,
    rows: int,
    block_rows: int,
    chunk_features: int | None = None,
    features: np.ndarray | None = None,
) -> list[DensePlan]:
    """Return the arrays for the dense features of one feature segment, or for those among the ascending `features`.

    Each width has an array for the whole blocks and one for the shorter last block. `chunk_features` is the user's
    number of features in a tile.
    """
    features = np.flatnonzero(~table.is_sparse) if features is None else features[~table.is_sparse[features]]
    widths, plans = table.bits[features], []
    for span in block_ranges(rows, block_rows):
        for bits in np.flatnonzero(np.bincount(widths))[::-1].tolist():
            chosen, column_bytes = features[widths == bits], ceil_divide(span.block_rows * bits, 8)
            tile_features = min(chunk_features or balance(len(chosen), max(TILE_BYTES // column_bytes, 1)), len(chosen))
            sharing = min(max(_SHARED_CHECKSUM_BYTES // column_bytes, 1), tile_features)
            layout = DenseLayout(
                span.first_row, span.rows, span.block_rows, bits, len(chosen), int(tile_features), int(sharing)
            )
            plans.append(DensePlan(layout, chosen))
    return plans
