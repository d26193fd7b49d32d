"""A store of format 2, which every later release must open. Never write the files in format_2 again.

The store has `TABLE`. Its first 256 rows were binned with chunk_rows=128, and then the other rows were appended, which
renumbered `dense` in an array that supersedes its first one. `fine` was appended last, in an uncompressed feature
table.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm_storage import Store
from store_samples import read_bins

STORE = Path(__file__).with_name("format_2") / "store.zarr"
ROWS = np.arange(360)
TABLE = pd.DataFrame(
    {
        "y": ROWS % 40 == 1,
        "flag": ROWS % 2,
        "dense": np.where(ROWS < 256, ROWS % 3 * 2, ROWS % 5),
        **{f"steady_{step}": ROWS // step % 4 for step in range(1, 8)},
        "sparse_0": np.where(ROWS % 20, 0, 4),
        **{f"sparse_{index}": np.where(index == ROWS % 40, ROWS // 40 % 7 + 1, 0) for index in range(1, 9)},
        "ones": np.where(ROWS % 50, 1, ROWS // 50 % 5 + 2),
        "fine": ROWS * 7 % 60,
    },
    dtype=float,
)


def assert_holds(store, table):
    assert store.verify(threads=1) == []
    assert store.features.names == list(table.columns[1:])
    np.testing.assert_array_equal(store.read_column("label"), table["y"])
    for feature, (bins, name) in enumerate(zip(read_bins(store), table.columns[1:], strict=True)):
        assert len(set(bins)) == table[name].nunique()
        np.testing.assert_array_equal(bins, store.features.edges_of(feature).searchsorted(table[name]))


def test_the_store_opens():
    store = Store.open(STORE)
    assert (store.format_version, store.fingerprint) == (2, "f95895af0cac466b")
    assert store.features.omitted_bin.tolist() == [
        -1,
        -1,
        -1,
        -1,
        -1,
        -1,
        -1,
        -1,
        -1,
        -1,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        1,
        -1,
    ]
    assert store.outline([19]).edges_of(19)[-2:].round(1).tolist() == [58.5, np.inf]
    assert store.feature_bytes.sum() == pytest.approx(store.nbytes - 256 * 2 / 8)  # The superseded bins are dead.
    assert_holds(store, TABLE)


def test_the_store_trains():
    params = {"objective": "binary", "min_data_in_leaf": 1, "verbosity": -1}
    model = oocgbm.train(params, oocgbm.Dataset(STORE), 1)
    assert model.feature_name()[model.feature_importance("gain").argmax()] == "sparse_1"
    np.testing.assert_array_equal(model.predict(STORE) > 0.1, TABLE["y"])


def test_the_store_takes_an_append(tmp_path):
    path = shutil.copytree(STORE, tmp_path / "store")
    oocgbm.build_store(TABLE[100:110], path, {"append": True, "verbosity": -1})
    assert_holds(Store.open(path), pd.concat([TABLE, TABLE[100:110]]))
