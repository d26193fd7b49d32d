from types import SimpleNamespace
from unittest.mock import Mock, call

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oocgbm
from oocgbm import callback as callbacks
from oocgbm.callback import CallbackEnv, EarlyStopException
from oocgbm.errors import ParameterError


def play(callback, rounds, model=None):
    """Feed a callback each round's results. Returns (rounds run, best round from 1, its results) if it stops."""
    params = {}
    for iteration, results in enumerate(rounds):
        try:
            callback(CallbackEnv(model, params, iteration, 0, len(rounds), results))
        except EarlyStopException as stop:
            return iteration + 1, stop.best_iteration + 1, stop.best_score
    return None


def losses(*values):
    return [[("valid_0", "l2", value, False)] for value in values]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10_000),
    patience=st.integers(1, 5),
    first_metric_only=st.booleans(),
    min_delta=st.sampled_from([0.0, 1.0, [0.0, 2.0], [1.0]]),
)
def test_early_stopping_and_recording_agree_with_lightgbm(seed, patience, first_metric_only, min_delta):
    generator = np.random.default_rng(seed)
    names = ["training", "valid_1", "valid_2"]
    curves = generator.integers(-1, 3, size=(12, len(names), 2)).cumsum(axis=0) * [-1.0, 1.0]
    rounds = [
        [(name, *metric) for name, (loss, gain) in zip(names, scores, strict=True) for metric in metrics(loss, gain)]
        for scores in curves
    ]
    scripted = iter(curves.reshape(-1, 2))
    features = generator.normal(size=(100, 2))
    train_set = lightgbm.Dataset(features, features[:, 0])
    their_history = {}
    booster = lightgbm.train(
        {"metric": "None", "verbosity": -1, "num_threads": 1},
        train_set,
        len(rounds),
        [train_set, *(train_set.create_valid(features, features[:, 0]) for _ in range(2))],
        feval=lambda *_: metrics(*next(scripted)),
        callbacks=[
            lightgbm.early_stopping(patience, first_metric_only, False, min_delta),
            lightgbm.record_evaluation(their_history),
        ],
    )

    ran, best, best_results = play(callbacks.early_stopping(patience, first_metric_only, False, min_delta), rounds)
    history = {"stale": {}}
    play(callbacks.record_evaluation(history), rounds[:ran])
    assert best == booster.best_iteration
    assert history == their_history
    assert [result[2] for result in best_results] == [booster.best_score[name][m] for name, m, *_ in rounds[0]]


def metrics(loss, gain):
    return [("loss", loss, False), ("gain", gain, True)]


def test_early_stopping_starts_afresh_in_each_run():
    callback = callbacks.early_stopping(2)
    assert play(callback, losses(3, 1, 2, 2, 0))[:2] == (4, 2)
    assert play(callback, losses(9, 8, 7))[:2] == (3, 3)


def test_a_number_improves_on_nan():
    assert play(callbacks.early_stopping(2), losses(np.nan, 2, np.nan, 3, 0))[:2] == (4, 2)


def test_training_data_never_stops_training(caplog):
    rounds = [[("fit", "l2", value, False)] for value in (1, 2, 3)]
    assert play(callbacks.early_stopping(1), rounds, SimpleNamespace(_train_data_name="fit")) is None
    assert "only the training data" in caplog.text


def test_early_stopping_refuses_what_it_cannot_watch():
    with pytest.raises(ParameterError, match="needs a validation set"):
        play(callbacks.early_stopping(1), [[]])
    with pytest.raises(ParameterError, match="2 values for 1 metrics"):
        play(callbacks.early_stopping(1, min_delta=[0.1, 0.2]), losses(1))
    with pytest.raises(ParameterError, match="min_delta=nan"):
        callbacks.early_stopping(1, min_delta=float("nan"))


