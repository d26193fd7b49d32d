import pytest

from oocgbm_storage.sparsity import choose_sparse
from store_samples import make_features


@pytest.mark.parametrize(
    ("bin_counts", "density", "omitted"),
    [
        ([2, 2, 256, 256], [0.03, 0.032, 0.001, 0.24], [1, -1, 1, 1]),  # An entry takes 32 bits.
        ([300, 300, 300], [0, 0.24, 0.26], [1, 1, -1]),
        ([256, 256, 256, 256], [0, 1, 1, 1], [-1] * 4),  # The table would shrink by only a quarter.
        ([256, 256, 16], [0, 1, 1], [1, -1, -1]),
    ],
)
def test_features_are_sparse_where_that_saves_enough(bin_counts, density, omitted):
    table = choose_sparse(make_features(bin_counts), [1] * len(density), density)
    assert table.omitted_bin.tolist() == omitted
    assert table.density.tolist() == pytest.approx(
        [1 if bin_ < 0 else share for share, bin_ in zip(density, omitted, strict=True)]
    )
