"""`train`, called as a LightGBM user calls it."""

import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pytest

import oocgbm
from training_samples import ONE_SPLIT, QUIET, least_budgets, mixed_table, objective_for, tree_field, trees_of

SMALL = QUIET | {"num_leaves": 8, "min_data_in_leaf": 50}
ROWS = 2000


def integer_table(seed, classes=1):
    """LightGBM bins these features as we do, and holds these labels and weights exactly."""
    random = np.random.default_rng(seed)
    X = random.integers(-5, 9, (ROWS, 6)).astype(float)
    y = (X[:, 0] * X[:, 1] / 10 + X[:, 2] / 3 + 1.5 * random.normal(size=ROWS)).astype(np.float32)
    y = y if classes == 1 else np.searchsorted([0.5, 2][: classes - 1], y)
    return X, y, random.uniform(0.5, 2, ROWS).astype(np.float32)


def datasets(library, classes=1):
    """For training, and two for validation. Only the last is weighted."""
    (X, y, _), (first_X, first_y, _), (second_X, second_y, weights) = (integer_table(s, classes) for s in range(3))
    train = library.Dataset(X, y)
    return train, train.create_valid(first_X, first_y), library.Dataset(second_X, second_y, weight=weights)


def with_both(script):
    """What `script(library)` returns with us, and with LightGBM."""
    return script(oocgbm), script(lightgbm)


def flat(by_set):
    return {(name, metric): value for name, by_metric in by_set.items() for metric, value in by_metric.items()}


def assert_same_metrics(ours, theirs, tolerance=1e-6):
    assert list(flat(ours)) == list(flat(theirs))
    np.testing.assert_allclose(list(flat(ours).values()), list(flat(theirs).values()), rtol=tolerance)


@pytest.fixture
def params(device_type):
    return SMALL | {"device_type": device_type}


@pytest.fixture
def settings(params):
    """For each library. LightGBM stays on the CPU."""
    return {oocgbm: params, lightgbm: SMALL | {"num_threads": 1}}


@pytest.fixture
def logged(caplog):
    logger = logging.getLogger("oocgbm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("chosen", "names"),
    [([1], None), ([1, 2], None), ([1, 0, 2], None), ([1, 2], ["a", "b"]), ([2, 0], ["a", "b"]), ([1, 2], ["a"])],
    ids=str,
)
def test_validation_sets_have_lightgbms_names_and_order(chosen, names, settings):
    def script(library):
        sets, history = datasets(library), {}
        valid_sets, callbacks = [sets[index] for index in chosen], [library.record_evaluation(history)]
        return library.train(settings[library], sets[0], 3, valid_sets, names, callbacks=callbacks), history

    (ours, our_history), (theirs, their_history) = with_both(script)
    assert_same_metrics(our_history, their_history)
    assert_same_metrics(ours.best_score, theirs.best_score)
    assert ours.report["metrics"] == our_history
    assert ours.best_iteration == theirs.best_iteration


@pytest.mark.parametrize(
    ("classes", "metrics"),
    [(1, ["l2", "l1", "rmse"]), (2, ["auc", "binary_logloss", "binary_error"]), (3, ["multi_logloss", "multi_error"])],
)
def test_each_rounds_metrics_are_lightgbms_on_our_predictions(classes, metrics, params):
    X, y = mixed_table(3000, 12, seed=0, classes=classes)
    y, weights = y.astype(np.float32), np.random.default_rng(1).uniform(0.5, 2, len(y)).astype(np.float32)
    parts, job = {"training": slice(2000), "valid_1": slice(2000, None)}, objective_for(classes) | {"metric": metrics}
    sets = [oocgbm.Dataset(X[part], y[part], weight=weights[part]) for part in parts.values()]
    booster = oocgbm.train(params | job | {"bagging_fraction": 0.5, "bagging_freq": 1}, sets[0], 4, sets)

    for name, part in parts.items():
        for index in range(4):
            scores = booster.predict(X[part], num_iteration=index + 1, raw_score=True)
            judged = lightgbm.Dataset(X[part], y[part], weight=weights[part], init_score=scores, params=QUIET)
            judge = lightgbm.Booster(QUIET | job | {"num_threads": 1}, judged)
            expected = {metric: value for _, metric, value, *_ in judge.eval_train()}
            actual = {metric: values[index] for metric, values in booster.report["metrics"][name].items()}
            assert actual == pytest.approx(expected, rel=1e-9)


