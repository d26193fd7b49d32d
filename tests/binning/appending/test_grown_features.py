"""Appended rows get the bins that they need, and so the model of a store that was binned at once."""

import functools
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import oocgbm
from binning_reference import assert_same_store, expected_bins, stored_bins
from command_line import contents
from oocgbm.binning.appending.grown_features import BinGrowth
from oocgbm.errors import InputError
from oocgbm_storage import Store, StoreWriter
from piece_samples import PARAMS, sample_frame, small_pieces, write_shards

NAN = np.nan
ONE_TREE = {
    "learning_rate": 1,
    "min_data_in_leaf": 5,
    "min_data_per_group": 1,
    "cat_smooth": 0,
    "cat_l2": 0,
    "verbosity": -1,
}


def append(source, store, **params):
    oocgbm.build_store(source, store.path, {"append": True, **params})
    return Store.open(store.path)


def trained(store, rounds=1, **params):
    return oocgbm.train(ONE_TREE | params, oocgbm.Dataset(store.path), rounds)


def labelled(*columns):
    """A frame for each list of values, 20 times over. Each value has a label of its own, in no order."""
    labels = {}
    for value in (value for values in columns for value in values):
        labels.setdefault(str(value), float(len(labels) * 7 % 11))
    return [pd.DataFrame({"y": [labels[str(value)] for value in values] * 20, "x": values * 20}) for values in columns]


@pytest.mark.parametrize(
    ("old", "new", "params"),
    [
        (["red", "blue"], ["green", "red", "grey"], {}),
        ([4, 9], [1, 4], {"categorical_feature": "x"}),
        ([NAN], [1, 4], {"categorical_feature": "x"}),
        ([NAN], ["red", "blue"], {}),
        ([0, 1], [NAN, 1], {}),
        ([0], [NAN], {}),
        ([0], [1], {}),
        ([0], [-1, 1, 2], {}),
        ([5], [7], {}),
        ([5], [3], {}),
        ([-5], [-7, -3, 0, 2], {}),
        ([5, NAN], [0, 3], {}),
        ([0, 1], [2], {"max_bin": 3}),
        ([0, 1, NAN], [0, 2], {}),
        ([0, 2], [1], {"max_bin": 3}),
        ([0, 2, 4], [1, 3], {}),
        ([0.1, 0.4, 0.9], [0.2, 0.3, 0.5], {}),
        ([-4, -2, 1], [-3], {}),
        ([NAN], [3, 4], {}),
        ([0, 1, 2], [-1], {}),
        ([1, 2], [np.inf, -np.inf], {}),
        ([0, 1], [-1, NAN, 2], {"zero_as_missing": True}),
        ([1, 2], [NAN, -1], {"use_missing": False}),
    ],
    ids=str,
)
def test_new_values_give_the_model_of_a_store_binned_at_once(binned, old, new, params):
    first, second = labelled(old, new)
    whole = pd.concat([first, second], ignore_index=True)
    store = binned(first, label="y", **params)
    earlier = trained(store)
    grown, at_once = append(second, store), binned(whole, label="y", **params)
    model, expected = trained(grown), trained(at_once).predict(whole[["x"]])
    if "zero_as_missing" not in params:
        np.testing.assert_allclose(expected, whole["y"], atol=1e-5)
    for data in (whole[["x"]], grown.path):
        np.testing.assert_allclose(model.predict(data), expected, atol=1e-5)
    np.testing.assert_array_equal(earlier.predict(grown.path), earlier.predict(whole[["x"]]))
    assert (grown.verify(), grown.features.num_bins.tolist()) == ([], at_once.features.num_bins.tolist())
    for field in ("minimum", "maximum", "missing"):
        assert getattr(grown.features, field).tolist() == getattr(at_once.features, field).tolist()


def test_a_column_that_is_empty_at_first_may_turn_to_text_late_in_a_file(binned, written):
    store = binned(written("first.csv", "y,x,z\n" + "0,,1\n" * 20))
    grown = append(written("more.csv", "y,x,z\n" + "0,,1\n" * 60_000 + "8,red,1\n" * 20), store)
    assert grown.features.categories == {0: ["red"]}
    assert trained(grown).predict(pd.DataFrame({"x": [None, "red"], "z": 1})) == pytest.approx([0, 8], abs=1e-4)


@pytest.mark.parametrize("ignored", ["note", "2"])
def test_ignored_columns_and_weights_stay_unread_beside_a_constant_that_comes_alive(binned, written, ignored):
    first = written("first.csv", "y,id,w,note,x,z\n" + "0,a,1,0,0,1\n" * 5)
    store = binned(first, id_column="id", weight="w", ignore_column=ignored)
    grown = append(written("more.csv", "y,id,w,note,x,z\n" + "1,b,2,3,4,1\n" * 5), store)
    assert grown.features.num_bins.tolist() == [1, 1, 2, 2]


