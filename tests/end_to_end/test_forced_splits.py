"""Forced splits, and the factors on gains of categorical features: LightGBM's trees, in every mode."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import oocgbm
from option_samples import MULTICLASS, table_for
from training_samples import QUIET, first_difference, inner_nodes, least_budgets, trees_of

PARAMS = QUIET | {"num_leaves": 10, "min_data_per_group": 20, "categorical_feature": "2,5", "device_type": "cpu"}
LIGHTGBM = {"enable_bundle": False, "num_threads": 1, "force_row_wise": True}


def split(feature, threshold, **children):
    return {"feature": feature, "threshold": threshold, **children}


# Feature 1 has missing values, 2 is categorical, and the last split leaves fewer rows than `min_data_in_leaf`.
TOP = split(
    30, 9.7, left=split(1, 3, right=split(20, 0.2, left=split(21, 0.5))), right=split(2, 4, left=split(0, 5), right={})
)
# The second split has no rows on its right, so none after it is forced.
CUT_SHORT = split(30, 9, left=split(30, 15, left=split(7, 3)), right=split(31, 4))


@pytest.fixture
def forcing(tmp_path):
    def params_for(splits):
        (path := tmp_path / "forced.json").write_bytes(
            (splits if isinstance(splits, str) else json.dumps(splits)).encode()
        )
        return PARAMS | {"forcedsplits_filename": str(path)}

    return params_for


@pytest.mark.parametrize(
    ("splits", "options"),
    [
        (TOP, {}),
        (TOP, MULTICLASS),
        (TOP, {"path_smooth": 5, "max_delta_step": 0.8}),
        (TOP, {"feature_contri": [1, 0, 0.3, 1, 1, 4] + [1] * 34}),
        (TOP, {"zero_as_missing": True, "categorical_feature": ""}),
        (
            split(30, 9, left=split(1, 3), right=split(0, 4)),
            {"lambda_l2": 20, "min_gain_to_split": 2, "boost_from_average": False},
        ),
        (CUT_SHORT, {}),
    ],
)
def test_the_trees_are_lightgbms(splits, options, forcing, device_type):
    params = forcing(splits) | options
    X, y, _ = table_for(params, 3000)
    ours = oocgbm.train(params | {"device_type": device_type}, oocgbm.Dataset(X, y), 4)
    categorical = [2, 5] if params.pop("categorical_feature") else []
    theirs = lightgbm.train(params | LIGHTGBM, lightgbm.Dataset(X, y, categorical_feature=categorical), 4)
    assert first_difference(lightgbm.Booster(model_str=ours.model_to_string()), theirs) is None
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=0, atol=1e-6)
    # LightGBM takes a forced root's value from an earlier node, which shows in its gain, and in smoothed ones below it.
    for mine, expected in () if "path_smooth" in options else zip(inner_nodes(ours), inner_nodes(theirs), strict=True):
        gains = [[node["split_gain"] for node in nodes[1:]] for nodes in (mine, expected)]
        assert gains[0] == pytest.approx(gains[1], rel=1e-3, abs=1e-4)


def tops(booster, count):
    return {tuple(node["split_feature"] for node in nodes[:count]) for nodes in inner_nodes(booster)}


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({"num_leaves": 3}, (30, 1)),
        ({"max_depth": 2}, (30, 1, 2)),
        ({"interaction_constraints": [[0, 3]]}, (30, 1, 2, 20, 0, 21)),
    ],
)
def test_forced_splits_yield_to_the_size_of_a_tree_but_not_to_interaction_constraints(options, features, forcing):
    booster = oocgbm.train(forcing(TOP) | options, oocgbm.Dataset(*table_for({}, 3000)[:2]), 3)
    assert tops(booster, 99) == {features}


def test_a_feature_whose_factor_is_0_or_less_is_never_chosen():
    data = oocgbm.Dataset(*table_for({}, 3000)[:2])
    assert oocgbm.train(PARAMS, data, 5).feature_importance()[:3].all()
    factors = [-1, 0, -0.5] + [1] * 37
    assert not oocgbm.train(PARAMS | {"feature_contri": factors}, data, 5).feature_importance()[:3].any()


def test_a_forced_split_keeps_a_monotone_constraint(forcing):
    x = np.random.default_rng(0).integers(0, 9, (1000, 1)).astype(float)
    params = forcing(split(0, 4)) | {"monotone_constraints": [1], "categorical_feature": ""}
    booster = oocgbm.train(params, oocgbm.Dataset(x, np.cos(x[:, 0]) - x[:, 0]), 3)
    assert np.diff(booster.predict(np.arange(9.0)[:, None])).min() >= 0
    assert tops(booster, 1) == {(0,)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, (X, y, _) = tmp_path_factory.mktemp("forced") / "store", table_for(MULTICLASS, 4000)
    X[:, 20] *= X[:, 39] == 0
    shape = {"chunk_rows": 1000, "chunk_features": 1, "categorical_feature": "2,5"}
    oocgbm.build_store((scipy.sparse.csr_matrix(np.tile(X, 5)), y), path, QUIET | shape)
    return path


@pytest.mark.parametrize(
    "options",
    [
        MULTICLASS | {"bagging_fraction": 0.8, "bagging_freq": 1},
        {"feature_fraction": 0.1, "use_quantized_grad": True, "num_grad_quant_bins": 64},
        {"working_set_features": 2, "working_set_refresh": 2},
        {"working_set_rows": 0.8, "working_set_refresh": 2},
    ],
    ids=["classes", "drawn features", "working features", "working rows"],
)
def test_modes_budgets_workers_and_resuming_give_one_model(options, forcing, store, client, paging_device, tmp_path):
    params = forcing(TOP) | options
    expected = oocgbm.train(params | {"look_ahead": False}, oocgbm.Dataset(store), 5)
    assert tops(expected, 3) == {(30, 1, 2)}
    paged = params | {"device_type": paging_device, "look_ahead": True}
    paged |= least_budgets(paged, oocgbm.Dataset(store))
    assert trees_of(oocgbm.train(paged, oocgbm.Dataset(store), 5)) == trees_of(expected)
    if paging_device == "cpu":
        params |= {"checkpoint_dir": tmp_path / "saved", "look_ahead": True}
        learner = "data" if "working_set_rows" in options else "feature"
        oocgbm.train(params | {"tree_learner": learner}, oocgbm.Dataset(store), 3, client=client)
        resumed = oocgbm.train(params | {"tree_learner": "data"}, oocgbm.Dataset(store), 5, client=client)
        assert (resumed.report["resumed_from"], trees_of(resumed)) == (3, trees_of(expected))
        with pytest.raises(oocgbm.InputError, match="a change in forcedsplits_filename"):
            oocgbm.train(params | forcing(CUT_SHORT), oocgbm.Dataset(store), 6)


FRAME = pd.DataFrame({"age": np.arange(600) % 50, "town": np.resize(["Ur", "Uruk", "Kish"], 600), "same": 1.0})


def train_on_frame(params):
    labels = np.random.default_rng(0).normal(size=600)
    return oocgbm.train(
        params | {"categorical_feature": "", "verbosity": 0}, oocgbm.Dataset(FRAME, labels).construct(), 2
    )


@pytest.mark.parametrize("impossible", [split("same", 1), split("town", "Babylon"), split("age", 1e300)])
def test_names_serve_too_and_a_split_that_no_bin_allows_ends_the_forced_ones(impossible, forcing, caplog):
    text = "\ufeff" + json.dumps(split("town", "Kish", left=split("age", 7), right=impossible, note=1), indent=1)
    booster = train_on_frame(forcing(text.replace("\n", "\r\n")))
    for root, second, *_ in inner_nodes(booster):
        assert (root["threshold"], second["threshold"]) == (
            str(booster.category_codes()["town"]["Kish"]),
            pytest.approx(7.5),
        )
    assert "forced.json, right: no bin of" in caplog.text
    assert "the key 'note' is ignored" in caplog.text


@pytest.mark.parametrize(
    ("splits", "options", "message"),
    [
        ('{"feature": 0,\n}', {}, "line 2: this is not JSON"),
        ([split(0, 1)], {}, "the root: expected a feature and a threshold"),
        (split(0, 9, left=split(0, 3, right={"feature": 0})), {}, r"left\.right: expected a feature and a threshold"),
        (split(3, 1), {}, "features 0 to 2, and no feature 3"),
        (split("size", 1), {}, "no feature named 'size'"),
        (split(0, "old"), {}, "is not a finite number"),
        (split(0, 1), {"ignore_column": "age"}, "'age' is ignored"),
        ({}, {"forcedsplits_filename": "absent.json"}, r"absent\.json"),
        ({}, {"feature_contri": [1, 2]}, "feature_contri has 2 entries for 3 features"),
    ],
)
def test_a_wrong_file_or_list_is_refused(splits, options, message, forcing):
    with pytest.raises(oocgbm.ParameterError, match=message):
        train_on_frame(forcing(splits) | options)