@pytest.mark.parametrize("library", [callbacks, lightgbm])
class TestWithOurCallbacksAndLightGBMs:
    def test_logging_every_few_rounds(self, library, caplog):
        play(callbacks.adopt(library.log_evaluation(2)), losses(4, 1 / 3, 2, 1, 0))
        assert caplog.messages == ["[2]\tvalid_0's l2: 0.333333", "[4]\tvalid_0's l2: 1"]

    def test_recording(self, library):
        history = {}
        play(callbacks.adopt(library.record_evaluation(history)), losses(2, 1))
        assert history == {"valid_0": {"l2": [2, 1]}}

    def test_stopping(self, library):
        assert play(callbacks.adopt(library.early_stopping(2, min_delta=1.5)), losses(9, 5, 4, 4, 0))[:2] == (4, 2)

    def test_only_changed_parameters_are_reset(self, library):
        model = Mock()
        schedule = library.reset_parameter(learning_rate=[0.5, 0.5, 0.1], num_leaves=lambda round: 8 + round // 2)
        play(callbacks.adopt(schedule), [None] * 3, model)
        assert model.reset_parameter.mock_calls == [
            call({"learning_rate": 0.5, "num_leaves": 8}),
            call({"learning_rate": 0.1, "num_leaves": 9}),
        ]

    def test_a_schedule_must_cover_the_rounds(self, library):
        with pytest.raises(ParameterError, match="1 values for 2 rounds"):
            play(callbacks.adopt(library.reset_parameter(learning_rate=[0.5])), [None] * 2, Mock())


@pytest.mark.parametrize("library", [oocgbm, lightgbm])
def test_training_with_callbacks_follows_lightgbm(library):
    generator = np.random.default_rng(0)
    features = generator.integers(0, 10, (600, 3)).astype(float)
    label = features[:, 0] + generator.integers(0, 20, 600)

    def run(trainer, source):
        history = {}
        train_set = trainer.Dataset(features[:400], label[:400])
        booster = trainer.train(
            {"verbosity": -1, "num_threads": 1, "device_type": "cpu", "num_leaves": 4},
            train_set,
            50,
            [train_set.create_valid(features[400:], label[400:]), train_set],
            ["held out", "fitted"],
            callbacks=[
                source.early_stopping(3, verbose=False),
                source.record_evaluation(history),
                source.reset_parameter(learning_rate=lambda round: 0.9**round),
            ],
        )
        return booster.best_iteration, history["held out"]["l2"], history["fitted"]["l2"]

    ours, theirs = run(oocgbm, library), run(lightgbm, lightgbm)
    assert ours[0] == theirs[0] < 40
    np.testing.assert_allclose(ours[1:], theirs[1:], rtol=1e-5)


def test_cross_validation_results_are_logged_and_recorded_as_lightgbm_does(caplog):
    rounds = [[("valid", "auc", 0.5, True, 0.25)], [("valid", "auc", 0.75, True, 0.125)]]
    history = {}
    play(oocgbm.record_evaluation(history), rounds)
    assert history == {"valid": {"auc-mean": [0.5, 0.75], "auc-stdv": [0.25, 0.125]}}
    play(oocgbm.log_evaluation(2), rounds)
    play(callbacks.adopt(lightgbm.log_evaluation(2, show_stdv=False)), rounds)
    assert caplog.messages == ["[2]\tvalid's auc: 0.75 + 0.125", "[2]\tvalid's auc: 0.75"]


@pytest.mark.parametrize("keeps", [False, True])
def test_the_rounds_after_the_best_are_dropped_as_in_lightgbm(keeps):
    x = np.repeat([[0.0], [1.0]], 20, axis=0)
    counts = []
    for library in (oocgbm, lightgbm):
        data = library.Dataset(x, 8 * x[:, 0])
        params = {"learning_rate": 0.1, "early_stopping_round": 2, "verbosity": -1}
        valid_sets = [data.create_valid(x, 8 - 8 * x[:, 0])]
        booster = library.train(params, data, 10, valid_sets, keep_training_booster=keeps)
        counts.append((booster.num_trees(), booster.current_iteration(), booster.best_iteration))
    assert counts[0] == counts[1] == ((3, 3, 1) if keeps else (1, 1, 1))
