"""`fold_column` and `fold_group` give the folds that the same values give as arguments."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold

import oocgbm
from oocgbm import Dataset, InputError
from oocgbm.datasets.folds import make_folds
from oocgbm.params import Params
from survival_samples import random_cohort, signed
from training_samples import mixed_table

X, Y = mixed_table(300, 3, 0)
ROWS = np.arange(300)
FAMILIES = np.array([f"f{number}" for number in np.random.default_rng(0).integers(0, 60, 300)])
ERAS = np.array([10, 2, -1, 1])[ROWS % 4]
TABLE = pd.DataFrame(X, columns=list("abc")).assign(y=Y, family=FAMILIES, era=ERAS)
PARAMS = {"label": "y", "keep_columns": "family,era", "num_leaves": 4, "verbosity": -1, "device_type": "cpu"}


def held_out(params, data=None, **arguments):
    data, params = data or Dataset(TABLE, params=PARAMS), Params.parse(params)
    data._open(params)
    splits = make_folds(data, params, **arguments)
    assert not any((train & test).count for train, test in splits)
    return [test.gather(np.arange).tolist() for _, test in splits]


def test_the_values_are_the_folds_in_order_and_minus_one_is_always_trained_on():
    assert held_out({"fold_column": "era"}) == [ROWS[era == ERAS].tolist() for era in (1, 2, 10)]
    pairs = [(ROWS[(era != ERAS) & (ERAS != 2)], ROWS[era == ERAS]) for era in (1, 10)]
    by_column = oocgbm.cv(PARAMS | {"fold_column": "era", "rows": "era!=2"}, Dataset(TABLE), 2)
    assert by_column == oocgbm.cv(PARAMS, Dataset(TABLE), 2, pairs)


@pytest.mark.parametrize("rows", [None, "100:"])
def test_a_group_stays_in_one_fold(rows):
    folds = held_out({"fold_group": "family", "rows": rows}, seed=3)
    assert folds == held_out({"rows": rows}, groups=FAMILIES, seed=3)
    assert sum(len(set(FAMILIES[fold])) for fold in folds) == len(set(FAMILIES[100 if rows else 0 :]))


def test_a_splitter_is_given_the_groups():
    folds = held_out({"fold_group": "family"}, folds=GroupKFold(3))
    assert (len(folds), sum(len(set(FAMILIES[fold])) for fold in folds)) == (3, len(set(FAMILIES)))


def test_the_column_of_a_file_is_kept_and_is_no_feature(tmp_path):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    params = PARAMS | {"keep_columns": "", "cache_dir": tmp_path / "cache"}
    for parameter, column, other in [("fold_group", "family", "era"), ("fold_column", "era", "family")]:
        model = oocgbm.cv(params | {parameter: column}, Dataset(path), 1, return_cvbooster=True)["cvbooster"]
        assert model.boosters[0].feature_name() == ["a", "b", "c", other]
        assert len(model.boosters[0].predict(TABLE.drop(columns=column))) == 300


def test_workers_get_the_same_folds(binned, client):
    data, params = Dataset(binned(TABLE, **PARAMS).path), PARAMS | {"fold_group": "family"}
    assert oocgbm.cv(params, data, 2, client=client) == oocgbm.cv(params, data, 2)


def test_a_dominant_group_gets_a_warning(caplog):
    table = TABLE.assign(family=np.where(ROWS < 200, "0", FAMILIES))
    oocgbm.cv(PARAMS | {"fold_group": "family", "verbosity": 0}, Dataset(table), 1)
    assert "fold_group=family: the group '0' has 200 of the 300 rows" in caplog.text


def test_survival_spreads_the_events():
    features, times, _ = random_cohort(300)
    folds = held_out({"objective": "cox"}, Dataset(features, signed(times, ROWS < 10)))
    assert [np.count_nonzero(np.array(fold) < 10) for fold in folds] == [2] * 5


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"fold_column": "a"}, r"fold_column=name:a was given, .* keeps only 'family', 'era'"),
        ({"fold_column": "y"}, r"fold_column=name:y was given, .* keeps only 'family', 'era'"),
        ({"fold_column": "era", "fold_group": "family"}, "fold_column and fold_group both decide the folds"),
        ({"fold_column": "era", "nfold": 4}, "nfold=4, but fold_column=era has 3 folds"),
        ({"fold_column": "era", "rows": "era==2"}, "fold_column=era puts all the rows in one fold"),
        ({"fold_group": "era"}, "nfold=5 is more than the 4 groups of fold_group=era"),
        ({"fold_group": "family", "missing_values": "f7"}, r"row \d+ .* the group is missing; rows=family!=NA"),
        ({"fold_group": "family", "host_memory": 2000}, "host_memory is 2 kB, but .* has 60 or more groups"),
    ],
)
def test_a_column_that_cannot_give_the_folds_is_refused(binned, params, message):
    with pytest.raises(InputError, match=message):
        oocgbm.cv(params, Dataset(binned(TABLE, **PARAMS).path), 1)
