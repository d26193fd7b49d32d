"""Each objective and tree option against LightGBM, and what each promises of its trees."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from option_samples import DIRECTIONS, EXACT_OPTIONS, FEATURES, RANDOM_OPTIONS, SETS, table_for
from training_samples import QUIET, first_difference, inner_nodes, tree_field, trees_of

PARAMS = QUIET | {"num_leaves": 12, "min_data_in_leaf": 30}
# Column-wise, LightGBM takes the hessians of a weighted mape for constant.
PLAIN_LIGHTGBM = {"enable_bundle": False, "num_threads": 1, "force_row_wise": True}


def trained(options, rounds=4, rows=2000):
    X, y, _ = table_for(options, rows)
    return oocgbm.train(PARAMS | options, oocgbm.Dataset(X, y), rounds), X, y


@pytest.mark.parametrize("is_weighted", [True, False])
@pytest.mark.parametrize("name", EXACT_OPTIONS)
def test_the_first_trees_and_their_metric_are_lightgbms(name, is_weighted, device_type):
    params = PARAMS | EXACT_OPTIONS[name]
    X, y, weights = table_for(params, 2000, is_weighted)
    models = []
    for library, own in ((oocgbm, {"device_type": device_type}), (lightgbm, PLAIN_LIGHTGBM)):
        data = library.Dataset(X, y, weight=weights if is_weighted else None)
        models.append(library.train(params | own, data, 4, [data]))
    ours, theirs = models
    loaded = lightgbm.Booster(model_str=ours.model_to_string())
    assert first_difference(loaded, theirs) is None
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=0, atol=1e-6)
    np.testing.assert_allclose(ours.predict(X), loaded.predict(X), rtol=0, atol=1e-12)
    assert ours.best_score["training"] == pytest.approx(theirs.best_score["training"], rel=1e-6)


@pytest.mark.parametrize("name", RANDOM_OPTIONS)
def test_other_draws_learn_about_as_well_as_lightgbms(name):
    params = PARAMS | RANDOM_OPTIONS[name]
    categorical = [int(feature) for feature in params.pop("categorical_feature", "").split(",") if feature]
    X, y, _ = table_for(params, 6000)
    losses = []
    for library, own in ((oocgbm, {}), (lightgbm, PLAIN_LIGHTGBM)):
        data = library.Dataset(X[:4000], y[:4000], categorical_feature=categorical or "auto")
        model = library.train(params | own, data, 15, [data.create_valid(X[4000:], y[4000:])])
        losses += model.best_score["valid_0"].values()
    assert losses[0] == pytest.approx(losses[1], rel=0.08)


def test_goss_keeps_the_top_rows_and_weighs_a_draw_of_the_rest_up():
    options = {"data_sample_strategy": "goss", "learning_rate": 0.5, "top_rate": 0.1, "other_rate": 0.15}
    booster, *_ = trained(options, 4, 20_000)
    rows = [counts.sum() for counts in tree_field(booster, "leaf_count")]
    assert rows[:2] == [20_000, 20_000]
    for count, splits in zip(rows[2:], list(inner_nodes(booster))[2:], strict=True):
        assert count == pytest.approx(5000, abs=200)
        assert splits[0]["internal_weight"] == pytest.approx(2000 + (count - 2000) * 6, rel=1e-5)


def test_balanced_bagging_draws_each_class_at_its_own_rate():
    options = {"objective": "binary", "bagging_freq": 2, "pos_bagging_fraction": 0.9, "neg_bagging_fraction": 0.2}
    booster, _, y = trained(options | {"bagging_fraction": 0.5}, 3, 20_000)
    first, second, third = (counts.sum() for counts in tree_field(booster, "leaf_count"))
    assert first == second != third
    assert first == pytest.approx(0.9 * y.sum() + 0.2 * (1 - y).sum(), abs=200)


@pytest.mark.parametrize("options", [{}, {"extra_trees": True, "max_delta_step": 0.4}, {"objective": "poisson"}])
def test_predictions_follow_the_monotone_constraints(options):
    booster, X, _ = trained(options | {"monotone_constraints": DIRECTIONS, "learning_rate": 0.5}, 12)
    for feature in range(4):
        varied = np.repeat(X[None, :50], 30, axis=0)
        varied[:, :, feature] = np.arange(30)[:, None]
        steps = DIRECTIONS[feature] * np.diff(booster.predict(varied.reshape(-1, FEATURES)).reshape(30, 50), axis=0)
        assert steps.min() >= 0 < steps.max()


def test_no_branch_leaves_its_interaction_constraint():
    booster, *_ = trained({"interaction_constraints": SETS, "feature_fraction_bynode": 0.1}, 10)
    waiting, branches = [(tree["tree_structure"], set()) for tree in booster.dump_model()["tree_info"]], []
    for node, above in waiting:
        if "split_feature" in node:
            waiting += [(node[side], above | {node["split_feature"]}) for side in ("left_child", "right_child")]
        else:
            branches.append(above)
    assert all(any(branch <= set(members) for members in SETS) for branch in branches)
    assert {1, 2, 3} in branches


def test_each_node_draws_exactly_its_share_of_the_features():
    # The lowest of identical columns wins. Among 2 of 4, that is the first, second or third as 3 : 2 : 1.
    x = np.arange(2000.0)
    params = QUIET | {"feature_fraction_bynode": 0.5, "min_data_in_leaf": 5, "learning_rate": 0.01}
    booster = oocgbm.train(params, oocgbm.Dataset(np.tile(x[:, None], 4), x), 20)
    assert booster.feature_importance().tolist() == pytest.approx([300, 200, 100, 0], rel=0.2)


def test_extra_trees_spread_their_thresholds_evenly_and_follow_their_seed():
    x = np.arange(1000.0) % 11
    params = QUIET | {"extra_trees": True, "num_leaves": 2, "learning_rate": 1e-4}
    first, second = (
        [int(splits[0]["threshold"]) for splits in inner_nodes(oocgbm.train(own, oocgbm.Dataset(x[:, None], x), 180))]
        for own in (params, params | {"extra_seed": 7})
    )
    assert first != second
    assert np.bincount(first + second).tolist() == pytest.approx([40] * 9, abs=20)


def test_a_forest_can_be_continued_but_only_as_one():
    options = EXACT_OPTIONS["forest"]
    whole, X, y = trained(options, 5)
    part, *_ = trained(options, 2)
    continued = oocgbm.train(PARAMS | options, oocgbm.Dataset(X, y), 3, init_model=part)
    np.testing.assert_array_equal(continued.predict(X), whole.predict(X))
    with pytest.raises(oocgbm.InputError, match="only boosting=rf"):
        oocgbm.train(PARAMS | {"objective": "binary"}, oocgbm.Dataset(X, y), 1, init_model=part)


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"objective": "poisson"}, [1, 2, -1, 3], "row 2 .* is -1; with objective=poisson it must not be negative"),
        ({"metric": "gamma"}, [1, 2, 0, 3], "row 2 .* is 0; metric=gamma needs labels above 0"),
        ({"objective": "ova", "num_class": 2}, [0, 1, 0, 2], "row 3 .* from 0 to 1"),
        ({"objective": "lambdarank"}, [0, 1, 0, 1], "objective=lambdarank needs queries"),
        ({"objective": "custom"}, [0, 1, 0, 1], "needs a function"),
        ({"monotone_constraints": [1]}, [0, 1, 0, 1], "1 entries for 2 features"),
        ({"monotone_constraints": [0, 1], "categorical_feature": 1}, [0, 1, 0, 1], "feature 1 .* is categorical"),
        ({"interaction_constraints": [[0, 2]]}, [0, 1, 0, 1], "names feature 2"),
    ],
)
def test_what_does_not_suit_the_data_is_named(options, labels, message):
    with pytest.raises(oocgbm.InputError, match=message):
        oocgbm.train(QUIET | options, oocgbm.Dataset(np.arange(8.0).reshape(4, 2), labels), 1)


def test_a_draw_without_a_split_does_not_end_the_run():
    params = PARAMS | {"feature_fraction": 0.3, "interaction_constraints": [[0, 1]]}
    ours, X, y = trained(params, 30)
    theirs = lightgbm.train(params | PLAIN_LIGHTGBM, lightgbm.Dataset(X, y), 30)
    assert 5 < theirs.num_trees() < ours.num_trees() == 30
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)


def test_weights_that_are_all_one_are_no_weights():
    plain, X, y = trained(EXACT_OPTIONS["quantile"])
    weighted = oocgbm.train(PARAMS | EXACT_OPTIONS["quantile"], oocgbm.Dataset(X, y, weight=np.ones(len(y))), 4)
    assert weighted.model_to_string() == plain.model_to_string()
    with pytest.raises(oocgbm.InputError, match="below the range of float32"):
        oocgbm.train(PARAMS | EXACT_OPTIONS["l1"], oocgbm.Dataset(X, y, weight=np.full(len(y), 1e-40)), 1)


def test_goss_goes_before_balanced_bagging():
    both = RANDOM_OPTIONS["goss"] | {"neg_bagging_fraction": 0.9, "bagging_freq": 1}
    assert trees_of(trained(both)[0]) == trees_of(trained(RANDOM_OPTIONS["goss"])[0])


def test_a_working_set_takes_the_features_that_the_constraints_allow():
    options = {"interaction_constraints": [[30, 31]]}
    assert trees_of(trained(options | {"working_set_features": 4})[0]) == trees_of(trained(options)[0])


@pytest.mark.parametrize("objective", ["regression", lambda scores, data: (scores - data.get_label(), scores * 0 + 1)])
def test_the_intensity_metric_is_lightgbms_under_other_objectives(objective):
    X, y, weights = table_for({"objective": "cross_entropy"}, 2000)
    scores = []
    for library, own in ((oocgbm, {}), (lightgbm, PLAIN_LIGHTGBM)):
        data = library.Dataset(X, y, weight=weights)
        params = PARAMS | own | {"objective": objective, "metric": "xentlambda"}
        scores.append(library.train(params, data, 2, [data]).best_score["training"]["cross_entropy_lambda"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)


@pytest.mark.parametrize("name", ["objective", "metric"])
def test_an_exposure_of_0_is_refused(name):
    data = oocgbm.Dataset(np.eye(3), [0, 1, 0.5], weight=[1, 0, 1])
    with pytest.raises(oocgbm.InputError, match=f"weight of row 1 .* with {name}=cross_entropy_lambda"):
        oocgbm.train(PARAMS | {name: "xentlambda"}, data, 1)
