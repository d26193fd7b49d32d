"""`cv(fpreproc=...)`, against LightGBM and against training each fold alone."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from long_runs import before_round, once
from oocgbm.boosting.trainer import Trainer
from oocgbm.runtime.faults import DamagedCache
from training_samples import QUIET, trees_of

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(0, 20, (900, 5)).astype(float)
Y = np.digitize(X[:, 0] - X[:, 1] + 4 * RANDOM.normal(size=900), [-3, 3]).astype(float)
FOLDS = [(np.arange(300), np.arange(300, 900)), (np.arange(300, 900), np.arange(300))]
PARAMS = QUIET | {"num_leaves": 5, "num_threads": 1}


def with_own_settings(training, test, params):
    """Changes the labels of the subsets, and the parameters by the fold's size."""
    is_small = training.construct().num_data() == 300
    training.set_label(2 * training.get_label()).set_weight(1 + training.get_label())
    return training, test, params | ({"eta": 0.3, "num_leaves": 3} if is_small else {"eta": 0.6, "lambda_l2": 9})


def with_new_features(training, test, params):
    """Makes new Datasets, with a column more for one fold, and turns the run into a classification."""
    library, width = oocgbm if isinstance(training, oocgbm.Dataset) else lightgbm, 1 + len(training.used_indices) // 600
    tables = [data.construct().get_data() for data in (training, test)]
    first, second = (np.column_stack([table[:, 0] - table[:, 1], table[:, :width]]) for table in tables)
    training = library.Dataset(first, training.get_label(), params=QUIET)
    classes = {"objective": "multiclass", "num_class": 3}
    return training, library.Dataset(second, test.get_label(), training), params | classes


def squares(scores, data):
    return scores - data.get_label(), np.ones(len(scores))


def mean_label(predictions, data):
    return "label", float(data.get_label().mean()), False


def crossed(fpreproc, more=None, rounds=4, library=oocgbm, **arguments):
    data = library.Dataset(X, Y, free_raw_data=False)
    results = library.cv(
        PARAMS | (more or {}), data, rounds, FOLDS, fpreproc=fpreproc, return_cvbooster=True, **arguments
    )
    return results.pop("cvbooster"), results


def all_trees(model):
    return list(map(trees_of, model.boosters))


@pytest.mark.parametrize(
    ("fpreproc", "more", "arguments"),
    [
        (with_own_settings, {}, {"feval": mean_label, "eval_train_metric": True}),
        (with_own_settings, {"objective": squares, "metric": "l1"}, {}),
        (with_own_settings, {"early_stopping_round": 1}, {}),
        (with_own_settings, {}, {"callbacks": [oocgbm.reset_parameter(eta=[0.1, 0.2, 0.1, 0.1])]}),
        (with_new_features, {}, {}),
    ],
)
def test_the_folds_are_lightgbms(fpreproc, more, arguments, device_type):
    ours, our_results = crossed(fpreproc, more | {"device_type": device_type}, **arguments)
    theirs, results = crossed(fpreproc, more, library=lightgbm, **arguments)
    assert our_results == {name: pytest.approx(values, rel=1e-5, abs=1e-7) for name, values in results.items()}
    assert ours.best_iteration == theirs.best_iteration
    for one, other in zip(ours.boosters, theirs.boosters, strict=True):
        rows = X[:, : other.num_feature()]
        np.testing.assert_array_equal(one.predict(rows, pred_leaf=True), other.predict(rows, pred_leaf=True))
        np.testing.assert_allclose(one.predict(rows), other.predict(rows), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("more", [{}, {"bagging_fraction": 0.5, "bagging_freq": 1, "rows": "100:"}])
def test_changing_nothing_gives_the_folds_that_share_scans(more):
    start = oocgbm.train(PARAMS, oocgbm.Dataset(X, Y), 2)
    (separate, results), (shared, expected) = (crossed(each, more, init_model=start) for each in (lambda *f: f, None))
    assert (all_trees(separate), results) == (all_trees(shared), expected)


def test_a_fold_without_splits_ends_alone():
    def stunted(training, test, params):
        return training, test, params | {"min_gain_to_split": 1e9 * (training.num_data() == 300)}

    model, results = crossed(stunted)
    assert (model.current_iteration(), len(results["valid l2-mean"])) == ([1, 4], 4)


def test_a_cluster_gives_the_same_trees(client):
    assert all_trees(crossed(with_own_settings, client=client)[0]) == all_trees(crossed(with_own_settings)[0])


@pytest.mark.parametrize("fpreproc", [with_own_settings, with_new_features])
def test_an_interrupted_run_resumes_to_the_unbroken_one(fpreproc, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    def slow_down(env):
        if env.iteration == 0:
            env.model.reset_parameter({"learning_rate": 0.1})

    more = {"working_set_features": 2, "working_set_refresh": 3}
    unbroken, expected = crossed(fpreproc, more, 5, callbacks=[slow_down])
    more["checkpoint_dir"] = tmp_path
    with pytest.raises(KeyboardInterrupt):
        crossed(fpreproc, more, 5, callbacks=[slow_down, before_round(3, interrupt)])
    resumed, results = crossed(fpreproc, more, 5, callbacks=[slow_down])
    assert (resumed.report["resumed_from"], all_trees(resumed), results) == (2, all_trees(unbroken), expected)
    with pytest.raises(oocgbm.InputError, match=r"another run: .* in fold 0"):
        crossed(lambda *fold: fold, more, 5)


def test_damage_in_one_fold_is_healed(monkeypatch):
    def damage():
        raise DamagedCache("a bit has flipped")

    expected, boost, fail = all_trees(crossed(with_own_settings)[0]), Trainer.boost, once(damage)

    def boost_badly(trainer, *arguments):
        if trainer._round == 2 and trainer._spec.models[0].rows.count == 600:
            fail()
        return boost(trainer, *arguments)

    monkeypatch.setattr(Trainer, "boost", boost_badly)
    model, _ = crossed(with_own_settings)
    assert (all_trees(model), len(model.report["healed"])) == (expected, 1)


def test_the_folds_divide_the_budgets(paging_device, monkeypatch):
    planned, design = [], oocgbm.boosting.trainer.design_in_team
    monkeypatch.setattr(
        "oocgbm.boosting.trainer.design_in_team", lambda *given: planned.append(given[2]) or design(*given)
    )
    crossed(with_own_settings, {"device_type": paging_device, "host_memory": "200MB", "gpu_memory": "100MB"}, 1)
    gpu_bytes = None if paging_device == "cpu" else 50 * 10**6
    assert [(budgets.host_bytes, budgets.gpu_bytes) for budgets in planned] == [(100 * 10**6, gpu_bytes)] * 2
    tight = PARAMS | {"device_type": paging_device, "host_memory": 1000, "gpu_memory": 1000}
    with pytest.raises(oocgbm.ParameterError, match="the 2 folds divide the budgets"):
        oocgbm.cv(tight, oocgbm.Dataset(X, Y).construct(), 1, FOLDS, fpreproc=with_own_settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, params: (X, b, params), r"must return \(Dataset, Dataset, parameters\), not \(ndarray, Subset"),
        (lambda a, b, params: (a, b, {"objective": squares}), "give it in the parameters of cv"),
        (lambda a, b, params: (a, b, {"objective": "custom"}), "no objective function"),
        (lambda a, b, params: (a, b, {"metric": "l1" if a.num_data() == 300 else "l2"}), "l1 and fold 1 l2"),
    ],
)
def test_a_bad_result_is_refused(change, message):
    with pytest.raises(oocgbm.InputError, match=message):
        crossed(change)
