"""The code in docs/formats.md reads every kind of store, with zarr and pyarrow alone."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import oocgbm
from oocgbm_storage import Store
from store_samples import Sample, read_bins

TESTS = Path(__file__).parents[1]
PARAMS = {"label": "y", "min_data_in_bin": 1, "max_bin": 400, "verbosity": -1}


@pytest.fixture(scope="module")
def page():
    """The functions of the page's first example, without its last line, which calls them."""
    code = re.search(
        r"```python\n(.*?)\n[^\n]+\n```", (TESTS.parent / "docs/formats.md").read_text("utf-8"), re.DOTALL
    )[1]
    assert "oocgbm" not in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)
    exec(code, names := {})
    return names


def table_of(rows, seed, values=(1, 2, 3)):
    """Dense columns of each width, and sparse ones. In `ones`, the commonest value is not zero."""
    random = np.random.default_rng(seed)
    columns = {"y": random.normal(size=rows), "dense": random.choice(values, rows)}
    columns |= {f"dense_{count}": np.arange(rows) * 7 % count for count in (2, 16, 100, 300)}
    for index in range(16):
        columns[f"sparse_{index}"] = np.where(np.arange(rows) % 20 == index, np.arange(rows) // 20 % 18 + 1, 0)
    return pd.DataFrame(columns | {"ones": np.where(np.arange(rows) % 50, 1, random.choice(values, rows) + 1)})


def assert_page_reads(page, path, frame):
    """Each value must lie in the bin that the page's code gives for it."""
    np.testing.assert_array_equal(page["read_labels"](path), frame["y"])
    files = zarr.open(path, mode="r").attrs["oocgbm"]["feature_segments"]
    features = [row for file in files for row in pa.ipc.open_file(path / file["path"]).read_all().to_pylist()]
    assert [feature["name"] for feature in features] == list(frame.columns[1:])
    for number, feature in enumerate(features):
        expected = np.searchsorted(feature["edges"], frame[feature["name"]])
        np.testing.assert_array_equal(page["read_bins"](path, number), expected, err_msg=feature["name"])


def test_a_store_with_appended_rows_and_columns(page, tmp_path):
    # The new values come between the old ones, so stored bins are renumbered.
    first, later = table_of(720, 0, (1, 4)), table_of(360, 1, (1, 2, 3, 4))
    oocgbm.build_store(first, tmp_path, PARAMS | {"chunk_rows": 256, "chunk_features": 1})
    assert 10 < Store.open(tmp_path).features.is_sparse.sum() < 20
    oocgbm.build_store(later, tmp_path, {"append": True, "verbosity": -1})
    frame = pd.concat([first, later], ignore_index=True)
    more = table_of(len(frame), 2)[["dense", "sparse_3", "sparse_4"]].add_prefix("new_")
    oocgbm.build_store(more, tmp_path, {"append": "columns", "verbosity": -1})
    assert_page_reads(page, tmp_path, frame.join(more))


def test_sparse_tiles_of_several_slabs(page, tmp_path, monkeypatch):
    monkeypatch.setattr("oocgbm_storage.sparse_layout.TILE_BYTES", 2000)
    sample = Sample.mixed(1100, [200] * 20 + [65536], density=0.2)
    store = sample.write(tmp_path, chunk_rows=1024)
    assert list(tmp_path.glob("entries-*/tile-2-0"))
    for feature in store.features.sparse_features:
        np.testing.assert_array_equal(page["read_bins"](tmp_path, feature), sample.bins[feature])


def test_a_superseded_feature(page):
    rows = np.arange(360)
    expected = np.where(rows < 256, rows % 3 * 2, rows % 5)
    np.testing.assert_array_equal(page["read_bins"](TESTS / "releases/format_2/store.zarr", 1), expected)


def test_format_1(page):
    counts, rows = [17] * 33 + [300, 3, 2], np.arange(130)
    for feature in (0, 31, 32, 33, 34, 35):
        expected = (7 * rows + feature) % counts[feature]
        np.testing.assert_array_equal(page["read_bins"](TESTS / "storage/format_1.zarr", feature), expected)


def test_format_1_with_appended_rows(page, tmp_path):
    path = shutil.copytree(TESTS / "releases/format_1/store.zarr", tmp_path / "store")
    before = read_bins(Store.open(path))
    oocgbm.build_store(TESTS / "releases/format_1/rows.csv", path, {"append": True, "verbosity": -1})
    assert Store.open(path).format_version == 2
    for feature, bins in enumerate(before):
        np.testing.assert_array_equal(page["read_bins"](path, feature), np.r_[bins, bins[:8]])
