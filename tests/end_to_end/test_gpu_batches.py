"""Batches that are on the GPU go through every option of binning as the same rows on the host do."""

import numpy as np
import pytest

import oocgbm
from oocgbm_storage import Store
from training_samples import QUIET, least_budgets, mixed_table, trees_of


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return pytest.importorskip(request.param)


def test_skipped_kept_and_appended_batches_give_the_store_and_the_trees_of_a_table(xp, tmp_path):
    X, y = mixed_table(3000, 50, seed=0)
    X[:, 3], y[::17] = np.arange(3000) % 7, np.nan
    options = QUIET | {"missing_label": "skip", "keep_columns": "4", "categorical_feature": "3", "chunk_rows": 512}

    def in_batches(*arrays):
        parts = [slice(0, 700), slice(700, None)]
        return lambda: (tuple(xp.asarray(array[rows]) for array in arrays) for rows in parts)

    for name, given in {"table": lambda *arrays: arrays, "batches": in_batches}.items():
        oocgbm.build_store(given(X[:2000], y[:2000]), tmp_path / name, options)
        oocgbm.build_store(given(X[2000:], y[2000:]), tmp_path / name, options | {"append": True})
    table, batches = (Store.open(tmp_path / name) for name in ("table", "batches"))
    assert (batches.rows, batches.fingerprint) == (np.isfinite(y).sum(), table.fingerprint)
    np.testing.assert_array_equal(batches.read_kept("kept_4").to_numpy(), X[np.isfinite(y), 4])

    expected = trees_of(oocgbm.train(QUIET | {"device_type": "cpu"}, oocgbm.Dataset(table.path), 3))
    params, data = QUIET | {"device_type": "cpu" if xp is np else "cuda"}, oocgbm.Dataset(batches.path)
    assert trees_of(oocgbm.train(params | least_budgets(params, data), data, 3)) == expected
