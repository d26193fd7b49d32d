import dataclasses

import numpy as np
import pytest

from oocgbm_storage.sparse_layout import plan_sparse
from store_samples import make_features


def sparse_table(bin_counts, density):
    layout = {
        "omitted_bin": np.zeros(len(bin_counts), np.int32),
        "density": np.float32(density) * np.ones(len(bin_counts)),
    }
    return dataclasses.replace(make_features(bin_counts), **layout)


def test_bundles_have_about_256_entries_or_one_feature():
    whole, last = plan_sparse(sparse_table([2] * 12, [1 / 16] * 5 + [1 / 4] + [1 / 16] * 6), 2 * 1024 + 10, 1024)
    assert whole.bundles.first_features.tolist() == [0, 4, 5, 6, 9]
    assert last.bundles.first_features.tolist() == [0]
    assert (whole.layout.blocks, last.layout.first_row, last.layout.block_rows) == (2, 2048, 10)


def test_a_wide_feature_shrinks_only_the_bundles_near_it():
    bin_counts = [2] * 40_000
    bin_counts[123] = 65536
    [plan] = plan_sparse(sparse_table(bin_counts, 0), 100, 65536)
    first, bits, _ = plan.bundles
    assert (np.diff(first, append=40_000) <= 2 ** (16 - bits.astype(int))).all()
    assert bits[first == 123].tolist() == [16]
    assert len(first) < 20


def test_an_entry_is_its_feature_row_and_bin():
    [plan] = plan_sparse(sparse_table([2, 5, 3], 0), 65536, 65536)
    assert plan.bundles.encode(np.array([2]), np.array([65535]), np.array([1])).tolist() == [0b10_1111111111111111_001]


def test_tiles_hold_at_most_32_mib_of_expected_entries():
    [plan] = plan_sparse(sparse_table([256] * 1200, 0.125), 65536, 65536)
    assert plan.bundles.slab_starts.tolist() == [0, 600, 1200]


def test_a_longer_block_is_refused():
    with pytest.raises(ValueError, match="at most 65536 rows"):
        plan_sparse(sparse_table([2], 0), 65537, 1 << 17)
