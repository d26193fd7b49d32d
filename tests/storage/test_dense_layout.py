import dataclasses

import numpy as np
import pytest

from oocgbm_storage.dense_layout import plan_dense
from oocgbm_storage.layout import block_rows_for
from store_samples import make_features


def test_each_width_has_an_array_for_whole_blocks_and_one_for_the_rest():
    plans = plan_dense(make_features([2, 256, 2, 300]), 2 * 65536 + 84, 65536)
    assert [(plan.features.tolist(), plan.layout.blocks, plan.layout.column_bytes) for plan in plans] == [
        ([3], 2, 131072), ([1], 2, 65536), ([0, 2], 2, 8192), ([3], 1, 168), ([1], 1, 84), ([0, 2], 1, 11),
    ]  # fmt: skip


def test_tiles_are_even_and_at_most_32_mib():
    [plan] = plan_dense(make_features([256] * 513), 65536, 65536)
    assert (plan.layout.tile_features, plan.layout.features_per_checksum, plan.layout.chunks) == (257, 1, 513)


def test_tiny_columns_share_checksums_within_a_tile():
    [plan] = plan_dense(make_features([256] * 27), 200, 65536, chunk_features=12)
    assert plan.layout.first_features(np.arange(plan.layout.chunks + 1)).tolist() == [0, 5, 10, 12, 17, 22, 24, 27]


@pytest.mark.parametrize(
    ("features", "is_sparse", "chunk_rows", "expected"),
    [
        (256, False, None, 1 << 16),
        (100, False, None, 1 << 18),
        (1, False, None, 1 << 20),
        (1, True, None, 1 << 16),
        (1, False, 100_000, 100_096),
        (1, True, 100_000, 1 << 16),
    ],
)
def test_rows_of_a_block(features, is_sparse, chunk_rows, expected):
    table = dataclasses.replace(make_features([256] * features), omitted_bin=np.full(features, is_sparse - 1))
    assert block_rows_for(10**9, table, chunk_rows) == expected
