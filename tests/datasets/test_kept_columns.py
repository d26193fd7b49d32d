"""Kept columns with gaps: what `missing_values` makes missing there, and `missing_label=skip` when training."""

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm import Dataset, InputError, LGBMClassifier, build_store
from oocgbm_storage import Store
from training_samples import ONE_SPLIT, mixed_table, objective_for, trees_of

SENTINELS = pd.DataFrame({"y": 5, "x": [0, 1, 1] * 20, "z": [0.0, 8.0, -9.0] * 20, "w": [1.0, 1.0, -9.0] * 20})
KEEPING = {"label": "y", "keep_columns": "z,w", "min_data_in_bin": 1, "verbosity": -1}
X, Y = mixed_table(300, 3, 0)
HAS_LABEL = np.arange(300) % 7 > 1
GAPPY = pd.DataFrame(X, columns=list("abc")).assign(
    z=np.where(HAS_LABEL, Y, np.nan), answer=np.where(HAS_LABEL, np.where(Y > 0, "yes", "no"), None), half=[0, 1] * 150
)
QUIET = {"num_leaves": 4, "verbosity": -1, "device_type": "cpu"}
SKIPPING = QUIET | {"label": "z", "missing_label": "skip"}


def predicted(store, **params):
    return oocgbm.train(ONE_SPLIT | params, Dataset(store), 1).predict([[0], [1]]).round(9).tolist()


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize("when", ["binning", "training"])
def test_missing_values_apply_to_kept_columns(tmp_path, form, when):
    getattr(SENTINELS, f"to_{form}")(tmp_path / "data", index=False)
    at_binning, given = ({"missing_values": -9}, {})[:: 1 if when == "binning" else -1]
    build_store(tmp_path / "data", store := tmp_path / "store", KEEPING | at_binning)
    conditions = [{"rows": rows} for rows in ("z!=NA", "z!=-9", "label!=NA")]
    for choice in (*conditions, {"rows": "w!=NA", "weight": "w"}, {"missing_label": "skip"}):
        assert predicted(store, label="z", **choice, **given) == [0, 8]
    with pytest.raises(InputError, match=r"column 'z', row 2 .*: the label is missing; missing_label=skip"):
        predicted(store, label="z", **given)
    with pytest.raises(InputError, match=r"column 'w', row 2 .*: the weight is missing; rows=w!=NA"):
        predicted(store, weight="w", **given)


def test_appended_columns_have_their_own_missing_values(tmp_path):
    build_store(SENTINELS[["x", "w"]], store := tmp_path / "store", {"keep_columns": "w", "missing_values": 8})
    build_store(SENTINELS[["z"]], store, {"append": "columns", "keep_columns": "z", "missing_values": -9})
    assert predicted(store, label="z", missing_label="skip", min_data_in_bin=None) == [0, 8]


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_an_id_is_never_missing(tmp_path, form):
    getattr(pd.DataFrame({"y": 1, "x": [1, 2], "id": [0, 1]}), f"to_{form}")(tmp_path / "data", index=False)
    build_store(tmp_path / "data", tmp_path / "store", {"label": "y", "id_column": "id", "missing_values": 0})
    assert list(map(str, Store.open(tmp_path / "store").read_kept("id").to_pylist())) == ["0", "1"]


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    store = tmp_path_factory.mktemp("gappy") / "store"
    build_store(GAPPY, store, {"keep_columns": "z,answer,half", "verbosity": -1})
    return store


def labelled_rows(store, rows=True):
    return Dataset(store, Y).subset(HAS_LABEL & rows)


def test_training_and_validation_skip_the_rows_without_a_label(gappy):
    def count(predictions, data):
        return "rows", len(data.get_label()), False

    booster = oocgbm.train(SKIPPING, Dataset(gappy), 2, [Dataset(GAPPY[:100])], feval=count)
    valid = labelled_rows(gappy, np.arange(300) < 100)
    expected = oocgbm.train(QUIET, labelled_rows(gappy), 2, [valid], feval=count)
    assert (trees_of(booster), booster.best_score) == (trees_of(expected), expected.best_score)


def test_row_numbers_and_conditions_count_the_skipped_rows(gappy):
    booster = oocgbm.train(SKIPPING | {"rows": "0:200", "valid_rows": "200:"}, Dataset(gappy), 2)
    first, rest = (labelled_rows(gappy, rows) for rows in (np.arange(300) < 200, np.arange(300) >= 200))
    expected = oocgbm.train(QUIET, first, 2, [rest], ["valid_rows"])
    assert (trees_of(booster), booster.best_score) == (trees_of(expected), expected.best_score)
    half = labelled_rows(gappy, GAPPY["half"].to_numpy() == 1)
    assert oocgbm.cv(SKIPPING | {"rows": "half==1"}, Dataset(gappy), 2, nfold=2) == oocgbm.cv(QUIET, half, 2, nfold=2)
    with pytest.raises(InputError, match="column 'z': the label is missing in every row that is chosen"):
        oocgbm.train(SKIPPING | {"rows": "0:2"}, Dataset(gappy), 1)