def test_the_training_metric_can_be_asked_for_by_parameter(params):
    (train, valid, _), (X, y, _) = datasets(oocgbm), integer_table(0)
    booster = oocgbm.train(params | {"is_training_metric": True}, train, 3, [valid])
    assert list(booster.best_score) == ["training", "valid_0"]
    assert booster.best_score["training"] == {"l2": pytest.approx(np.mean((booster.predict(X) - y) ** 2))}
    assert oocgbm.train(params, train, 3).report["metrics"] == {}
    assert oocgbm.train(params | {"metric": "None"}, train, 3, [valid]).report["metrics"] == {}


@pytest.mark.parametrize(
    ("rounds", "stopping", "as_callback"),
    [
        (60, {"early_stopping_round": 3}, None),
        (60, {"early_stopping_round": 3, "early_stopping_min_delta": 0.01, "first_metric_only": True}, None),
        (60, {}, {"stopping_rounds": 3}),
        (60, {}, {"stopping_rounds": 2, "min_delta": [0.05, 0.001]}),
        (40, {}, {"stopping_rounds": 50}),
    ],
    ids=str,
)
def test_early_stopping_picks_lightgbms_round(rounds, stopping, as_callback, settings):
    def script(library):
        sets, history = datasets(library), {}
        callbacks = [library.record_evaluation(history)]
        callbacks += [library.early_stopping(**as_callback, verbose=False)] if as_callback else []
        params = settings[library] | stopping | {"learning_rate": 0.6, "metric": ["l2", "l1"]}
        return library.train(params, sets[0], rounds, sets, callbacks=callbacks), history

    (ours, our_history), (theirs, their_history) = with_both(script)
    assert 1 < ours.best_iteration == theirs.best_iteration < len(our_history["valid_1"]["l2"]) < 60
    assert_same_metrics(our_history, their_history)
    assert_same_metrics(ours.best_score, theirs.best_score)
    X = integer_table(3)[0]
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-5)
    assert oocgbm.Booster(model_str=ours.model_to_string()).num_trees() == ours.best_iteration


def test_early_stopping_without_validation_data_is_refused(params):
    train = datasets(oocgbm)[0]
    with pytest.raises(ValueError, match="needs a validation set"):
        oocgbm.train(params | {"early_stopping_round": 3}, train)
    with pytest.raises(ValueError, match="needs a validation set"):
        oocgbm.train(params, train, callbacks=[oocgbm.early_stopping(3)])


def test_callbacks_are_called_as_lightgbm_calls_them(settings):
    def script(library):
        calls = []

        def spy(name, **attributes):
            def callback(env):
                results = env.evaluation_result_list and [result[:2] for result in env.evaluation_result_list]
                rounds = (env.iteration, env.begin_iteration, env.end_iteration, env.model.current_iteration())
                calls.append((name, *rounds, results, env.params["num_leaves"]))
                if name == "last" and env.iteration == 2:
                    raise library.EarlyStopException(1, env.evaluation_result_list)

            vars(callback).update(attributes)
            return callback

        train, valid, _ = datasets(library)
        spies = [spy("last", order=99), spy("plain"), spy("early", order=5), spy("before", before_iteration=True)]
        return library.train(settings[library], train, 5, [valid], callbacks=spies).best_iteration, calls

    ours, theirs = with_both(script)
    assert ours == theirs


def test_lightgbms_own_callbacks_work(params):
    def run(library):
        (train, valid, _), history = datasets(oocgbm), {}
        callbacks = [library.record_evaluation(history), library.early_stopping(2, verbose=False)]
        callbacks.append(library.reset_parameter(learning_rate=lambda index: 0.9**index))
        return oocgbm.train(params, train, 60, [valid], callbacks=callbacks).best_iteration, history

    ours, theirs = with_both(run)
    assert ours == theirs
    assert ours[0] > 0


