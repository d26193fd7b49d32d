import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from oocgbm_storage import FeatureTable, Store, StoreError, is_store
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.manifest import read_manifest
from oocgbm_storage.repeat import repeat_rows
from oocgbm_storage.transaction import Transaction
from store_samples import MIXED_BINS, Sample, files_in, make_features


def test_attributes(tmp_path):
    Sample.random(300).write(tmp_path, chunk_rows=100, chunk_features=60)
    store = Store.open(tmp_path)
    assert (store.path, store.rows, store.nbytes) == (tmp_path, 300, 13 * (300 * (2 + 1 + 1) + 150 + 2 * 75 + 2 * 38))
    assert (store.binning, store.columns) == ({"max_bin": 300}, ("label",))
    assert (store.generation, store.format_version) == (1, 2)
    np.testing.assert_array_equal(store.block_starts, np.array([0, 128, 256, 300], np.int64), strict=True)


@pytest.mark.parametrize(("rows", "chunk_rows"), [(300, 128), (40_000, None)])
def test_feature_bins_of_every_width(tmp_path, rows, chunk_rows):
    sample = Sample.random(rows, [65536, *MIXED_BINS])
    store = sample.write(tmp_path, chunk_rows=chunk_rows)
    chosen = [*range(len(sample.features) - 1, -1, -1), 3, 3]
    bins = np.hstack([store.read_feature_bins(block, chosen) for block in range(len(store.block_starts) - 1)])
    np.testing.assert_array_equal(bins, sample.bins[chosen].astype(np.uint16), strict=True)
    assert store.read_feature_bins(0, []).shape == (0, store.block_starts[1])
    assert store.verify() == []


def test_feature_bins_need_only_their_own_tiles(tmp_path):
    sample = Sample.random(10, [256] * 96)
    store = sample.write(tmp_path, chunk_features=32)
    for slab in (0, 2):
        next(tmp_path.glob(f"bins-*/c/{slab}/0")).unlink()
    np.testing.assert_array_equal(store.read_feature_bins(0, [32, 63]), sample.bins[[32, 63]])


@pytest.mark.parametrize("chunk_rows", [16_384, 200_000])
def test_any_range_of_any_column(tmp_path, chunk_rows):
    rows = 300_001
    sample = Sample.random(rows, [2])
    scores = np.arange(3.0 * rows).reshape(rows, 3)
    with sample.writer(tmp_path, chunk_rows=chunk_rows) as writer:
        sample.fill(writer)
        writer.write_column("init_score", 0, scores[:5])
        writer.write_column("init_score", 5, scores[5:])
        writer.write_column("query_sizes", 0, [1, rows - 4, 3])
        store = writer.commit()
    for start, stop in [
        (0, rows),
        (0, 0),
        (rows, rows),
        (5, 5),
        (16_383, 32_769),
        (131_071, 250_000),
        (rows - 1, rows),
    ]:
        np.testing.assert_array_equal(store.read_column("label", start, stop), sample.labels[start:stop], strict=True)
        np.testing.assert_array_equal(store.read_column("init_score", start, stop), scores[start:stop], strict=True)
    assert store.read_column("query_sizes").tolist() == [1, rows - 4, 3]


def test_bad_requests_are_refused(tmp_path):
    store = Sample.random(10).write(tmp_path)
    with pytest.raises(StoreError, match="no column 'weight'; it has label"):
        store.read_column("weight", 0, 1)
    with pytest.raises(IndexError, match="rows 5 to 11"):
        store.read_column("label", 5, 11)


def test_threads_share_a_store(tmp_path):
    sample = Sample.mixed(5000)
    store = sample.write(tmp_path, chunk_rows=1000)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(sample.assert_stored_in, [Store.open(store.path)] * 12))


def test_a_store_outlives_a_change_of_working_folder(tmp_path, monkeypatch):
    sample = Sample.random()
    monkeypatch.chdir(tmp_path)
    store = sample.write("store")
    monkeypatch.chdir(tmp_path / "store")
    sample.assert_stored_in(store)


def append(path, donor, merge):
    """Grows a store as appending does: new parts move in, and the next manifest lists both old and new."""
    old, new = read_manifest(LocalFolder(path)), read_manifest(LocalFolder(donor))
    with Transaction(path, overwrite=True) as transaction:
        for name in new.part_names():
            (donor / name).rename(path / name)
        transaction.commit(merge(old, new))


def more_rows(old, new):
    return dataclasses.replace(old, row_segments=old.row_segments + new.row_segments)


def more_features(old, new):
    pairs = zip(old.row_segments, new.row_segments, strict=True)
    return dataclasses.replace(
        old,
        feature_segments=old.feature_segments + new.feature_segments,
        row_segments=[dataclasses.replace(left, bins=left.bins + right.bins) for left, right in pairs],
    )


