"""`train_many` and `cv_many`: every model is that of its own run, whatever the others are and do."""

import json
import subprocess
import sys

import numpy as np
import pytest

import oocgbm
from long_runs import once
from oocgbm.boosting.trainer import Trainer
from oocgbm.runtime import stopping
from oocgbm.runtime.faults import DamagedCache
from training_samples import QUIET, least_budgets, mixed_table, trees_of
from trait_samples import COMMON, MODELS, ROUNDS, alone, essence, trait_store, trait_table

ON_ROWS = [own for own in MODELS if own.get("objective") != "cross_entropy_lambda"]
MODES = {
    "plain": ({"look_ahead": False}, MODELS),
    "look-ahead": ({"look_ahead": True}, MODELS),
    "features": ({"working_set_features": 9}, MODELS),
    "features, often": ({"working_set_features": 9, "working_set_refresh": 3, "working_set_keep": "x5"}, MODELS),
    "rows": ({"working_set_rows": 900, "working_set_refresh": 3}, ON_ROWS),
    "both": ({"working_set_rows": 900, "working_set_features": 20, "working_set_refresh": 4}, ON_ROWS),
    "quantised": ({"use_quantized_grad": True, "quant_train_renew_leaf": True}, MODELS),
    "dart": ({"boosting": "dart", "skip_drop": 0}, [MODELS[0], MODELS[4] | {"drop_rate": 0.7}, MODELS[3]]),
    "cox": (
        {"objective": "cox", "label": "time", "event_column": "died"},
        [{"num_iterations": 2}, {"weight": "weight", "rows": ":1500"}],
    ),
}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return trait_store(tmp_path_factory.mktemp("traits") / "traits.zarr")


@pytest.fixture(scope="module")
def expected(store):
    return [essence(alone(COMMON | own, store)) for own in MODELS]


def together(store, models=MODELS, callbacks=None, client=None, **shared):
    listed = [COMMON | shared | own for own in models]
    return oocgbm.train_many(listed, oocgbm.Dataset(store), ROUNDS, callbacks=callbacks, client=client)


def at_round(number, error):
    def callback(env):
        if env.iteration + 1 == number:
            raise error

    return callback


@pytest.mark.parametrize("mode", MODES)
def test_each_model_is_that_of_its_own_run_even_across_a_resume(store, mode, device_type, tmp_path):
    settings, models = MODES[mode]
    solo = [alone(COMMON | settings | own, store) for own in models]
    shared = settings | {"device_type": device_type}
    boosters = together(store, models, **shared)
    assert list(map(essence, boosters)) == list(map(essence, solo))
    assert boosters[0].report["turns"] == 1
    assert len({booster.current_iteration() for booster in boosters}) > 1
    if "working_set_features" in settings or mode == "plain":
        assert boosters[0].report["passes"] < sum(booster.report["passes"] for booster in solo) / 2

    shared |= {"checkpoint_dir": tmp_path, "checkpoint_interval": 0}
    for number in (4, 7):
        with pytest.raises(Killed):
            together(store, models, [at_round(number, Killed())], **shared)
    resumed = together(store, models, **shared)
    assert list(map(essence, resumed)) == list(map(essence, solo))
    assert resumed[0].report["resumed_from"] == 7


def test_the_least_budgets_give_turns_and_the_same_models(store, expected, paging_device):
    shared = {"device_type": paging_device}
    budgets = least_budgets(COMMON | shared | MODELS[1], oocgbm.Dataset(store))
    boosters = together(store, **shared, **budgets)
    assert list(map(essence, boosters)) == expected
    assert boosters[0].report["turns"] > 1


def test_a_short_table_is_scanned_once_a_level_though_the_nodes_outnumber_the_slots(paging_device):
    X, y = mixed_table(3000, 900, seed=0)
    X[:, 5] = np.searchsorted([-2, 0, 1, 3], y) * 3 % 5
    shared = QUIET | {"max_depth": 5, "num_leaves": 32, "look_ahead": False, "categorical_feature": [5]}
    shared |= {"interaction_constraints": [list(range(600)), list(range(400, 900))], "device_type": paging_device}
    data, listed = oocgbm.Dataset(X, y + 3 * X[:, 7]), [shared | {"lambda_l2": 30 * number} for number in range(4)]
    budgets = {name: least + 10**6 for name, least in least_budgets(shared, data).items()}
    boosters = oocgbm.train_many([own | budgets for own in listed], data, 2)
    assert list(map(trees_of, boosters)) == [trees_of(oocgbm.train(own, data, 2)) for own in listed]
    assert boosters[0].report["bytes_scanned"] > 0
    assert boosters[0].report["passes"] == 2 * 5