def test_update_and_the_classifier_skip_them_too(gappy):
    booster = oocgbm.Booster(SKIPPING, Dataset(gappy))
    booster.add_valid(Dataset(GAPPY), "again").update()
    assert trees_of(booster) == trees_of(oocgbm.train(QUIET, labelled_rows(gappy), 1))
    assert booster.eval_valid()[0][2] == booster.eval_train()[0][2]
    model = LGBMClassifier(n_estimators=2, **SKIPPING | {"label": "answer"}).fit(gappy, eval_X=Dataset(gappy))
    expected = LGBMClassifier(n_estimators=2, **QUIET).fit(Dataset(gappy, Y > 0).subset(HAS_LABEL))
    assert (model.classes_.tolist(), trees_of(model.booster_)) == (["no", "yes"], trees_of(expected.booster_))


def test_a_cluster_skips_them_and_numbers_the_classes(tmp_path, client):
    frame = GAPPY[["a", "b", "c"]].assign(z=np.where(HAS_LABEL, 1 + (Y > 0), -9))
    build_store(frame, store := tmp_path / "store", {"keep_columns": "z", "verbosity": -1})
    binary = {"objective": "binary"}
    booster = oocgbm.train(SKIPPING | binary | {"missing_values": -9}, Dataset(store), 2, client=client)
    assert trees_of(booster) == trees_of(oocgbm.train(QUIET | binary, Dataset(store, Y > 0).subset(HAS_LABEL), 2))


@pytest.mark.parametrize("classes", [1, 3])
def test_a_run_takes_its_initial_scores_from_kept_columns(binned, classes):
    scores, names = X[:, ::-1][:, :classes].astype(float) / 3, [f"s{index}" for index in range(classes)]
    scores, labels = np.nan_to_num(scores), np.arange(300) % 3
    table = pd.DataFrame(X, columns=list("abc")).assign(y=labels, **dict(zip(names, scores.T, strict=True)))
    store, params = binned(table, label="y", keep_columns="s*").path, QUIET | objective_for(classes)

    def run(params, data, valid):
        history = {}
        booster = oocgbm.train(params, data, 2, [valid], callbacks=[oocgbm.record_evaluation(history)])
        return trees_of(booster), history

    expected = run(params, Dataset(X, labels, init_score=scores), Dataset(X[:99], labels[:99], init_score=scores[:99]))
    data, chosen = Dataset(store), params | {"init_score_column": names}
    assert run(chosen, data, Dataset(table[:99])) == expected
    assert run(params, data, Dataset(table[:99])) == run(params, Dataset(X, labels), Dataset(X[:99], labels[:99]))
    with pytest.raises(InputError, match=r"init_score_column=name:s0.* the validation data lacks it"):
        run(chosen, data, Dataset(table.drop(columns=names)))


def test_initial_scores_must_be_kept_and_present(binned):
    store = binned(GAPPY, label="half", keep_columns="z,answer", min_data_in_bin=1).path
    with pytest.raises(InputError, match=r"'z', row 0 .* is missing; rows=z!=NA"):
        predicted(store, init_score_column="z")
    with pytest.raises(InputError, match="keeps only 'z', 'answer'"):
        predicted(store, init_score_column="a")


def test_get_column_gives_numbers_but_keeps_ids_and_codes(written, binned):
    lines = ["y,x,id,age,zip,site", "1,1,1,40,01234,a", "2,2,2,,99999,", "3,3,3,-9,10000,NA", "4,4,4,1e1,10001,b"]
    params = {"id_column": "id", "keep_columns": "age,zip,site", "missing_values": "-9"}
    data = Dataset(written("d.csv", "\n".join(lines)), params=params)
    np.testing.assert_array_equal(data.get_column("age"), [40, np.nan, np.nan, 10])
    assert data.get_column("age", as_text=True)[[0, 3]].tolist() == ["40", "1e1"]
    assert data.get_column("zip").tolist() == ["01234", "99999", "10000", "10001"]
    part = data.subset([0, 3])
    assert [part.get_column(name).tolist() for name in ("id", "site")] == [["1", "4"], ["a", "b"]]
    with pytest.raises(InputError, match="'x' is not a kept column: the data keeps only 'id', 'age'"):
        data.get_column("x")
    frame = GAPPY.assign(answer=GAPPY.answer.astype("category"))
    typed = Dataset(binned(frame, label="z", missing_label="skip", keep_columns="half,answer").path)
    for name in ("half", "answer"):
        assert typed.get_column(name).tolist() == GAPPY[name][HAS_LABEL].tolist()