def test_a_callback_can_predict_with_the_model_so_far(params):
    X, seen = integer_table(3)[0], []
    booster = oocgbm.train(params, datasets(oocgbm)[0], 3, callbacks=[lambda env: seen.append(env.model.predict(X))])
    np.testing.assert_array_equal(seen, [booster.predict(X, num_iteration=rounds) for rounds in (1, 2, 3)])


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [{"learning_rate": [0.5, 0.1, 1, 0.3]}, {"num_leaves": [8, 25, 3, 12]}, {"lambda_l2": [0, 100, 5, 0]}],
    ids=str,
)
def test_parameters_can_be_reset_between_rounds(schedule, paged, settings):
    data = {library: datasets(library)[0] for library in settings}
    if paged:
        settings[oocgbm] |= least_budgets(settings[oocgbm], data[oocgbm])

    def script(library):
        callbacks = [library.reset_parameter(**schedule)]
        return library.train(settings[library], data[library], 4, callbacks=callbacks)

    ours, theirs = with_both(script)
    assert [len(leaves) for leaves in tree_field(ours, "leaf_count")] == schedule.get("num_leaves", [8] * 4)
    X = integer_table(3)[0]
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-5)


@pytest.mark.parametrize("change", [{"objective": "binary"}, {"max_bin": 3}], ids=str)
def test_what_cannot_be_reset_is_refused(change, params):
    schedule = oocgbm.reset_parameter(**{name: [value] * 2 for name, value in change.items()})
    with pytest.raises(oocgbm.ParameterError, match=next(iter(change))):
        oocgbm.train(params, datasets(oocgbm, classes=2)[0], 2, callbacks=[schedule])


def test_rounds_in_the_parameters_win_and_the_parameters_are_left_alone(params):
    given = params | {"n_estimators": 2}
    assert oocgbm.train(given, datasets(oocgbm)[0], 9).num_trees() == 2
    assert given == params | {"n_estimators": 2}


def test_the_report(params, tmp_path):
    train, valid, _ = datasets(oocgbm)
    report = oocgbm.train(params | {"report": str(tmp_path / "report.json")}, train, 3, [valid]).report
    assert json.loads((tmp_path / "report.json").read_text()) == report
    on_gpu = params["device_type"] == "cuda"
    assert (report["device"], report["rounds"], report["resumed_from"]) == (params["device_type"], 3, 0)
    assert [seconds > 0 for seconds in report["round_seconds"]] == [True] * 3
    assert report["store_bytes"] == ROWS * 3  # six features of 4 bits
    assert 3 <= report["passes"] <= 3 * 7
    assert report["store_bytes"] <= report["bytes_scanned"] <= min(2 * report["store_bytes"], report["bytes_from_disk"])
    assert (report["bytes_to_device"] > 0, report["peak_gpu_bytes"] > 0) == (on_gpu, on_gpu)
    assert len(report["metrics"]["valid_0"]["l2"]) == 3


def test_bagging_draws_its_share_of_rows_anew_every_so_many_rounds(params):
    """Each row has its own feature, so a tree's features show its bag."""
    rows = 200
    data = oocgbm.Dataset(np.eye(rows), 1.01 ** np.arange(rows))
    params |= ONE_SPLIT | {"num_leaves": rows, "learning_rate": 1e-6, "bagging_fraction": 0.3}

    def bags(**changes):
        booster = oocgbm.train(params | changes, data, 4)
        assert all(leaves.max() == 1 for leaves in tree_field(booster, "leaf_count"))
        return [set(features) for features in tree_field(booster, "split_feature")]

    first, second, third, fourth = drawn = bags(bagging_freq=2)
    assert all(len(bag) == pytest.approx(0.3 * rows, abs=20) for bag in drawn)
    assert first == second
    assert third == fourth
    assert len(first & third) == pytest.approx(0.3**2 * rows, abs=12)
    assert bags(bagging_freq=2, bagging_seed=77)[0] != first
    without_frequency = oocgbm.train(params | {"num_leaves": 2}, data, 1)
    assert tree_field(without_frequency, "leaf_count")[0].sum() == rows


