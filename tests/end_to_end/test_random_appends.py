"""After any appends of rows and columns, every cell is in the bin of its value, and the store serves as any other."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import oocgbm
from binning_reference import expected_bins, stored_bins
from command_line import contents
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.rewriting import rewrite_store
from oocgbm.params import Params
from oocgbm_storage import FeatureTable, Store
from oocgbm_storage.repeat import repeat_rows
from store_samples import Sample
from training_samples import QUIET, least_budgets, trees_of

BINNING = {"max_bin": 1000, "min_data_in_bin": 1, "missing_label": "skip"}
TRAINING = QUIET | {"num_leaves": 12, "min_data_in_leaf": 5, "min_data_per_group": 5, "device_type": "cpu"}
BATCHES, ROUNDS = 4, 3
RELEASES = Path(__file__).parents[1] / "releases"


def random_column(rng, sizes, may_change, zeros):
    """Of 1 to 16 bits. One that may change has new values, of any kind, in each batch. Most have this many `zeros`."""
    kind = rng.choice(["text", "codes", "continuous"], p=[0.1, 0.6, 0.3])
    count, low, missing, batches = rng.choice([1, 2, 3, 9, 40]), rng.integers(2), rng.choice([0, 0, 0.2]), []
    growth = rng.choice([1, 1, 10, 400])
    for rows in sizes:
        values = low + (count * rng.random(rows) if kind == "continuous" else rng.integers(0, count, rows))
        # Without a missing value, LightGBM's rule would give no bin to the rarest of many categories.
        share = max(missing, 0.1 * (kind == "text" and count > 9))
        batches.append(np.where(rng.random(rows) < share, np.nan, values))
        if may_change:
            count, low = count + growth * rng.integers(2), low - rng.choice([0, 0, 0, 2])
            missing = rng.choice([0, 0.2, 1], p=[0.5, 0.4, 0.1])
    column = pd.Series(np.concatenate(batches))
    if zeros and kind != "text" and rng.random() < 0.9:
        # Each value stays where it first occurs. One that came late could share a bin that is divided afterwards.
        is_first = ~column.duplicated() & (column.nunique() < 50)
        column = column.where(is_first | (rng.random(len(column)) > zeros), 0)
    return column.map("v{:.0f}".format, na_action="ignore") if kind == "text" else column


def grow_store(path, seed, widths, changing_share, zeros):
    """Returns the store and its input. The columns come in parts of these `widths`, between the batches of rows."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(200, 500, BATCHES)
    changes = rng.random(sum(widths)) < changing_share
    X = pd.DataFrame({f"x{number}": random_column(rng, sizes, one, zeros) for number, one in enumerate(changes)})
    y = pd.Series(np.where(rng.random(len(X)) < 0.05, np.nan, rng.normal(size=len(X))), name="y")
    shape = {"chunk_rows": int(rng.choice([128, 256])), "chunk_features": int(rng.choice([1, 60]))}
    added, have = iter(widths[1:]), widths[0]
    for batch, stop in enumerate(np.cumsum(sizes)):
        rows = pd.concat([y, X.iloc[:, :have]], axis=1)[stop - sizes[batch] : stop]
        oocgbm.build_store(rows, path, QUIET | shape | {"label": "y"} | ({"append": True} if batch else BINNING))
        if batch and (more := next(added, 0)):
            oocgbm.build_store(X.iloc[:stop, have : have + more], path, QUIET | {"append": "columns"})
            have += more
    return Store.open(path), X, y


def bins_of_values(table, X):
    bins = expected_bins(table, X.apply(pd.to_numeric, errors="coerce").to_numpy(float))
    for feature, values in table.categories.items():
        bins[:, feature] = pd.Index(values).get_indexer(X.iloc[:, feature]) + 1
    return bins


