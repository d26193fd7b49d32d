"""A callback evaluates the run's data through `env.model`, and the run goes on as if it had not."""

import copy
import pickle

import numpy as np
import pytest

import oocgbm
from training_samples import QUIET, mixed_table, trees_of

X, Y = mixed_table(3000, 8, seed=0)
PARAMS = QUIET | {"num_leaves": 5, "chunk_rows": 1024}


def squared_error(booster, rows):
    return pytest.approx(np.mean((booster.predict(X[rows]) - Y[rows]) ** 2), rel=1e-5)


def rows_seen(predictions, data):
    return "rows", len(data.get_label()), True


@pytest.mark.parametrize("mode", ["plain", "working sets", "cluster"])
def test_the_metrics_are_those_of_the_trees_so_far(mode, device_type, request):
    def check(env):
        ((*_, loss, _), (*_, rows, _)), ((name, _, held_out, _),) = (
            env.model.eval_train(rows_seen),
            env.model.eval_valid(),
        )
        assert (loss, rows) == (squared_error(env.model, slice(2000)), 2000)
        assert (name, held_out) == ("valid_rows", squared_error(env.model, slice(2000, None)))
        assert env.model.eval(data, "mine")[0][2] == loss
        assert not hasattr(copy.deepcopy(env.model), "train_set")
        checked.append(env.iteration)

    params = PARAMS | {"valid_rows": "2000:", "device_type": device_type}
    params |= {"working_set_rows": 500, "working_set_features": 4} if mode == "working sets" else {}
    data, checked = oocgbm.Dataset(X, Y), []
    client = request.getfixturevalue("client") if mode == "cluster" else None
    booster = oocgbm.train(params, data, 3, callbacks=[check], client=client)
    assert checked == [0, 1, 2]
    assert trees_of(booster) == trees_of(oocgbm.train(params, data, 3))
    assert not hasattr(booster, "train_set")
    assert min(booster.report["seconds"].values()) >= 0


def test_a_resumed_run_that_trains_nothing_can_evaluate(tmp_path):
    def stop(env):
        if env.iteration == 1:
            raise oocgbm.EarlyStopException(1, env.model.eval_train())

    params = PARAMS | {"checkpoint_dir": tmp_path}
    first, again = (oocgbm.train(params, oocgbm.Dataset(X, Y), 5, callbacks=[stop]) for _ in range(2))
    assert again.report["resumed_from"] == 2
    assert again.best_score == first.best_score == {"training": {"l2": squared_error(first, slice(None))}}


def test_the_folds_go_on_with_their_own_rows():
    def crossed(rounds):
        params = PARAMS | {"rows": "500:2500"}
        return oocgbm.cv(params, oocgbm.Dataset(X, Y), rounds, nfold=2, return_cvbooster=True)["cvbooster"]

    stepped = crossed(2)
    stepped.update()
    assert [booster.train_set.num_data() for booster in stepped.boosters] == [1000, 1000]
    assert list(map(trees_of, stepped.boosters)) == list(map(trees_of, crossed(3).boosters))
    assert not hasattr(pickle.loads(pickle.dumps(stepped)).boosters[0], "train_set")