def test_each_tree_gets_its_own_share_of_the_features(params):
    X = np.random.default_rng(0).normal(size=(ROWS, 10))
    data = oocgbm.Dataset(X, X.sum(axis=1))
    params |= {"num_leaves": 31, "min_data_in_leaf": 5, "learning_rate": 0.01, "feature_fraction": 0.3}

    def draws(**changes):
        return [frozenset(used) for used in tree_field(oocgbm.train(params | changes, data, 20), "split_feature")]

    drawn = draws()
    assert {len(features) for features in drawn} == {3}
    assert len(set(drawn)) > 10
    assert frozenset.union(*drawn) == set(range(10))
    assert draws() == drawn
    assert draws(seed=5) != drawn != draws(feature_fraction_seed=5)


def test_a_second_run_on_a_dataset_starts_warm(params):
    X, y = mixed_table(5000, 100, seed=0)
    data = oocgbm.Dataset(X, y)
    cold, warm = (oocgbm.train(params, data, 2) for _ in range(2))
    assert trees_of(warm) == trees_of(cold)
    assert cold.report["bytes_from_disk"] >= cold.report["store_bytes"]
    assert warm.report["bytes_from_disk"] == warm.report["bytes_scanned"] == 0
    tuned = oocgbm.train(params | {"num_leaves": 31, "lambda_l2": 3}, data, 2, [data.create_valid(X[:50], y[:50])])
    assert tuned.report["bytes_from_disk"] < tuned.report["store_bytes"] / 10


@pytest.fixture
def store(tmp_path):
    oocgbm.build_store(mixed_table(20_000, 200, seed=0), tmp_path / "store", QUIET | {"chunk_rows": 4096})
    return tmp_path / "store"


@pytest.mark.parametrize("shares_the_dataset", [False, True])
def test_two_threads_can_train_at_once(shares_the_dataset, params, store):
    jobs = [params | least_budgets(params, oocgbm.Dataset(store)), params | {"num_leaves": 5, "feature_fraction": 0.5}]
    expected = [trees_of(oocgbm.train(job, oocgbm.Dataset(store), 4)) for job in jobs]
    sets = [oocgbm.Dataset(store)] * 2 if shares_the_dataset else [oocgbm.Dataset(store) for _ in jobs]
    in_step = threading.Barrier(2, timeout=60)

    def run(job, dataset):
        try:
            return trees_of(oocgbm.train(job, dataset, 4, callbacks=[lambda env: in_step.wait()]))
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            in_step.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, jobs, sets)) == expected


def test_threads_that_share_a_new_dataset_bin_it_once(params):
    """As a tuning library's threads do. A second binning would remove the store that the first is training on."""
    readers, second_reader = set(), threading.Event()

    def batches():
        readers.add(threading.get_ident())
        if len(readers) > 1:
            second_reader.set()
        second_reader.wait(0.2)
        yield integer_table(0)

    data = oocgbm.Dataset(batches)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: oocgbm.train(params, data, 2), range(2))
    assert len(readers) == 1
    assert trees_of(first) == trees_of(second)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failing_callback_leaves_the_datasets_usable(error, paged, params, store, tmp_path):
    train, valid = oocgbm.Dataset(store), oocgbm.Dataset(store)
    params |= {"scratch_dir": str(tmp_path)} | (least_budgets(params, train, [valid]) if paged else {})
    expected = oocgbm.train(params, oocgbm.Dataset(store), 2, [oocgbm.Dataset(store)])
    threads = set(threading.enumerate())

    def fail(env):
        raise error

    # The traceback stays alive, as it does in a notebook.
    with pytest.raises(error) as _raised:
        oocgbm.train(params | {"report": str(tmp_path / "report.json")}, train, 2, [valid], callbacks=[fail])
    assert list(tmp_path.iterdir()) == [store]
    # The pool that computes lasts as long as the process, and may have grown.
    shared = ("oocgbm-compute", "oocgbm-progress")
    assert all(thread.name.startswith(shared) for thread in set(threading.enumerate()) - threads)
    booster = oocgbm.train(params, train, 2, [valid])
    assert trees_of(booster) == trees_of(expected)
    assert booster.report["metrics"] == expected.report["metrics"]
    assert (booster.report["bytes_from_disk"] > 0) == paged


