"""An estimator with a column parameter predicts on the table that it was fitted on."""

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import oocgbm
from oocgbm import Dataset, ParameterError

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(1, 9, (200, 4)).astype(float)
Y = (X[:, 0] + X[:, 1] + RANDOM.integers(0, 4, 200) > 10).astype(float)
QUIET = {"n_estimators": 3, "num_leaves": 4, "verbosity": -1, "device_type": "cpu"}
FORMS = {
    "array": np.asarray,
    "lists": np.ndarray.tolist,
    "sparse": sparse.csr_matrix,
    "unnamed": pd.DataFrame,
    "named": lambda values: pd.DataFrame(values).add_prefix("c"),
    "arrow": lambda values: pa.table(pd.DataFrame(values).add_prefix("c")),
}


def scores(library, kind, table, labels, **params):
    group = {"group": [20] * 10} if kind == "Ranker" else {}
    model = getattr(library, f"LGBM{kind}")(**QUIET, **params)
    return model.fit(table, labels, **group).predict(table, raw_score=True)


@pytest.mark.parametrize("kind", ["Regressor", "Classifier", "Ranker"])
def test_label_column_beside_labels_is_ignored_as_in_lightgbm(kind):
    theirs = scores(lightgbm, kind, X, Y, label_column=0)
    np.testing.assert_allclose(scores(oocgbm, kind, X, Y, label_column=0), theirs, atol=1e-3)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_column_is_a_feature_unless_it_holds_the_labels(form):
    expected, with_labels = scores(oocgbm, "Regressor", X, Y), form(np.insert(X, 1, Y, axis=1))
    for table, labels in ((form(X), Y), (with_labels, Y), (with_labels, None)):
        np.testing.assert_array_equal(scores(oocgbm, "Regressor", table, labels, label_column=1), expected)


def test_validation_data_follows_the_training_data():
    for table in (X, np.column_stack([Y, X])):
        data = Dataset(table, Y, params={"label_column": 0})
        booster = oocgbm.train(QUIET, data, valid_sets=[data, data.create_valid(table, Y), data.create_valid(X, Y)])
        assert booster.num_feature() == 4
        assert len({scores["l2"] for scores in booster.best_score.values()}) == 1


def test_a_column_of_text_may_hold_the_labels():
    frame = FORMS["named"](X).assign(answer=np.where(Y == 1, "yes", "no"))
    assert Dataset(frame, Y, params={"label_column": 4}).num_feature() == 4
    assert Dataset(frame, X[:, 0], params={"label_column": 4}).num_feature() == 5


def test_a_column_that_the_labels_follow_is_refused():
    with pytest.raises(ParameterError, match=r"label_column=2 was given beside the labels.*give ignore_column=2"):
        scores(oocgbm, "Regressor", X, np.log(X[:, 2]), label_column=2)


@pytest.mark.parametrize(
    ("form", "parameter"),
    [
        *((form, "id_column") for form in ("array", "unnamed", "named")),
        ("unnamed", "keep_columns"),
        ("array", "ignore_column"),
        ("named", "weight_column"),
        ("unnamed", "group_column"),
        ("array", "init_score_column"),
    ],
)
def test_a_column_with_another_role_is_no_feature(form, parameter):
    neutral = 0 if parameter == "init_score_column" else 1
    column = np.full(200, neutral) if parameter in ("weight_column", "init_score_column") else np.arange(200) // 10
    table, start = FORMS[form](np.insert(X, 1, column, axis=1)), {"boost_from_average": False}
    found = scores(oocgbm, "Classifier", table, Y, **{parameter: 1}, **start)
    np.testing.assert_array_equal(found, scores(oocgbm, "Classifier", X, Y, **start))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_file_beside_labels_does_not_lose_its_first_feature(tmp_path, form):
    expected, path = scores(oocgbm, "Regressor", X, Y), tmp_path / f"data.{form}"
    getattr(FORMS["named"](X), f"to_{form}")(path, index=False)
    with pytest.raises(ParameterError, match="column 'c0' may be a feature or an old label; give label_column=none"):
        scores(oocgbm, "Regressor", path, Y)
    np.testing.assert_array_equal(scores(oocgbm, "Regressor", path, Y, label_column="none"), expected)
    getattr(FORMS["named"](np.column_stack([Y, X])), f"to_{form}")(path, index=False)
    np.testing.assert_array_equal(scores(oocgbm, "Regressor", path, Y), expected)


def test_a_first_column_of_any_type_stays_a_feature():
    columns = [pd.cut(X[:, 2], 3), pd.array([True, None] * 100), pd.date_range("2020", periods=200, tz="UTC")]
    for column in columns:
        frame, labels = FORMS["named"](X).assign(c0=column), np.linspace(0, 1, 200)
        assert Dataset(frame, labels, params={"label_column": 0}).num_feature() == 4
