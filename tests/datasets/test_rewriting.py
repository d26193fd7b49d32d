"""`oocgbm rewrite` keeps the bins and all that goes with them, for the whole store or for some rows and features."""

import itertools
import os
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store, mixed_table, stored_bins
from command_line import call, contents, error_of, succeeded
from oocgbm.errors import InputError
from oocgbm_storage import Appender, Store
from training_samples import QUIET, trees_of

RELEASES = Path(__file__).parents[1] / "releases"
NAMES = [f"x{column}" for column in range(14)]
ROLES = {"label": "y", "id_column": "id", "weight": "w", "group": "q", "init_score_column": "s", "keep_columns": "part"}


def rewritten(store, path, *settings):
    succeeded(call("rewrite", store.path, "-o", path, *settings))
    copy = Store.open(path)
    assert (copy.verify(), copy.format_version, copy.row_segments) == ([], 2, 1)
    return copy


def append(source, store, how=True, **params):
    oocgbm.build_store(source, store.path, {"append": how, **params})
    return Store.open(store.path)


def trained(store, *valid, **params):
    params = QUIET | {"num_leaves": 7, "min_data_in_leaf": 5} | params
    return oocgbm.train(params, oocgbm.Dataset(store.path), 3, [oocgbm.Dataset(data.path) for data in valid])


