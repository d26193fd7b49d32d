import dataclasses

import numpy as np
import pytest

from oocgbm_storage import MISSING_NAN, MISSING_NONE, MISSING_ZERO, FeatureTable, Store
from oocgbm_storage.sparsity import choose_sparse
from store_samples import Sample, make_features


def test_a_feature_takes_the_fewest_bits_that_hold_its_bins():
    assert make_features([1, 300, 3, 20, 16, 2, 4, 257]).bits.tolist() == [1, 16, 2, 8, 4, 1, 2, 16]


def varied_table():
    return FeatureTable.create(
        ["naïve\n[b]", "", "zero", "colour", "code", "unseen"],
        [0.5, np.inf, np.inf, -1e-35, np.inf],
        [0, 2, 3, 5, 5, 5, 5],
        [MISSING_NAN, MISSING_NONE, MISSING_ZERO, MISSING_NAN, MISSING_NONE, MISSING_NAN],
        [-np.inf, np.nan, -3, 0, 0, 0],
        [7, np.nan, 0, 1, 2, 0],
        [2, 0, 1, 1, 0, 0],
        [0.5, 0, 0.125, 0.25, 0.1, 0],
        categories={3: ["red", "blå"], 4: [7, 2**40, 0, 1], 5: []},
    )


def assert_same_table(table, expected):
    for name in ["categorical", *(field.name for field in dataclasses.fields(FeatureTable))]:
        found, wanted = getattr(table, name), getattr(expected, name)
        if isinstance(wanted, np.ndarray):
            np.testing.assert_array_equal(found, wanted, strict=True, err_msg=name)
        else:
            assert found == wanted


def test_nan_and_categories_count_as_bins():
    table = varied_table()
    assert table.num_bins.tolist() == [3, 1, 2, 3, 5, 1]
    assert table.categorical.tolist() == [False, False, False, True, True, True]
    assert table.edges_of(2).tolist() == [-1e-35, np.inf]


def test_joined_tables_come_apart_again():
    parts = [make_features([256] * 33), varied_table(), make_features([2])]
    table = FeatureTable.join(parts)
    assert table.segment_starts.tolist() == [0, 33, 39, 40]
    assert table.categories[36] == ["red", "blå"]
    assert table.edges_of(35).tolist() == [-1e-35, np.inf]
    for segment, part in zip(table.segments(), parts, strict=True):
        assert_same_table(segment, part)


def test_taken_features_make_one_segment():
    joined = FeatureTable.join([make_features([5, 2]), varied_table()])
    assert_same_table(joined.take(range(2, 8)), varied_table())
    taken = joined.take([5, 4, 1])
    assert (taken.names, taken.categories) == (["colour", "zero", "f1"], {0: ["red", "blå"]})
    assert (taken.edges.tolist(), taken.edge_offsets.tolist()) == ([-1e-35, np.inf, 0.5, np.inf], [0, 0, 2, 4])


@pytest.mark.parametrize("segments", [1, 2])
def test_every_field_survives_a_store(tmp_path, segments):
    sparse = choose_sparse(varied_table(), [2, 0, 1, 1, 0, 0], [0.01, 0, 0.5, 0.02, 0.01, 0])
    table = FeatureTable.join([varied_table(), sparse][:segments])
    Sample.random(5, features=table).write(tmp_path)
    assert_same_table(Store.open(tmp_path).features, table)


def test_stores_with_one_table_share_its_memory(tmp_path):
    first, second = (Sample.random(seed=seed).write(tmp_path / str(seed)) for seed in range(2))
    assert first.features is second.features


def test_same_bins_ignores_names_and_segments():
    table = make_features([3, 4])
    assert table.same_bins(make_features([3, 4], prefix="other"))
    assert not table.same_bins(make_features([4, 3]))
    assert not table.same_bins(dataclasses.replace(table, edges=np.nextafter(table.edges, np.inf)))
    assert table.same_bins(FeatureTable.join([make_features([3]), make_features([4])]))
    assert not varied_table().same_bins(dataclasses.replace(varied_table(), categories={3: ["blå", "red"]}))


def test_bad_tables_are_refused():
    with pytest.raises(ValueError, match="'f1' has 65537 bins"):
        make_features([65536, 65537])
    with pytest.raises(ValueError, match="at least one feature"):
        FeatureTable.create([], [], [0], [], [], [], [], [])
    with pytest.raises(ValueError, match=r"edges must have shape \(2,\)"):
        FeatureTable.create(["a"], [np.inf], [0, 2], [0], [0], [0], [0], [0])
