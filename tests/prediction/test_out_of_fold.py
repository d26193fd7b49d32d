"""`oof` has, for each row, the prediction of a model that was trained without it."""

import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm import Dataset, ParameterError
from training_samples import mixed_table, objective_for

ROWS = np.arange(300)
PARAMS = {"num_leaves": 4, "verbosity": -1, "device_type": "cpu"}


@pytest.mark.parametrize(("classes", "raw_score"), [(1, False), (2, True), (3, False)])
def test_each_row_has_the_mean_of_the_models_that_held_it_out(tmp_path, monkeypatch, classes, raw_score):
    monkeypatch.setattr("oocgbm.prediction.out_of_fold._VALUES_AT_ONCE", 50)
    (X, y), params = mixed_table(300, 3, 0, classes), PARAMS | objective_for(classes)
    data, tests = Dataset(X, y, params={"chunk_rows": 64}), [ROWS[:120], ROWS[100:280:2]]
    folds = [(np.setdiff1d(ROWS, test), test) for test in tests]
    oocgbm.cv(params | {"oof": tmp_path / "oof.txt", "raw_score": raw_score}, data, 3, folds)
    by_fold = [oocgbm.train(params, data.subset(train), 3).predict(X, raw_score=raw_score).T for train, _ in folds]
    with np.errstate(invalid="ignore"):
        masks = [np.isin(ROWS, test) for test in tests]
        expected = (by_fold[0] * masks[0] + by_fold[1] * masks[1]) / np.sum(masks, axis=0)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "oof.txt"), expected.T)


def test_the_predictions_are_those_of_the_best_round(tmp_path):
    X, y = mixed_table(300, 3, 0)
    params = PARAMS | {"oof": tmp_path / "oof.txt", "learning_rate": 0.9, "early_stopping_round": 3, "shuffle": False}
    losses = oocgbm.cv(params, Dataset(X, y).subset(range(100, 300)), 50)["valid l2-mean"]
    assert len(losses) < 47
    assert np.mean((np.loadtxt(tmp_path / "oof.txt") - y[100:]) ** 2) == pytest.approx(losses[-1], rel=1e-6)


def test_the_command_writes_ids_and_keeps_every_rows_place(tmp_path):
    X, y = mixed_table(300, 3, 0)
    table = pd.DataFrame(X).add_prefix("x").assign(id=[f"{row:04}" for row in ROWS], era=ROWS % 3)
    table.assign(y=np.where(ROWS == 5, np.nan, y)).to_csv(path := tmp_path / "table.csv", index=False)
    words = ["cv", path, "label=y", "id_column=id", "fold_column=era", "missing_label=skip", "num_iterations=2"]
    succeeded(call(*words, "rows=:290", "metric=none", f"oof={tmp_path / 'oof.parquet'}"))
    written = pd.read_parquet(tmp_path / "oof.parquet")
    assert written.id.fillna("0005").tolist() == table.id.tolist()
    assert np.flatnonzero(written.prediction.isna()).tolist() == [5, *range(290, 300)]
    before = path.read_bytes()
    assert "table.csv" in error_of(call(*words, f"oof={path}"))
    assert path.read_bytes() == before


def test_folds_with_their_own_data_are_refused(tmp_path):
    with pytest.raises(ParameterError, match="does not apply to cv with fpreproc"):
        oocgbm.cv({"oof": tmp_path / "oof.txt"}, Dataset(*mixed_table(50, 3, 0)), fpreproc=lambda *given: given)