@pytest.fixture
def frame():
    values, noise = mixed_table(600, len(NAMES))
    rows = np.arange(600)
    table = pd.DataFrame(values, columns=NAMES).assign(x12=np.array(["red", "green", "blue"])[rows * rows % 3])
    table.insert(2, "id", [f"{row:04}" for row in rows])
    table.insert(5, "y", np.where(rows % 50 == 7, np.nan, values[:, 0] + values[:, 3] + values[:, 13] + noise))
    table.insert(7, "w", 1 + rows % 3)
    table.insert(9, "part", np.where(rows % 3, "train", "test"))
    return table.assign(q=rows // 10, s=noise / 10)


@pytest.fixture
def grown(binned, frame, tmp_path):
    """A store of three files of rows, with skipped ones among them, and of two feature segments."""
    for start in (0, 200, 400):
        frame.drop(columns="x13")[start : start + 200].to_csv(tmp_path / f"{start}.csv", index=False)
    store = binned(tmp_path / "0.csv", missing_label="skip", chunk_rows=128, **ROLES)
    append(tmp_path / "400.csv", append(tmp_path / "200.csv", store))
    frame[["x13"]].to_csv(tmp_path / "x13.csv", index=False)
    return append(tmp_path / "x13.csv", store, "columns")


@pytest.mark.parametrize("release", ["0.1.0", "format_1"])
def test_a_store_of_format_1_is_converted_and_trains_the_same_trees(release, tmp_path):
    store = Store.open(RELEASES / release / "store.zarr")
    copy = rewritten(store, tmp_path / "copy")
    assert_same_store(copy, store)
    assert copy.features.names == store.features.names
    assert [copy.read_kept(name).to_pylist() for name in copy.kept_names] == [
        store.read_kept(name).to_pylist() for name in store.kept_names
    ]
    assert trained(copy).model_to_string() == trained(store).model_to_string()


def test_segments_become_one_and_everything_beside_the_bins_stays(grown, frame, tmp_path):
    copy, stored = rewritten(grown, tmp_path / "copy"), frame[frame["y"].notna()]
    assert_same_store(copy, grown)
    assert (copy.block_starts.tolist(), len(copy.manifest.feature_segments)) == ([0, len(stored)], 1)
    assert sorted(copy.columns) == ["init_score", "label", "query_sizes", "weight"]
    assert copy.read_kept("id").to_pylist() == stored["id"].tolist()
    np.testing.assert_array_equal(copy.read_skipped(0, copy.input_rows), frame["y"].isna())
    assert (copy.binning, copy.column_record) == (grown.binning, grown.column_record)
    assert trained(copy).model_to_string() == trained(grown).model_to_string()
    assert rewritten(copy, tmp_path / "again").fingerprint == copy.fingerprint


def test_a_copy_knows_its_input_files_and_takes_appends(grown, frame, tmp_path):
    copy = rewritten(grown, tmp_path / "copy")
    for name, how in (("200.csv", True), ("x13.csv", "columns")):
        assert append(tmp_path / name, copy, how).fingerprint == copy.fingerprint
    frame[200:450].to_csv(tmp_path / "200.csv", index=False)
    with pytest.raises(InputError, match="has been rewritten"):
        append(tmp_path / "200.csv", copy)
    more = frame[:100].assign(x1=-1, x12="violet")
    assert_same_store(append(more, copy), append(more, grown))


def test_a_copy_of_a_store_that_recorded_no_files_still_knows_their_rows(tmp_path):
    copy = rewritten(Store.open(RELEASES / "0.1.0" / "store.zarr"), tmp_path / "copy")
    assert append(RELEASES / "0.1.0" / "more.csv", copy, new_bins=False).fingerprint == copy.fingerprint


def test_validation_stores_serve_a_copy_as_they_did_the_original(binned, frame, tmp_path):
    table = frame[frame["y"].notna()][["y", "x0", "x1", "x3"]]
    store = binned(table[["y", "x0", "x1"]], label="y")
    valid = binned(table[["y", "x0", "x1"]][:90].assign(x1=1), reference=store.path)
    store = append(table[["y", "x0", "x1"]][:50].assign(x1=-1), store)
    copy = rewritten(store, tmp_path / "copy")
    assert trained(copy, valid).report["metrics"] == trained(store, valid).report["metrics"] != {}

    valid = binned(table[["y", "x0", "x1"]][:90], reference=store.path)
    store = append(pd.concat([table, table[:50]])[["x3"]], store, "columns")
    copy = rewritten(store, tmp_path / "wider")
    assert_same_store(
        append(table[["x3"]][:90], valid, "columns", reference=copy.path), binned(table[:90], reference=copy.path)
    )


@pytest.mark.parametrize("rows", ["105:333", "part==test"])
def test_some_rows_train_as_they_do_in_the_whole_store(grown, frame, tmp_path, rows):
    copy = rewritten(grown, tmp_path / "copy", f"rows={rows}")
    is_chosen = (frame["part"] == "test" if "part" in rows else frame.index.isin(range(105, 333)))[frame["y"].notna()]
    chosen = frame[frame["y"].notna()][is_chosen]
    np.testing.assert_array_equal(stored_bins(copy), stored_bins(grown)[is_chosen])
    assert copy.read_kept("id").to_pylist() == chosen["id"].tolist()
    assert copy.read_query_sizes().tolist() == chosen.groupby("q").size().tolist()
    assert trees_of(trained(copy)) == trees_of(trained(grown, rows=rows))
    assert append(frame[:20], copy).rows == len(chosen) + 19


def test_named_features_are_dropped_as_if_the_input_had_lacked_them(binned, frame, tmp_path):
    used, roles = ["x1", "x3", "x10", "x12"], ROLES | {"missing_label": "skip", "label": 5, "weight": 6}
    narrow = frame.drop(columns=[name for name in NAMES if name not in used])
    store, caps = binned(frame, max_bin_by_feature=list(range(10, 27)), **roles), [11, 13, 15, 21, 23, 25, 26]
    expected = binned(narrow, max_bin_by_feature=caps, **roles | {"label": 3, "weight": 3})
    copy = rewritten(store, tmp_path / "copy", "use_columns=" + ",".join(used))
    assert_same_store(copy, expected)
    assert (copy.features.names, copy.column_record) == (expected.features.names, expected.column_record)
    assert {
        key: value for key, value in copy.binning.items() if key != "drops_columns"
    }.items() <= expected.binning.items()

    model, from_whole = trained(copy), trained(store, use_columns=",".join(used))
    for data in (frame, narrow):
        np.testing.assert_array_equal(model.predict(data), from_whole.predict(frame))
    np.testing.assert_array_equal(model.predict(store.path), from_whole.predict(copy.path))
    assert_same_store(binned(frame, reference=copy.path, missing_label="skip"), copy)
    assert_same_store(append(frame[:60], copy), append(narrow[:60], expected))


def test_features_without_names_keep_their_positions(binned, tmp_path):
    X, y = mixed_table(500, 30)
    store = binned((X, y + X[:, 7]))
    copy = rewritten(store, tmp_path / "copy", "use_columns=0,7,20")
    expected = binned((X, y + X[:, 7]), use_columns="0,7,20")
    assert_same_store(copy, expected)
    assert copy.nbytes < store.nbytes / 3
    assert trees_of(trained(copy)) == trees_of(trained(store, use_columns="0,7,20"))
    assert_same_store(append((X[:50] + 1, y[:50]), copy), append((X[:50] + 1, y[:50]), expected))


def test_sparse_or_dense_follows_the_rows_that_are_copied(binned, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.integers(1, 200, (4000, 40)) * (
        rng.random((4000, 40)) < np.where(np.arange(4000) < 400, 0.9, 0.01)[:, None]
    )
    X[:, 0] = rng.integers(0, 200, 4000)
    store = append(X[400:], binned(X[:400]))
    copy = rewritten(store, tmp_path / "copy")
    assert (store.features.is_sparse.any(), copy.features.is_sparse.tolist()) == (False, [False] + [True] * 39)
    assert copy.nbytes == 4000 + 4 * np.count_nonzero(X[:, 1:])
    first = rewritten(copy, tmp_path / "first", "rows=:400")
    assert not first.features.is_sparse.any()
    np.testing.assert_array_equal(stored_bins(copy), stored_bins(store))
    np.testing.assert_array_equal(stored_bins(first), stored_bins(store)[:400])


def test_a_sparse_store_is_copied_without_a_dense_column(binned, tmp_path, monkeypatch):
    X = scipy.sparse.random(3000, 2000, 0.002, "csr", rng=0)
    store = binned((X, np.arange(3000.0)), chunk_rows=1024, min_data_in_bin=1)
    bins, data = stored_bins(store), oocgbm.Dataset(store.path)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "read_feature_bins", None)
        copy = rewritten(store, tmp_path / "copy", "rows=1000:")
        data.subset(range(0, 3000, 7)).save_binary(tmp_path / "saved")
        joined = oocgbm.Dataset(X[:, :9], params={"min_data_in_bin": 1}).construct().add_features_from(data)
    for made, expected in [
        (copy, bins[1000:]),
        (Store.open(tmp_path / "saved"), bins[::7]),
        (joined._constructed(), np.hstack([bins[:, :9], bins])),
    ]:
        np.testing.assert_array_equal(stored_bins(made), expected)
        assert made.nbytes == 4 * np.count_nonzero(expected)


def test_only_the_chosen_bins_are_read_and_damage_among_them_is_named(binned, tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).random((3 * 1024, 6)), columns=NAMES[:6])
    store = binned(X, chunk_rows=1024, chunk_features=1)
    expected = stored_bins(store)[1024:2048, [4]]
    (array,) = store.manifest.row_segments[0].bin_arrays()
    for feature, block in set(itertools.product(range(6), range(3))) - {(4, 1)}:
        (store.path / array.path / f"c/{feature}/{block}").write_bytes(bytes(1024))
    copy = rewritten(store, tmp_path / "copy", "rows=1024:2048", "use_columns=x4")
    np.testing.assert_array_equal(stored_bins(copy), expected)

    before = contents(tmp_path)
    for destination in (tmp_path / "new", copy.path, store.path):
        error = error_of(call("rewrite", store.path, "-o", destination, "use_columns=x4", "overwrite=true"))
        assert (f"{array.path}/c/4/0" in error.replace(os.sep, "/"), "'x4'" in error) == (True, True)
    assert (contents(tmp_path), (tmp_path / "new").exists()) == (before, False)


