"""A study bins and loads its data once, whatever becomes of its trials."""

import numpy as np
import pytest

import oocgbm
import oocgbm.datasets.base
from training_samples import least_budgets, mixed_table, trees_of

optuna = pytest.importorskip("optuna")


def with_train(params, train_set, valid_set, callback):
    oocgbm.train(params | {"objective": "binary"}, train_set, 4, [valid_set], callbacks=[callback])


def with_cv(params, train_set, valid_set, callback):
    oocgbm.cv(params | {"objective": "binary"}, train_set, 4, nfold=2, callbacks=[callback])


def with_an_estimator(params, train_set, valid_set, callback):
    model = oocgbm.OOCGBMClassifier(n_estimators=4, class_weight="balanced", **params)
    model.fit(train_set, eval_X=valid_set, callbacks=[callback])


@pytest.mark.parametrize(("run", "stores"), [(with_train, 2), (with_cv, 1), (with_an_estimator, 2)])
def test_a_study_with_pruning_bins_and_loads_once(run, stores, device_type, monkeypatch):
    binned, bin_on_the_way = [], oocgbm.datasets.base.bin_on_the_way
    monkeypatch.setattr(oocgbm.datasets.base, "bin_on_the_way", lambda *args: binned.append(1) or bin_on_the_way(*args))
    X, y = mixed_table(1500, 40, seed=1, classes=2)
    train_set, valid_set = oocgbm.Dataset(X[:1000], y[:1000]), oocgbm.Dataset(X[1000:], y[1000:])

    def objective(trial):
        def prune(env):
            trial.set_user_attr("report", dict(env.model.report))
            trial.set_user_attr("loss", env.evaluation_result_list[0][2])
            trial.report(trial.user_attrs["loss"], env.iteration)
            if trial.should_prune():
                raise optuna.TrialPruned

        params = {
            "learning_rate": trial.suggest_float("learning_rate", 0.001, 0.5),
            "num_leaves": trial.suggest_int("num_leaves", 2, 12),
            "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 1, 150),
            "bagging_fraction": trial.suggest_float("bagging_fraction", 0.5, 1),
            "bagging_freq": trial.number % 2,
            "feature_fraction": trial.suggest_float("feature_fraction", 0.5, 1),
        }
        run(params | {"device_type": device_type, "verbosity": -1}, train_set, valid_set, prune)
        return trial.user_attrs["loss"]

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=optuna.pruners.MedianPruner(1))
    for learning_rate in (0.1, 0.001, 0.5, 0.001, 0.5):
        study.enqueue_trial({"learning_rate": learning_rate})
    study.optimize(objective, n_trials=5)

    assert [trial.state.name for trial in study.trials[:3]] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert len(binned) == stores
    first, *later = (trial.user_attrs["report"] for trial in study.trials)
    assert first["bytes_from_disk"] >= first["store_bytes"] > 0
    assert [(report["bytes_from_disk"], report["bytes_scanned"]) for report in later] == [(0, 0)] * 4


@pytest.mark.parametrize("paging_device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_trials_that_overflow_the_gpu_do_not_read_the_store_again(paging_device):
    X, y = mixed_table(40_000, 6, seed=2)
    data = oocgbm.Dataset(np.tile(X.astype(np.float32), 20), y, params={"chunk_rows": 4096})
    params = {"device_type": paging_device, "verbosity": -1}
    params["gpu_memory"] = least_budgets(params, data)["gpu_memory"] + 10**6
    first, second, third = (oocgbm.train(params | {"num_leaves": leaves}, data, 1) for leaves in (2, 8, 2))
    assert second.report["bytes_scanned"] > second.report["store_bytes"]
    assert [model.report["bytes_from_disk"] > 0 for model in (first, second, third)] == [True, False, False]
    assert trees_of(third) == trees_of(first)
