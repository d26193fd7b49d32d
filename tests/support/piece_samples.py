"""One table in many layouts, small enough for tests that still cut it into many pieces and tiles."""

import contextlib
import gzip
import itertools

import numpy as np
import pandas as pd
import pytest

from binning_reference import mixed_table

ROWS = 3000
# Small tiles, and a sample that is a part of the table.
PARAMS = {"label": "y", "chunk_rows": 256, "chunk_features": 20, "bin_construct_sample_cnt": 700, "id_column": "id"}


def sample_frame(rows=ROWS):
    """It has features of several widths, and text."""
    values, labels = mixed_table(rows, 8)
    rng = np.random.default_rng(1)
    values = np.column_stack([values, rng.integers(0, 40, (rows, 62))])
    frame = pd.DataFrame(values.round(2)).add_prefix("x")
    towns = pd.Series(rng.zipf(1.3, rows) % 400).map("town {}".format)
    return frame.assign(y=labels, town=towns.where(rng.random(rows) < 0.9), id=[f"r{row}" for row in range(rows)])


def write_shards(frame, folder, suffixes, cuts=()):
    """Shards that end at `cuts`, in the formats that take turns in `suffixes`."""
    folder.mkdir()
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(frame)])):
        shard, suffix = frame[start:stop], suffixes[number % len(suffixes)]
        path = folder / f"part-{number}.{suffix}"
        if suffix == "parquet":
            shard.to_parquet(path, index=False, row_group_size=500)
        else:
            text = shard.to_csv(index=False).encode()
            path.write_bytes(gzip.compress(text, 1) if suffix == "csv.gz" else text)
    return folder


@contextlib.contextmanager
def small_pieces(size=150_000):
    """Makes binning treat a megabyte as it would a gigabyte."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oocgbm.binning.passes.piece_passes.LEAST_PIECE_BYTES", 1000)
        patch.setattr("oocgbm.binning.passes.piece_passes._USUAL_PIECE_BYTES", size)
        patch.setattr("oocgbm.binning.passes.piece_passes._LEAST_PIECE_BYTES_PER_COLUMN", size // 100)
        patch.setattr("oocgbm.readers.typed.shard._PIECE_BYTES_PER_METADATA_BYTE", 0)
        yield