@pytest.mark.parametrize(
    ("seed", "widths", "changing_share", "zeros"),
    [(0, [3], 1, 0), (1, [40, 1, 20], 0.5, 0), (2, [40, 1, 20], 0.5, 0.97)],
)
def test_every_cell_is_in_the_bin_of_its_value(tmp_path, seed, widths, changing_share, zeros):
    grown, X, y = grow_store(tmp_path / "store", seed, widths, changing_share, zeros)
    assert grown.features.is_sparse.any() or not zeros
    for store in (grown, rewrite_store(grown.path, tmp_path / "copy", Params.parse(QUIET))):
        np.testing.assert_array_equal(stored_bins(store), bins_of_values(store.features, X[y.notna()]))
        np.testing.assert_array_equal(store.read_column("label"), y.dropna())
        np.testing.assert_array_equal(InputRows.of(store).staying.mask(0, len(y)), y.notna())
        assert store.verify() == []


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "first.csv"), ("format_1", "rows.csv")])
def test_a_store_of_format_1_keeps_its_files_and_its_meaning_through_any_appends(tmp_path, release, name):
    old = Store.open(shutil.copytree(RELEASES / release / "store.zarr", tmp_path / "store"))
    y, rng = np.random.default_rng(0).normal(size=old.rows), np.random.default_rng(1)
    model, tiles = trained(old, y), {path: data for path, data in contents(old.path).items() if "bins-" in str(path)}
    expected, rows = [model.predict(old.path)], pd.read_csv(RELEASES / release / name, na_values="-9")
    numerical = [name for name in rows.select_dtypes("number") if name in old.features.names]
    numerical = [name for name in numerical if old.features.edges_of(old.features.names.index(name)).size > 1]
    rare = {"rare": rng.integers(1, 99, old.rows) * (rng.random(old.rows) < 0.05), "bit": np.arange(old.rows) % 2}
    oocgbm.build_store(pd.DataFrame(rare), old.path, QUIET | {"append": "columns"})
    for batch in (1, 2, 3):
        more = rows.sample(200, replace=True, random_state=batch).assign(rare=-batch, bit=-batch)
        more[list(rng.choice(numerical, 2))] = -1000.0 * batch
        more.to_csv(path := tmp_path / f"{batch}.csv", index=False)
        oocgbm.build_store(path, old.path, QUIET | {"append": True})
        expected.append(model.predict(path))
    store = Store.open(old.path)
    assert (store.features.is_sparse[-2:].tolist(), store.verify()) == ([True, False], [])
    assert tiles.items() <= contents(store.path).items()
    np.testing.assert_array_equal(model.predict(store.path), np.concatenate(expected))
    added = np.append(rare["rare"], np.repeat([-1, -2, -3], 200))
    np.testing.assert_array_equal(
        stored_bins(store)[:, -2], store.features.edges_of(len(old.features)).searchsorted(added)
    )
    copy, y = rewrite_store(store.path, tmp_path / "copy", Params.parse(QUIET)), rng.normal(size=store.rows)
    assert trees_of(trained(store, y)) == trees_of(trained(copy, y))


@pytest.fixture(scope="module", params=[0, 0.97], ids=["dense", "sparse"])
def moved(request, tmp_path_factory):
    """A store with renumbered and widened features, its rows, labels that need those, and its bins written afresh."""
    folder = tmp_path_factory.mktemp("moved")
    store, X, y = grow_store(folder / "store", 5, [300, 30], 0.07, request.param)
    old, X = store.features, X[y.notna()]
    statistics = (old.missing, old.minimum, old.maximum, old.most_frequent_bin, old.split_support)
    table = FeatureTable.create(old.names, old.edges, old.edge_offsets, *statistics, categories=old.categories)
    bins, first = bins_of_values(table, X).T.astype(np.int64), bins_of_values(table, X[:150]).T
    changed = np.flatnonzero((bins.min(axis=1) < first.min(axis=1)) | (bins.max(axis=1) > 2 * first.max(axis=1) + 1))
    y = sum(bins[feature] != np.median(bins[feature]) for feature in changed).astype(float)
    afresh = Sample(table, bins, y).write(folder / "afresh", binning=store.binning)
    assert trained(afresh, y).feature_importance()[changed].sum() > 10
    return store, X, y, afresh


def trained(store, y, client=None, **params):
    return oocgbm.train(TRAINING | params, oocgbm.Dataset(store.path, y), ROUNDS, client=client)


MODES = [{}, {"look_ahead": True}, {"working_set_features": 60}]


@pytest.mark.parametrize(
    ("paging_device", "params"),
    [
        ("cpu", {}),
        *(("simulated", mode) for mode in MODES),
        *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in MODES),
    ],
    indirect=["paging_device"],
    ids=str,
)
def test_moved_features_give_the_same_trees_on_any_device(moved, paging_device, params):
    store, _, y, afresh = moved
    expected, params = trees_of(trained(afresh, y, **params)), params | {"device_type": paging_device}
    for budgets in ({}, least_budgets(TRAINING | params, oocgbm.Dataset(store.path, y))):
        assert trees_of(trained(store, y, **params, **budgets)) == expected


@pytest.mark.parametrize("learner", ["feature", "data"])
def test_moved_features_give_the_same_trees_on_a_cluster(moved, client, learner):
    store, _, y, afresh = moved
    assert trees_of(trained(store, y, client, tree_learner=learner)) == trees_of(trained(afresh, y))


def test_moved_features_are_predicted_and_binned_with_a_reference(moved, device_type, tmp_path):
    store, X, y, afresh = moved
    model, params = trained(afresh, y), QUIET | {"device_type": device_type}
    np.testing.assert_array_equal(model.predict(oocgbm.Dataset(store.path), **params), model.predict(X))
    oocgbm.build_store(X, tmp_path / "valid", params | {"reference": store.path})
    np.testing.assert_array_equal(stored_bins(Store.open(tmp_path / "valid")), stored_bins(store))


def test_moved_features_are_copied_whole(moved, tmp_path):
    store, *_ = moved
    bins, data = stored_bins(store), oocgbm.Dataset(store.path, params={"row_numbers": "stored"})
    data.subset(range(0, store.rows, 3)).save_binary(tmp_path / "saved")
    joined = oocgbm.Dataset(bins[:, :1] * 0.0).construct().add_features_from(data)
    for copy, expected in [
        (Store.open(tmp_path / "saved"), bins[::3]),
        (joined._constructed(), np.column_stack([np.zeros(len(bins)), bins])),
        (repeat_rows(store, tmp_path / "repeated", 2), np.tile(bins, (2, 1))),
    ]:
        np.testing.assert_array_equal(stored_bins(copy), expected)
        assert copy.verify() == []