def test_the_pre_filter_keeps_a_feature_that_has_come_alive(binned):
    rare = pd.DataFrame({"y": 0.0, "x": np.arange(1000) < 3})
    common = pd.DataFrame({"y": 8.0, "x": np.ones(5000, bool)})
    grown = append(common, binned(rare, label="y"))
    assert (grown.features.most_frequent_bin.tolist(), grown.features.num_bins.tolist()) == ([1], [2])
    assert trained(grown, min_data_in_leaf=500).predict(np.array([[0], [1]])) == pytest.approx([0, 8], abs=0.01)


@pytest.mark.parametrize("shift", [-50, 1])
def test_rows_beyond_the_range_of_a_continuous_column_are_told_apart(binned, shift):
    x = np.random.default_rng(0).random(4000) + 100 + shift * (np.arange(4000) >= 2000)
    y = np.sin(6 * x)
    store = binned((x[:2000, None], y[:2000]))
    edges, grown = store.features.edges, append((x[2000:, None], y[2000:]), store)
    assert np.isin(edges, grown.features.edges).all()
    np.testing.assert_array_equal(stored_bins(grown), expected_bins(grown.features, x[:, None]))
    assert np.std(trained(grown, 10).predict(x[:, None]) - y) < 0.02


@pytest.mark.parametrize("step", [1, -1])
def test_appends_smaller_than_a_bin_do_not_all_share_the_outermost(binned, step):
    days = (1000 + step * np.arange(40.0)).repeat(20)[:, None]
    store = binned(days[:400], max_bin=8)
    for start in range(400, 800, 20):
        store = append(days[start : start + 20], store)
    bins = stored_bins(store)
    np.testing.assert_array_equal(bins, expected_bins(store.features, days))
    assert 60 <= np.bincount(bins[:, 0]).max() <= np.bincount(stored_bins(binned(days, max_bin=8))[:, 0]).max() + 20


def test_the_rarest_category_keeps_the_bin_that_its_old_rows_have(binned):
    towns = pd.DataFrame({"x": ["a"] * 600 + ["b"] * 395 + ["c"] * 5})
    grown = append(towns, binned(towns))
    assert grown.features.categories == binned(pd.concat([towns, towns])).features.categories == {0: ["a", "b"]}
    assert append(towns[-5:], grown).features.categories == {0: ["a", "b", "c"]}


@pytest.mark.parametrize("rows", [30, 300, 3000])
def test_old_rows_are_in_the_bins_of_their_values_after_any_appends(binned, rows):
    rng = np.random.default_rng(rows)
    kinds = [
        lambda n: rng.normal(size=n),
        lambda n: rng.standard_cauchy(n),
        lambda n: rng.integers(-20, 60, n),
        lambda n: rng.normal(size=n).round(1),
        lambda n: rng.exponential(size=n) * (rng.random(n) < 0.01),
        lambda n: rng.poisson(0.02, n) * rng.integers(1, 6, n),
        lambda n: np.where(rng.random(n) < 0.002, NAN, rng.binomial(2, 0.03, n)),
    ]
    values = np.column_stack([kind(4 * rows) for kind in kinds * 20]).astype(np.float64)
    store = binned(values[:rows])
    for start in range(rows, len(values), rows):
        store = append(values[start : start + rows], store)
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, values))