def test_training_ends_when_no_split_is_left(settings, logged):
    X, y = np.repeat([[0.0], [1.0]], 100, axis=0), np.repeat([0.0, 8.0], 100)

    def script(library):
        data, job = library.Dataset(X, y), {"learning_rate": 0.5, "min_gain_to_split": 100}
        return library.train(settings[library] | job | {"verbosity": 0 if library is oocgbm else -1}, data, 20)

    ours, theirs = with_both(script)
    assert ours.num_trees() == theirs.num_trees() == ours.report["rounds"] == len(ours.report["round_seconds"]) == 3
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-9)
    assert re.search("round 4.*no split", logged.text)


def test_early_stopping_names_its_round_when_no_split_is_left(params):
    X, y = np.repeat([[0.0], [1.0]], 100, axis=0), np.repeat([0.0, 8.0], 100)
    params |= {"learning_rate": 0.5, "min_gain_to_split": 100, "early_stopping_round": 10}
    booster = oocgbm.train(params, oocgbm.Dataset(X, y), 20, [oocgbm.Dataset(X, 8 - y)])
    assert (booster.best_iteration, booster.best_score["valid_0"]["l2"]) == (1, pytest.approx(36))
    assert booster.predict([[0], [1]]) == pytest.approx([2, 6])


@pytest.mark.parametrize("boost_from_average", [True, False])
@pytest.mark.parametrize("classes", [1, 2, 3])
def test_with_nothing_to_split_on_the_model_is_the_average(classes, boost_from_average, settings):
    y = integer_table(0, classes)[1]
    X, job = np.ones((len(y), 2)), objective_for(classes) | {"boost_from_average": boost_from_average}
    ours, theirs = with_both(lambda library: library.train(settings[library] | job, library.Dataset(X, y), 5))
    assert ours.num_trees() == theirs.num_trees()
    for booster in (ours, lightgbm.Booster(model_str=ours.model_to_string())):
        np.testing.assert_allclose(booster.predict(X[:1]), theirs.predict(X[:1]), atol=1e-7)


@pytest.mark.parametrize("boost_from_average", [True, False])
@pytest.mark.parametrize(("classes", "present"), [(2, [0]), (2, [1]), (3, [1]), (3, [0, 2])], ids=str)
def test_classes_without_rows(classes, present, boost_from_average, settings):
    X, y, _ = integer_table(0, classes=2)
    y = np.take(present, y, mode="clip")
    job = objective_for(classes) | {"boost_from_average": boost_from_average}

    def script(library):
        data = library.Dataset(X, y)
        return library.train(settings[library] | job, data, 5, [data])

    ours, theirs = with_both(script)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)
    np.testing.assert_allclose(
        lightgbm.Booster(model_str=ours.model_to_string()).predict(X), ours.predict(X), atol=1e-9
    )
    assert flat(ours.best_score) == pytest.approx(flat(theirs.best_score), abs=1e-6)


@pytest.mark.parametrize("rounds", [0, -1])
def test_no_rounds_are_refused_as_by_lightgbm(rounds, settings):
    for library, params in settings.items():
        with pytest.raises(ValueError, match=f"(num_iterations|rounds).*{rounds}"):
            library.train(params, datasets(library)[0], rounds)


@pytest.mark.parametrize("scale", [2.0**100, 2.0**-60])
def test_scaling_the_labels_scales_the_model(scale, params):
    X, y, _ = integer_table(0)
    plain, scaled = (oocgbm.train(params, oocgbm.Dataset(X, y.astype(float) * factor), 5) for factor in (1, scale))
    for booster in (scaled, lightgbm.Booster(model_str=scaled.model_to_string())):
        np.testing.assert_allclose(booster.predict(X) / scale, plain.predict(X), atol=1e-9)


@pytest.mark.parametrize("labels", [[0, 1e39], [-1e300, 1e300], [1e308, 1.7e308]], ids=str)
def test_labels_beyond_float32_are_refused(labels, params):
    data = oocgbm.Dataset(np.repeat([[0], [1]], 100, axis=0), np.repeat(labels, 100))
    with pytest.raises(oocgbm.InputError, match="scale the labels"):
        oocgbm.train(params, data, 2)