def test_a_grid_of_segments_reads_as_one_table(tmp_path):
    tables = [make_features(MIXED_BINS, "a"), make_features([3] * 5, "b"), make_features([256] * 128, "c")]
    whole = Sample.random(1001, features=FeatureTable.join(tables))
    feature_starts = [0, 104, 109, 237]
    for column, table in enumerate(tables):
        for row, (start, stop, chunk_rows) in enumerate([(0, 300, 128), (300, 301, None), (301, 1001, 512)]):
            bins = whole.bins[feature_starts[column] : feature_starts[column + 1], start:stop]
            part = tmp_path / f"{column}-{row}"
            Sample(table, bins, whole.labels[start:stop]).write(
                part, chunk_rows=chunk_rows, chunk_features=1 + 40 * row
            )
            if row:
                append(tmp_path / f"{column}-0", part, more_rows)
        if column:
            append(tmp_path / "0-0", tmp_path / f"{column}-0", more_features)

    store = Store.open(tmp_path / "0-0")
    assert store.generation == 5
    assert store.block_starts.tolist() == [0, 128, 256, 300, 301, 813, 1001]
    assert store.features.names == whole.features.names
    assert store.verify() == []
    whole.assert_stored_in(store)
    np.testing.assert_array_equal(store.read_column("label", 299, 303), whole.labels[299:303])
    np.testing.assert_array_equal(store.read_feature_bins(4, range(237)), whole.bins[:, 301:813])

    # A validation store for it is written in one go.
    validation = Sample.random(200, features=store.features)
    validation.assert_stored_in(validation.write(tmp_path / "validation"))


def test_segments_that_do_not_fit_are_not_committed(tmp_path):
    sample = Sample.random()
    sample.write(tmp_path / "store")
    Sample.random(301, [2]).write(tmp_path / "other")
    with pytest.raises(ValueError, match="do not cover its rows"):
        append(tmp_path / "store", tmp_path / "other", more_features)
    sample.assert_stored_in(Store.open(tmp_path / "store"))


def test_kept_columns_have_a_place_and_are_verified(tmp_path):
    sample = Sample.random(2)
    sample.write(tmp_path / "store")
    ids, sink = pa.table({"id": ["a", None]}), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, ids.schema) as file:
        file.write_table(ids)
    manifest = read_manifest(LocalFolder(tmp_path / "store"))
    with Transaction(tmp_path / "store", overwrite=True) as transaction:
        entry = transaction.write_arrow("kept", 2, [sink.getvalue()])
        segment = dataclasses.replace(manifest.row_segments[0], kept={"id": [entry]})
        transaction.commit(dataclasses.replace(manifest, row_segments=[segment]))
    store = Store.open(tmp_path / "store")
    sample.assert_stored_in(store)
    assert store.fingerprint != manifest.fingerprint
    assert repeat_rows(store, tmp_path / "twice", 2).verify() == []
    (store.path / entry.path).unlink()
    assert [str(problem) for problem in store.verify()] == [f"{store.path / entry.path} is missing"]


def test_a_reader_says_when_its_store_was_replaced(tmp_path):
    store = Sample.random().write(tmp_path)
    Sample.random(seed=1).write(tmp_path, overwrite=True)
    with pytest.raises(StoreError, match="was replaced while it was in use"):
        store.read_column("label")


def test_what_is_not_a_store(tmp_path):
    (tmp_path / "file.csv").write_text("1,2\n")
    (tmp_path / "empty").mkdir()
    (tmp_path / "oocgbm.zarr").mkdir()
    (tmp_path / "oocgbm.zarr/zarr.json").write_text('{"zarr_format": 3, "node_type": "group", "attributes": {}}')
    messages = {
        "absent": "does not exist",
        "file.csv": "a store is a folder",
        "empty": "zarr.json is missing",
        "oocgbm.zarr": "oocgbm did not write",
    }
    for name, message in messages.items():
        assert not is_store(tmp_path / name)
        with pytest.raises(StoreError, match=message):
            Store.open(tmp_path / name)


def test_reading_changes_no_file_and_imports_nothing_heavy(tmp_path):
    Sample.random().write(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *files_in(tmp_path)]}
    script = """
import sys, oocgbm_storage
assert "pyarrow" not in sys.modules
store = oocgbm_storage.Store.open(sys.argv[1])
store.read_feature_bins(0, [0]), store.read_column("label"), store.verify()
assert not {"zarr", "pandas", "numba", "oocgbm", "oocgbm_kernels"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *files_in(tmp_path)]} == before