def test_the_memory_of_a_copy_does_not_follow_the_width_of_a_block(binned, tmp_path):
    X = np.random.default_rng(0).integers(0, 20, (8192, 3000), np.uint8)
    store = append(X[5000:], binned(X[:5000]))
    rewritten(store, tmp_path / "first", "rows=:1")  # This imports the command's modules.
    tracemalloc.start()
    try:
        succeeded(call("rewrite", store.path, "-o", tmp_path / "copy", "host_memory=10MB"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10e6 < store.nbytes / 2
    np.testing.assert_array_equal(stored_bins(Store.open(tmp_path / "copy")), X)
    assert "host_memory=8MB" in error_of(call("rewrite", store.path, "-o", tmp_path / "small", "host_memory=1MB"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{store} -o {store}", "overwrite=true"),
        ("{store} -o {store}/inner", "would overwrite or alter"),
        ("{store} -o {folder}", "holds other files"),
        ("{folder}/0.csv -o {new}", "is not a store"),
        ("{folder}/absent -o {new}", "does not exist"),
        ("{store} -o {new} rows=9999:", "rows are 0 to 599"),
        ("{store} -o {new} use_columns=x99", "x99"),
        ("{store} -o {new} max_bin=7", "max_bin=7 was given"),
        ("{store} -o {new} label=part", "does not apply"),
    ],
)
def test_a_refused_rewrite_changes_nothing(grown, tmp_path, words, message):
    before, paths = contents(tmp_path), {"store": grown.path, "folder": tmp_path, "new": tmp_path / "new"}
    assert message in error_of(call("rewrite", *(word.format(**paths) for word in words.split())))
    assert (contents(tmp_path), paths["new"].exists()) == (before, False)


def test_a_store_is_not_replaced_while_it_is_appended_to(grown):
    with Appender(grown.path):
        assert "writ" in error_of(call("rewrite", grown.path, "-o", grown.path, "overwrite=true"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_kill_at_any_step_of_a_rewrite_in_place_leaves_a_whole_store(binned, tmp_path, killed_command):
    old = append(np.array([[5.0, -3]]), binned(np.array([[1.0, 2]])))
    new, path, outcomes = rewritten(old, tmp_path / "new"), tmp_path / "store", []
    for step in itertools.count(0, 2):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(old.path, path)
        if (status := killed_command("rewrite", path, "-o", path, "overwrite=true", step=step)) == 0:
            break
        store = Store.open(path)
        assert (status, store.verify()) == (-signal.SIGKILL, [])
        outcomes.append({old.fingerprint: "old", new.fingerprint: "new"}[store.fingerprint])
        assert rewritten(store, path, "overwrite=true").fingerprint == new.fingerprint
        assert len(os.listdir(path)) == len(os.listdir(new.path))
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "new"]