def test_models_leave_row_state_that_is_paged(store, expected, paging_device, monkeypatch):
    monkeypatch.setattr("oocgbm.runs.many_runs.divide_into_turns", lambda trials, budgets: [list(trials)])

    def run(params):
        return together(store, **params)

    shared = {"device_type": paging_device}
    budgets = least_budgets(COMMON | shared, oocgbm.Dataset(store), run=run)
    assert list(map(essence, together(store, **shared, **budgets))) == expected


@pytest.mark.parametrize("learner", ["feature", "data"])
def test_workers_give_the_same_models_and_resume(store, expected, client, learner, tmp_path):
    shared = {"tree_learner": learner, "checkpoint_dir": tmp_path, "checkpoint_interval": 0}
    with pytest.raises(Killed):
        together(store, MODELS, [at_round(4, Killed())], client, **shared)
    assert list(map(essence, together(store, client=client, **shared))) == expected


def test_a_killed_process_resumes_and_skips_its_finished_turns(store, tmp_path):
    forest = {"label": "height", "boosting": "rf", "feature_fraction": 0.5}
    models = [*MODELS[:3], forest, forest | {"num_iterations": 2}]
    shared = {"checkpoint_dir": str(tmp_path), "checkpoint_interval": 0}
    script = f"""
import os, oocgbm
def kill(env):
    if env.params.get("boosting") == "rf" and env.iteration == 4:
        os.kill(os.getpid(), 9)
oocgbm.train_many({[COMMON | shared | own for own in models]}, oocgbm.Dataset({str(store)!r}), 8, callbacks=[kill])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == (-9 if sys.platform != "win32" else 9)
    with pytest.raises(oocgbm.InputError, match="of another run: it has the model"):
        together(store, models[:-1], **shared)
    with pytest.raises(oocgbm.InputError, match=r"lambda_l1 of \S+ was 0 and is now 2"):
        together(store, models, **shared, lambda_l1=2)
    boosters = together(store, models, **shared)
    assert [essence(booster) for booster in boosters] == [essence(alone(COMMON | own, store)) for own in models]
    assert [len(booster.report["round_seconds"]) for booster in boosters] == [0, 0, 0, 4, 0]


def test_a_model_that_has_stopped_costs_nothing(store, monkeypatch):
    lines, boost = [], Trainer.boost

    def counting(trainer, *arguments):
        boosted = boost(trainer, *arguments)
        lines.append([len(rows.trees) for rows in (trainer._engine.training, *trainer._engine.others)])
        return boosted

    monkeypatch.setattr(Trainer, "boost", counting)
    together(store, [MODELS[0], MODELS[1] | {"num_iterations": 1}, MODELS[3] | {"num_iterations": 4}])
    assert lines == [[5, 5], [2, 2], [2, 2], [1, 1]]


def test_damage_is_healed_after_models_have_left(store, expected, monkeypatch):
    def damage():
        raise DamagedCache("a bit has flipped")

    boost, fail = Trainer.boost, once(damage)
    monkeypatch.setattr(Trainer, "boost", lambda self, *others: (self._round == 6 and fail()) or boost(self, *others))
    boosters = together(store)
    assert (list(map(essence, boosters)), len(boosters[0].report["healed"])) == (expected, 1)


def squared_error(scores, data):
    return scores - data.get_label(), np.ones(len(scores))


def failing_from(calls, function):
    counter = iter(range(100))
    return lambda *arguments: function(*arguments) if next(counter) < calls else 1 / 0


def test_models_that_fail_cost_the_others_nothing(store, expected, tmp_path):
    overflowing = {"label": "huge", "objective": "poisson", "learning_rate": 90}
    with pytest.raises(oocgbm.InputError, match="beyond the range of float32"):
        alone(COMMON | overflowing, store)
    own_loss = {"label": "share", "objective": squared_error}
    models = [
        overflowing,
        MODELS[1],
        {"label": "kind"},
        MODELS[4],
        {"label": "height", "objective": squared_error},
        own_loss,
    ]
    models[4]["objective"] = failing_from(2, squared_error)
    callbacks = [[], [], [at_round(3, KeyError("oops"))], [], [], []]
    for given in (callbacks, None):  # The second run resumes, and finds the failures in the checkpoints.
        with pytest.warns(UserWarning, match="the model .* failed after") as warned:
            boosters = together(store, models, given, checkpoint_dir=tmp_path)
        failures = [booster.report["failure"] for booster in boosters]
        assert "beyond the range of float32" in failures[0]
        assert failures[1:] == [None, "KeyError: 'oops'", None, "ZeroDivisionError: division by zero", None]
        assert [booster.current_iteration() for booster in boosters] == [0, 8, 3, 8, 2, 8]
        assert [essence(boosters[1]), essence(boosters[3]), len(warned)] == [expected[1], expected[4], 3]
        assert essence(boosters[5]) == essence(alone(COMMON | own_loss, store))


def test_a_turn_that_breaks_off_costs_the_other_turns_nothing(store, expected, monkeypatch, tmp_path):
    def filling_the_disk(trainer, *arguments):
        if trainer._round == 2 and trainer._spec.choice.has_working_set:
            raise OSError("the disk is full")
        return boost(trainer, *arguments)

    boost, models = (
        Trainer.boost,
        [MODELS[0], MODELS[4] | {"working_set_features": 9}, MODELS[1] | {"look_ahead": True}],
    )
    monkeypatch.setattr(Trainer, "boost", filling_the_disk)
    with pytest.warns(UserWarning, match="failed after 0 rounds: OSError: the disk is full"):
        first, broken, last = together(store, models)
    assert (essence(first), broken.num_trees(), essence(last)) == (expected[0], 0, expected[1])
    with pytest.raises(OSError, match="the disk is full"):
        together(store, models, checkpoint_dir=tmp_path)


def test_what_workers_cannot_train_is_refused_before_the_first_turn(store, client):
    models = [MODELS[0], MODELS[4] | {"working_set_rows": 900}]
    with pytest.raises(oocgbm.ParameterError, match="working_set_rows needs workers that own rows"):
        together(store, models, [at_round(1, Killed())], client, tree_learner="feature")


def test_a_run_whose_models_all_fail_raises(store):
    with pytest.raises(KeyError, match="oops"):
        together(store, MODELS[:2], [at_round(2, KeyError("oops"))])


def test_callbacks_stop_and_change_only_their_own_model(store, tmp_path):
    def callbacks(histories):
        stop = at_round(2, oocgbm.EarlyStopException(0, [("mine", "loss", np.float32(1), False)]))
        slowing = oocgbm.reset_parameter(learning_rate=lambda index: 0.5 / (1 + index))
        return [
            [own, oocgbm.record_evaluation(history)] for own, history in zip((stop, slowing), histories, strict=True)
        ]

    models, solo_histories, histories = [{"label": "height"}, {"label": "share"}], [{}, {}], [{}, {}]
    solo = [
        alone(COMMON | own, store, callbacks=calls)
        for own, calls in zip(models, callbacks(solo_histories), strict=True)
    ]
    for _ in range(2):
        boosters = together(store, models, callbacks(histories), checkpoint_dir=tmp_path)
        assert list(map(essence, boosters)) == list(map(essence, solo))
        assert histories[1] == solo_histories[1]


def test_a_model_whose_trees_are_made_larger_chooses_the_features_of_its_own_run(store):
    shared, growing = (
        {"working_set_features": 5, "working_set_refresh": 2},
        oocgbm.reset_parameter(num_leaves=[20] * ROUNDS),
    )
    models = [{"label": "height", "num_leaves": 2}, {"label": "share", "num_leaves": 20}]
    solo = alone(COMMON | shared | models[0], store, callbacks=[growing])
    assert essence(together(store, models, [[growing], []], **shared)[0]) == essence(solo)


@pytest.mark.parametrize("name", ["bagging_seed", "working_set_refresh"])
def test_one_model_cannot_change_how_the_others_draw_their_rows(store, name):
    models, callbacks = [MODELS[0], MODELS[4]], [[oocgbm.reset_parameter(**{name: lambda index: 2})], []]
    with pytest.warns(UserWarning, match=f"{name} cannot be reset"):
        _, other = together(store, models, callbacks, working_set_rows=900)
    assert essence(other) == essence(alone(COMMON | MODELS[4] | {"working_set_rows": 900}, store))


def test_more_rounds_continue_only_models_that_have_not_been_left_behind(store, tmp_path):
    def run(*rounds):
        models = [
            {"label": label, "num_iterations": own} for label, own in zip(("height", "share"), rounds, strict=True)
        ]
        return together(store, models, checkpoint_dir=tmp_path)

    run(2, 4)
    assert essence(run(2, 6)[1]) == essence(alone(COMMON | {"label": "share", "num_iterations": 6}, store))
    with pytest.raises(oocgbm.InputError, match="the model height ended after 2 rounds"):
        run(3, 6)


def test_a_time_limit_leaves_later_turns_unstarted(store, tmp_path):
    def stop(env):
        stopping._thread.scope.request = stopping.TIME_LIMIT if env.iteration == 1 else None

    models = [MODELS[4], {"label": "share", "use_quantized_grad": True}]
    boosters = together(store, models, [stop], report=tmp_path / "report.json")
    assert [(own.current_iteration(), own.report["stopped_by"]) for own in boosters] == [
        (2, "time_limit"),
        (0, "time_limit"),
    ]
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["stopped_by"], [own["rounds"] for own in report["models"]]) == ("time_limit", [2, 0])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"label": "heigth"}, "heigth"),
        ({"labels": "height,x3"}, "labels lists 'x3', which is no kept column"),
        ({"label": "share", "objective": "multiclass", "num_class": 3}, "^share.*: "),
        ({"label": "height", "objective": "poisson"}, "objective=poisson"),
        ({"label": "height", "missing_label": "error"}, "the label is missing"),
        ({"label": "share", "num_leaves": 1}, r"params_list\[1\]: num_leaves=1"),
        ({"label": "share", "boosting": "rf"}, "boosting=rf needs trees that differ"),
        ({"label": "share", "rows": "9000:"}, "^share: .*rows=9000:"),
        ({"label": "share", "monotone_constraints": [1]}, "1 entries for 70 features"),
        ({"label": "share", "host_memory": "9GB"}, "host_memory belongs to the whole run"),
        ({"label": "share", "max_bin": 7}, "max_bin belongs to the whole run"),
        ({"label": "share", "labels": "ill"}, "give one of them"),
    ],
)
def test_a_bad_model_is_refused_before_any_is_trained(store, last, message, monkeypatch):
    monkeypatch.delattr(Trainer, "start")
    with pytest.raises(oocgbm.InputError, match=message):
        together(store, [MODELS[1] | {"use_quantized_grad": True}, last])


def test_what_would_mix_the_models_up_is_refused(store):
    with pytest.raises(oocgbm.ParameterError, match="record_evaluation would mix"):
        together(store, MODELS[:2], [oocgbm.record_evaluation({})])
    with pytest.raises(oocgbm.ParameterError, match="label= as an array"):
        oocgbm.train_many({"labels": "height,share"}, oocgbm.Dataset(store, np.zeros(3000)))
    with pytest.raises(oocgbm.ParameterError, match="train_many takes it"):
        oocgbm.train({"labels": "height,share"}, oocgbm.Dataset(store))


def test_a_frame_is_binned_once_and_its_validation_set_has_each_label():
    table, other = (trait_table(800, 30, seed).drop(columns=["kind", "time"]) for seed in (0, 1))
    data, params = oocgbm.Dataset(table), {"verbosity": -1, "labels": "height,share", "ignore_column": "ill"}
    sets = [data, data.create_valid(other)]
    boosters = oocgbm.train_many(params, data, 30, sets, callbacks=[oocgbm.early_stopping(1, min_delta=0.2)])
    assert not {"height", "share"} & {*boosters[0].feature_name()}
    assert boosters[0].best_iteration > boosters[1].best_iteration == 1
    for booster, label in zip(boosters, ("height", "share"), strict=True):
        for name, rows in (("training", table), ("valid_1", other)):
            error = np.nanmean((booster.predict(rows) - rows[label]) ** 2)
            assert booster.best_score[name]["l2"] == pytest.approx(error)


def test_cv_many_gives_what_cv_gives_for_each(store):
    shared = {name: value for name, value in COMMON.items() if name != "valid_rows"}
    listed = [shared | own for own in MODELS[:4]]
    results = oocgbm.cv_many(listed, oocgbm.Dataset(store), 5, nfold=3)
    for params, result in zip(listed, results, strict=True):
        solo = oocgbm.cv(params, oocgbm.Dataset(store), 5, nfold=3, return_cvbooster=True)
        assert result.pop("cvbooster").model_to_string() == solo.pop("cvbooster").model_to_string()
        assert result == solo


def test_labels_that_are_parsed_to_disk_give_the_same_models(store, expected, monkeypatch):
    monkeypatch.setattr("oocgbm.datasets.store_columns._MOST_PARSED_BYTES_IN_MEMORY", 30_000)
    monkeypatch.setattr("oocgbm.datasets.store_columns._PARSED", {})
    assert list(map(essence, together(store))) == expected
