"""Checkpoints and `input_model`: a run that is cut anywhere goes on to the trees of an unbroken one."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from oocgbm_storage import Store
from training_samples import ONE_SPLIT, QUIET, least_budgets, mixed_table, objective_for, sparse_signal, trees_of

RANDOM = QUIET | {"bagging_fraction": 0.7, "bagging_freq": 3, "feature_fraction": 0.5, "num_leaves": 7}
MODES = {
    "plain": {},
    "look-ahead": {"look_ahead": True},
    "features": {"working_set_features": 40, "path_smooth": 3},
    "rows": {"working_set_rows": 0.3},
    "both": {"working_set_features": 0.2, "working_set_rows": 900},
}

# The simulated GPU pages through every tier that the CPU does, so the CPU needs only one mode.
in_every_mode = pytest.mark.parametrize(
    ("paging_device", "mode"),
    [
        ("cpu", "both"),
        *(("simulated", mode) for mode in MODES),
        *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in MODES),
    ],
    indirect=["paging_device"],
)


class Crash(Exception):
    pass


def crash_after(rounds):
    def callback(env):
        if env.iteration + 1 == rounds:
            raise Crash

    return callback


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    X, y = mixed_table(3000, 400, seed=0, classes=3)
    X[:, 5] = np.nan_to_num(X[:, 0] * 17 % 1) * 12 // 1
    path = tmp_path_factory.mktemp("resume") / "store.zarr"
    oocgbm.build_store((X, y), path, QUIET | {"chunk_rows": 700, "chunk_features": 64, "categorical_feature": [5]})
    return path


def run(path, params, rounds, **options):
    return oocgbm.train({"rows": "0:2500", "valid_rows": "2500:"} | params, oocgbm.Dataset(path), rounds, **options)


@in_every_mode
def test_every_mode_resumes_on_another_device_and_budget(table, tmp_path, paging_device, mode):
    params = RANDOM | MODES[mode] | objective_for(3) | {"working_set_refresh": 4, "device_type": "cpu"}
    unbroken = run(table, params, 11)
    elsewhere = params | {"device_type": paging_device}
    tight = least_budgets(elsewhere, oocgbm.Dataset(table), run=lambda budgets: run(table, budgets, 1))
    saving, before = {"checkpoint_dir": tmp_path}, 0
    for rounds, settings in [(1, params), (3, elsewhere | tight), (4, elsewhere), (7, params), (11, elsewhere | tight)]:
        resumed = run(table, settings | saving, rounds)
        assert (resumed.report["resumed_from"], len(resumed.report["round_seconds"])) == (before, rounds - before)
        before = rounds
    assert resumed.model_to_string() == unbroken.model_to_string()
    assert resumed.report["metrics"] == unbroken.report["metrics"]
    assert resumed.feature_importance("gain").tolist() == unbroken.feature_importance("gain").tolist()


@in_every_mode
def test_a_resume_reads_the_store_at_most_once(tmp_path, paging_device, mode, monkeypatch):
    X, y = sparse_signal(3000, 1280, seed=1, useful=300)
    oocgbm.build_store((X, y), tmp_path / "store", QUIET | {"chunk_rows": 1536, "chunk_features": 128, "max_bin": 20})
    params = QUIET | MODES[mode] | {"num_leaves": 16, "working_set_refresh": 9, "feature_fraction": 0.3}
    saving, data = {"checkpoint_dir": tmp_path / "saved"}, oocgbm.Dataset(tmp_path / "store")
    used = oocgbm.train(params | saving | {"device_type": "cpu"}, data, 12).feature_importance().nonzero()[0]
    assert len(set(used // 32)) > 15

    def stop_at_once(env):
        raise Crash(env.model.report)

    stop_at_once.before_iteration = True
    params["device_type"] = paging_device
    tight = least_budgets(params, data)
    reads, read_chunks = [], Store.read_chunks

    def note_read(store, block, chunks, out, **options):
        reads.extend((block, chunk) for chunk in chunks)
        return read_chunks(store, block, chunks, out, **options)

    monkeypatch.setattr(Store, "read_chunks", note_read)
    with pytest.raises(Crash) as crash:
        oocgbm.train(params | saving | tight, oocgbm.Dataset(tmp_path / "store"), 13, callbacks=[stop_at_once])
    (report,) = crash.value.args
    assert report["resumed_from"] == 12
    assert 2 * 15 < len(reads) == len(set(reads))
    assert mode != "plain" or report["bytes_scanned"] <= report["store_bytes"]


def test_seven_rounds_resumed_to_twenty_stop_early_where_an_unbroken_run_does(table, tmp_path):
    params = RANDOM | {"learning_rate": 0.9, "early_stopping_round": 8, "device_type": "cpu"}
    unbroken, history = run(table, params, 20, keep_training_booster=True), {}
    assert 7 < unbroken.current_iteration() < 20
    assert run(table, params | {"checkpoint_dir": tmp_path}, 7).report["rounds"] == 7
    for _ in range(2):  # the second time there is nothing left to do
        options = {"callbacks": [oocgbm.record_evaluation(history)], "keep_training_booster": True}
        resumed = run(table, params | {"checkpoint_dir": tmp_path}, 20, **options)
        assert (trees_of(resumed), history) == (trees_of(unbroken), unbroken.report["metrics"])
        assert (resumed.best_iteration, resumed.best_score) == (unbroken.best_iteration, unbroken.best_score)
    assert resumed.report["round_seconds"] == []
    assert trees_of(run(table, params | {"checkpoint_dir": tmp_path}, 4)) == trees_of(run(table, params, 4))


def test_callbacks_carry_on_where_they_were(table, tmp_path):
    seen, params = [], RANDOM | {"device_type": "cpu"}

    def own(env):
        seen.append(env.iteration)
        if env.iteration == 1:
            env.model.reset_parameter({"lambda_l2": 50})
        if env.iteration == 6:
            raise oocgbm.EarlyStopException(5, env.evaluation_result_list)

    callbacks = [oocgbm.reset_parameter(learning_rate=lambda index: 0.5 / (1 + index)), own]
    unbroken = run(table, params, 9, callbacks=callbacks)
    params["checkpoint_dir"] = tmp_path
    with pytest.raises(Crash):
        run(table, params, 9, callbacks=[*callbacks, crash_after(4)])
    for expected in ([4, 5, 6], [6]):
        seen.clear()
        assert run(table, params, 9, callbacks=callbacks).model_to_string(0) == unbroken.model_to_string(0)
        assert seen == expected


@pytest.mark.parametrize("mode", ["plain", "both"])
def test_cross_validation_resumes(table, tmp_path, mode):
    def folds(settings, rounds):
        params = RANDOM | MODES[mode] | {"working_set_refresh": 3, "device_type": "cpu"} | settings
        results = oocgbm.cv(
            params, oocgbm.Dataset(table), rounds, nfold=3, eval_train_metric=True, return_cvbooster=True
        )
        return [trees_of(booster) for booster in results.pop("cvbooster").boosters], results

    folds({"checkpoint_dir": tmp_path}, 5)
    assert folds({"checkpoint_dir": tmp_path}, 8) == folds({}, 8)
    with pytest.raises(oocgbm.InputError, match="change in the folds of the training data"):
        folds({"checkpoint_dir": tmp_path, "shuffle": False}, 8)


def test_an_automatic_working_set_keeps_its_size_under_another_budget(tmp_path):
    data = oocgbm.Dataset(*sparse_signal(3000, 1500, seed=4), params={"chunk_rows": 512})
    params = RANDOM | {"working_set_features": "auto", "device_type": "cpu", "checkpoint_dir": tmp_path}
    size = oocgbm.train(params | least_budgets(params, data), data, 2)._model.parameters["working_set_features"]
    fixed = oocgbm.train(RANDOM | {"working_set_features": size, "device_type": "cpu"}, data, 6)
    assert int(size) < 1500
    assert oocgbm.train(params, data, 6).model_to_string() == fixed.model_to_string()


def test_a_run_that_has_run_out_of_splits_stays_finished(tmp_path):
    data = oocgbm.Dataset(np.repeat([[0.0], [1.0]], 20, axis=0), np.repeat([0.0, 8.0], 20))
    first, second = (oocgbm.train(ONE_SPLIT | {"checkpoint_dir": tmp_path}, data, 5) for _ in range(2))
    assert (second.num_trees(), second.model_to_string()) == (1, first.model_to_string())


def two_points(tmp_path, labels=(0.0, 8.0)):
    data = np.repeat([[0.0], [1.0]], 20, axis=0), np.repeat(labels, 20)
    oocgbm.build_store(data, tmp_path / "store", ONE_SPLIT | {"overwrite": True})
    return oocgbm.Dataset(tmp_path / "store")


def test_one_round_and_one_more_from_input_model(tmp_path, device_type):
    params, data = ONE_SPLIT | {"learning_rate": 0.5, "device_type": device_type}, two_points(tmp_path)
    first = oocgbm.train(params, data, 1).save_model(tmp_path / "model.txt")
    second = oocgbm.train(params | {"input_model": tmp_path / "model.txt"}, data, 1)
    assert [model.predict(np.array([[0.0], [1.0]])).tolist() for model in (first, second)] == [[2, 6], [1, 7]]


def test_new_labels_after_a_checkpoint_are_named(tmp_path):
    params = ONE_SPLIT | {"learning_rate": 0.5, "checkpoint_dir": tmp_path / "saved"}
    oocgbm.train(params, data := two_points(tmp_path), 1)
    with pytest.raises(oocgbm.InputError, match="change in the labels of the training data"):
        oocgbm.train(params, data.set_label(np.arange(40.0)), 2)
    with pytest.raises(oocgbm.InputError, match="the labels of the training data, the store of the training data"):
        oocgbm.train(params, two_points(tmp_path, (1.0, 8.0)), 2)
    assert oocgbm.train(params, two_points(tmp_path), 2).predict(np.array([[0.0], [1.0]])).tolist() == [1, 7]


@pytest.mark.parametrize("classes", [1, 3])
def test_continuing_our_own_model_gives_the_trees_of_one_run(table, classes, paging_device):
    params = RANDOM | objective_for(classes) | {"device_type": paging_device, "early_stopping_round": 50}
    whole, start = run(table, params, 9), run(table, params | {"early_stopping_round": 0}, 4)
    continued = run(table, params, 5, init_model=start)
    assert (trees_of(continued), continued.best_iteration) == (trees_of(whole), whole.best_iteration)
    for name, values in whole.report["metrics"]["valid_rows"].items():
        assert continued.report["metrics"]["valid_rows"][name] == values[4:]


@pytest.mark.parametrize("options", [{}, {"zero_as_missing": True}])
def test_continuing_lightgbms_model_starts_from_its_predictions(options, device_type):
    X, y = mixed_table(2000, 12, seed=2)
    X[:, 3], X[::7, 4] = np.arange(2000) % 9, 0
    y += X[:, 3] % 2 + (X[:, 4] == 0)
    theirs = lightgbm.train(QUIET | options | {"max_bin": 40}, lightgbm.Dataset(X, y, categorical_feature=[3]), 8)
    params = QUIET | {"device_type": device_type, "num_leaves": 5, "training_metric": True}
    ours = oocgbm.train(params, oocgbm.Dataset(X, y, categorical_feature=[3]), 3, init_model=theirs)
    np.testing.assert_allclose(ours.predict(X, num_iteration=8), theirs.predict(X), rtol=0, atol=1e-12)
    predictions = lightgbm.Booster(model_str=ours.model_to_string()).predict(X)
    assert ours.best_score["training"]["l2"] == pytest.approx(np.mean((predictions - y) ** 2), rel=1e-12)
    assert (ours.num_trees(), np.mean((predictions - y) ** 2) < np.mean((theirs.predict(X) - y) ** 2)) == (11, True)


def test_a_model_that_does_not_fit_is_refused(table, tmp_path):
    X, y = mixed_table(300, 400, seed=3)
    other = oocgbm.train(QUIET, oocgbm.Dataset(X, y), 2)
    with pytest.raises(oocgbm.InputError, match="bin input_model="):
        run(table, QUIET, 1, init_model=other)
    with pytest.raises(oocgbm.InputError, match="input_model has 1 trees a round"):
        run(table, QUIET | objective_for(3), 1, init_model=other)


@pytest.mark.parametrize("classes", [1, 2, 3])
def test_initial_scores_are_used_as_lightgbm_does_and_survive_a_resume(tmp_path, classes):
    random = np.random.default_rng(classes)
    X, y = random.integers(0, 9, (3000, 5)).astype(float), random.integers(0, max(classes, 2), 3000)
    scores = np.squeeze(random.normal(size=(3000, 3 if classes == 3 else 1)) + X[:, :1] / 4)
    params = QUIET | objective_for(classes) | {"num_leaves": 4, "training_metric": True}
    theirs = lightgbm.train(params, lightgbm.Dataset(X, y, init_score=scores), 4)
    for rounds in (2, 4):
        ours = oocgbm.train(params | {"checkpoint_dir": tmp_path}, oocgbm.Dataset(X, y, init_score=scores), rounds)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=0, atol=1e-6)