def test_full_bits_are_refused_unless_the_loss_is_accepted(binned):
    codes = pd.DataFrame({"x": np.arange(65_538)})
    store = binned(codes[:65_535], categorical_feature="x", min_data_in_bin=1, max_bin=65_535)
    store = append(codes[65_534:65_535], store)
    before = contents(store.path)
    with pytest.raises(InputError, match=r"more bins for 'x'.*new_bins=false"):
        append(codes[65_535:], store)
    assert contents(store.path) == before
    assert stored_bins(append(codes[65_535:], store, new_bins=False))[-3:, 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("values", [["red", "blue", "green"], [30, 10, 20]])
def test_a_store_of_a_frame_s_codes_takes_new_categories(tmp_path, values, as_file):
    first, second = labelled(values[:2], values[1:])
    oocgbm.Dataset(first[["x"]].astype("category"), first["y"]).save_binary(tmp_path / "store")
    second.to_csv(tmp_path / "more.csv", index=False)
    grown = append(tmp_path / "more.csv" if as_file else second, Store.open(tmp_path / "store"), label="y")
    predictions = trained(grown).predict(pd.DataFrame({"x": pd.Categorical(values)}))
    assert predictions == pytest.approx([0, 7, 3], abs=1e-5)


def test_a_new_value_has_no_place_among_ordered_categories(tmp_path):
    first, second = labelled(["low", "high"], ["medium"])
    ordered = first[["x"]].astype(pd.CategoricalDtype(["low", "high"], ordered=True))
    oocgbm.Dataset(ordered, first["y"]).save_binary(tmp_path / "store")
    with pytest.raises(InputError, match=r"'medium' in 'x'.*new_bins=false"):
        append(second, Store.open(tmp_path / "store"), label="y")


def validation_loss(store, valid):
    history = {}
    oocgbm.train(
        ONE_TREE,
        oocgbm.Dataset(store.path),
        1,
        valid_sets=[oocgbm.Dataset(valid.path)],
        callbacks=[oocgbm.record_evaluation(history)],
    )
    return history["valid_0"]["l2"][0]


@pytest.mark.parametrize(
    ("old", "new"), [(["a", "b"], ["c", "d", "e"]), ([1, 2], [NAN, -1]), ([0, 1, 2], [3])], ids=str
)
def test_an_older_validation_store_serves_where_its_rows_keep_their_meaning(binned, old, new):
    first, second = labelled(old, new)
    store = binned(first, label="y")
    exact = binned(first[first["x"] != old[-1]].assign(y=lambda frame: frame["y"] + 2), reference=store.path)
    doubtful = binned(second, reference=store.path)
    store = append(second, store)
    assert validation_loss(store, exact) == pytest.approx(4, abs=1e-4)
    with pytest.raises(InputError, match=r"has gained bins for 'x'.*bin it again with reference="):
        validation_loss(store, doubtful)
    assert validation_loss(store, binned(second, reference=store.path)) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("params", [{}, {"new_bins": True}])
def test_a_validation_store_still_serves_after_its_own_append(binned, params):
    first, second = labelled([0, 1], [-1, NAN, 2])
    store = binned(first, label="y")
    grown = append(second, binned(first, reference=store.path), **params)
    assert grown.features.same_bins(store.features) == (not params)
    whole = binned(pd.concat([first, second]), reference=store.path)
    assert validation_loss(store, grown) == validation_loss(store, whole) > 0


def test_a_validation_store_that_grew_wider_than_its_training_store_still_serves(binned):
    def table(categories):
        numbers = np.random.default_rng(0).integers(0, [12, categories, 12], (600, 3))
        frame = pd.DataFrame(numbers, columns=["a", "text", "b"]).assign(y=numbers.sum(axis=1))
        return frame.assign(text=[f"k{number}" for number in frame["text"]])

    store, parts = binned(table(10), label="y"), [table(10), table(30), table(10)]
    grown = binned(parts[0], reference=store.path)
    for part in parts[1:]:  # The last rows are stored in 8 bits, although none of their bins needs a new number.
        grown = append(part, grown, new_bins=True)
    assert (store.features.bits.tolist(), grown.features.bits.tolist()) == ([4, 4, 4], [4, 8, 4])
    assert validation_loss(store, grown) == validation_loss(store, binned(pd.concat(parts), reference=store.path))


def test_outputs_are_as_private_as_a_validation_store_that_was_renumbered(binned, tmp_path, request):
    request.addfinalizer(functools.partial(os.umask, os.umask(0o022)))
    first, second = labelled([1, 2], [NAN])
    store = binned(first, label="y")
    valid, store = binned(first, reference=store.path), append(second, store)
    for mode in (0o644, 0o600):
        (valid.path / "zarr.json").chmod(mode)
        data = oocgbm.Dataset(valid.path)
        oocgbm.train(ONE_TREE, oocgbm.Dataset(store.path), 1, [data])
        data.save_binary(tmp_path / str(mode))
        assert (tmp_path / str(mode) / "zarr.json").stat().st_mode == (valid.path / "zarr.json").stat().st_mode


def test_a_store_of_the_first_format_takes_new_values(tmp_path):
    fixtures = Path(__file__).parents[2] / "releases" / "format_1"
    store = Store.open(shutil.copytree(fixtures / "store.zarr", tmp_path / "store"))
    model = oocgbm.Booster(model_file=fixtures / "model.txt")
    before = model.predict(store.path)
    rows = pd.concat([pd.read_csv(fixtures / "rows.csv")] * 10).assign(colour="violet", flag=-1)
    grown = append(rows, store)
    assert (grown.features.categories[0][-1], grown.features.num_bins[-1], grown.verify()) == ("violet", 3, [])
    np.testing.assert_array_equal(model.predict(grown.path), np.append(before, model.predict(rows)))


@pytest.mark.parametrize("runner", ["threads", "cluster", "interrupted"])
def test_rows_in_pieces_give_the_same_store(binned, tmp_path, request, monkeypatch, runner):
    first = sample_frame(300)
    second = sample_frame(900).assign(x1=-2, x5=np.arange(900) % 3, x9=NAN, town="new town")
    expected, store = append(second, binned(first, **PARAMS), chunk_rows=256), binned(first, **PARAMS)
    table = write_shards(second, tmp_path / "table", ["csv", "parquet"], [600])
    client = request.getfixturevalue("client") if runner == "cluster" else None
    run = functools.partial(oocgbm.build_store, table, store.path, {"append": True, "chunk_rows": 256}, client=client)
    with small_pieces(60_000):
        if runner == "interrupted":
            with (
                patch.object(StoreWriter, "accept_tiles", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                run()
            monkeypatch.setattr(BinGrowth, "grow", None)  # The second run must go on with the bins of the first.
        run()
    assert_same_store(Store.open(store.path), expected)
    assert expected.features.categories[70][-1] == "new town"
