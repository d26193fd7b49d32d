"""Writes a store of random bins. That takes no binning, and so none of its compiled code."""

import os
import time

import numpy as np

from oocgbm_storage import MISSING_NONE, FeatureTable, StoreWriter

_BLOCK_ROWS = 1 << 16


def random_features(count: int, bins: int) -> FeatureTable:
    """Return `count` features, whose values 0, 1, ... each have one of `bins` bins."""
    return FeatureTable.create(
        [f"f{feature}" for feature in range(count)],
        edges=np.tile([*range(bins - 1), np.inf], count),
        edge_offsets=bins * np.arange(count + 1),
        missing=np.full(count, MISSING_NONE),
        minimum=np.zeros(count),
        maximum=np.full(count, bins - 1.0),
        most_frequent_bin=np.zeros(count),
        split_support=np.full(count, 0.5),
    )


def write_random_store(path: str | os.PathLike[str], features: FeatureTable, rows: int) -> float:
    """Write a store without labels, and return the bytes a second at which its bins reached the disk."""
    # The bins are random, because some file systems compress.
    shape = len(features), min(rows, _BLOCK_ROWS)
    bins = np.random.default_rng(0).integers(0, features.num_bins.min(), shape, np.uint8)
    with StoreWriter(path, features, rows, chunk_rows=_BLOCK_ROWS, binning={}) as writer:
        started = time.perf_counter()
        for row in range(0, rows, _BLOCK_ROWS):
            writer.write_bins(row, np.arange(len(features)), bins[:, : rows - row])
        return writer.commit().nbytes / (time.perf_counter() - started)
