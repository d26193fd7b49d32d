import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, StratifiedKFold, TimeSeriesSplit

import oocgbm
from oocgbm import InputError, selection
from oocgbm.datasets import dealing
from oocgbm.datasets.folds import make_folds
from oocgbm.params import Params

ROWS = 1003
LABELS = np.random.default_rng(0).choice(4, ROWS, p=[0.1, 0.6, 0.02, 0.28])
GROUPS = np.random.default_rng(1).geometric(0.03, ROWS)
QUERIES = np.sort(np.random.default_rng(2).integers(0, 120, ROWS))
CLASSES = {"objective": "multiclass", "num_class": 5}


@pytest.fixture(scope="module")
def data():
    return oocgbm.Dataset(np.arange(ROWS, dtype=float)[:, None], LABELS, params={"verbosity": -1}).construct()


def folds_of(data, params=None, **options):
    splits = make_folds(data, Params.parse(params), **options)
    return [tuple(np.flatnonzero(rows.mask(0, ROWS)).tolist() for rows in split) for split in splits]


def as_lists(pairs, numbers=np.arange(ROWS)):  # noqa: B008
    return [(numbers[train].tolist(), numbers[test].tolist()) for train, test in pairs]


def assert_partition(folds, rows):
    assert sorted(row for _, test in folds for row in test) == list(rows)
    assert all(sorted(train + test) == list(rows) for train, test in folds)


@pytest.mark.parametrize("nfold", [2, 7])
def test_unshuffled_folds_are_scikit_learns(data, nfold):
    params = {"nfold": nfold, "shuffle": False}
    assert folds_of(data, params) == as_lists(KFold(nfold).split(LABELS))
    assert folds_of(data, params | CLASSES | {"stratified": False}) == as_lists(KFold(nfold).split(LABELS))
    assert folds_of(data, params | CLASSES) == as_lists(StratifiedKFold(nfold).split(LABELS, LABELS))
    assert folds_of(data, params | {"objective": "binary"}) == as_lists(
        StratifiedKFold(nfold).split(LABELS, LABELS > 0)
    )


@pytest.mark.parametrize("nfold", [5, 200])
def test_shuffled_folds_are_balanced_and_seeded(data, nfold):
    params = CLASSES | {"nfold": nfold}
    folds = folds_of(data, params, seed=3)
    assert_partition(folds, range(ROWS))
    counts = np.array([np.bincount(LABELS[test], minlength=4) for _, test in folds])
    assert (np.ptp(counts, axis=0).max(), np.ptp(counts.sum(axis=1))) == (1, 1)
    assert folds == folds_of(data, params, seed=3) != folds_of(data, params, seed=-3)


def test_the_folds_of_a_subset_are_those_of_its_rows_alone_whatever_is_kept(data, monkeypatch):
    numbers = np.flatnonzero(GROUPS % 3)
    alone = oocgbm.Dataset(numbers[:, None], LABELS[numbers], params={"verbosity": -1}).construct()
    expected = as_lists(folds_of(alone, CLASSES), numbers)
    for module in (selection, dealing):
        monkeypatch.setattr(module, "RANGE_ROWS", 56)
    monkeypatch.setattr(dealing, "_MOST_KEPT_BYTES", 200)
    assert folds_of(data.subset(numbers), CLASSES) == expected


def test_a_class_with_fewer_rows_than_folds_is_reported(data, caplog):
    folds_of(data, CLASSES | {"nfold": 40})
    assert f"class 2 has only {np.sum(LABELS == 2)} rows" in caplog.text


def test_groups_stay_whole_in_balanced_folds_however_they_are_named(data, tmp_path):
    folds = folds_of(data, groups=GROUPS)
    assert_partition(folds, range(ROWS))
    assert all(not set(GROUPS[train]) & set(GROUPS[test]) for train, test in folds)
    assert np.ptp([len(test) for _, test in folds]) <= 2
    names = [f"family {group}" for group in GROUPS]
    (tmp_path / "groups").write_text("\n".join(names) + "\n\n")
    assert folds == folds_of(data, groups=names) == folds_of(data, {"group_file": tmp_path / "groups"})
    assert folds != folds_of(data, groups=GROUPS, seed=1)


def test_a_fold_file_is_a_predefined_split(data, tmp_path):
    ids = GROUPS % 12 - 1
    np.savetxt(tmp_path / "folds", ids, "%d")
    params = {"fold_file": tmp_path / "folds"}
    assert folds_of(data, params) == as_lists(PredefinedSplit(ids).split())
    assert folds_of(data, params | {"rows": "100:"}) == as_lists(PredefinedSplit(ids[100:]).split(), np.r_[100:ROWS])
    with pytest.raises(InputError, match=r"nfold=3, but .* has 11 folds"):
        folds_of(data, params | {"nfold": 3})


def test_splitters_and_pairs_count_the_datasets_rows(data):
    numbers = np.arange(1, ROWS, 2)
    subset, groups = data.subset(numbers), GROUPS[numbers]
    expected = as_lists(GroupKFold(3).split(groups, groups=groups), numbers)
    assert folds_of(subset, folds=GroupKFold(3), groups=groups) == expected
    assert folds_of(subset, folds=GroupKFold(3).split(groups, groups=groups)) == expected
    # A splitter splits what rows= leaves, while pairs are cut down to it.
    assert folds_of(subset, {"rows": "2:8"}, folds=TimeSeriesSplit(2)) == [([5, 7], [9, 11]), ([5, 7, 9, 11], [13, 15])]
    assert folds_of(subset, {"rows": "2:8"}, folds=[([0, 1, 2], [7, 8])]) == [([5], [15])]


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"nfold": 4, "rows": "0:3"}, {}, "nfold=4 is more than the 3 rows"),
        ({}, {"groups": LABELS}, "nfold=5 is more than the 4 groups"),
        ({}, {"groups": [3, 1000]}, "groups has 2 values, but needs one for each of the 1,003 rows"),
        ({}, {"groups": np.where(GROUPS == 1, np.nan, GROUPS)}, "groups has a missing value"),
        ({}, {"groups": [None, *GROUPS[1:]]}, "none missing"),
        ({}, {"folds": 5}, "nfold= sets how many"),
        ({}, {"folds": "folds.txt"}, "nfold= sets how many"),
        ({}, {"folds": iter([])}, "folds is empty"),
        ({}, {"folds": LABELS}, "fold 0 is not a pair"),
        ({}, {"folds": [([0], [1]), ([0], [ROWS])]}, "fold 1's test set names row 1,003"),
        ({}, {"folds": [([], [1])]}, "fold 0's training set selects no rows"),
        ({"rows": "0:9"}, {"folds": [([0], [9])]}, "fold 0's test set has none of the rows"),
        ({}, {"folds": [([0], [1])], "groups": GROUPS}, "folds and groups both decide"),
        ({"fold_file": "f"}, {"folds": KFold()}, "folds and fold_file both decide"),
        ({"group_file": "absent"}, {}, "absent: No such file"),
    ],
)
def test_impossible_folds_are_refused(data, params, options, message):
    with pytest.raises(InputError, match=message):
        folds_of(data, params, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fold\n" + "0\n1\n" * 501 + "1", "has 1,004 values, but needs one for each of the 1,003 rows"),
        ("0\n\n1\n", "line 2: the id is missing"),
        ("", "has 0 values"),
        ("7\n" * ROWS, "puts all the rows in one fold"),
    ],
    ids=["header", "blank", "empty", "one fold"],
)
def test_a_bad_fold_file_is_refused(data, tmp_path, text, message):
    (tmp_path / "folds").write_text(text)
    with pytest.raises(InputError, match=message):
        folds_of(data, {"fold_file": tmp_path / "folds"})


@pytest.mark.parametrize(
    ("params", "labels", "is_stratified"),
    [
        (CLASSES | {"objective": "multiclassova"}, LABELS, True),
        (CLASSES | {"objective": "custom"}, LABELS, True),
        ({"objective": "custom"}, LABELS % 2, True),
        ({"objective": "custom"}, LABELS, False),
        ({"objective": "cross_entropy"}, LABELS % 2, True),
        ({"objective": "cross_entropy"}, LABELS / 4, False),
        ({"objective": "poisson"}, LABELS % 2, False),
    ],
)
def test_only_classes_are_stratified(data, params, labels, is_stratified):
    expected = as_lists((StratifiedKFold if is_stratified else KFold)(5).split(labels, labels))
    assert folds_of(data.subset(range(ROWS)).set_label(labels), params | {"shuffle": False}) == expected


@pytest.fixture
def ranked(data):
    return data.subset(range(ROWS)).set_group(np.unique(QUERIES, return_counts=True)[1])


def test_queries_get_the_folds_of_group_k_fold(ranked):
    expected = as_lists(GroupKFold(5).split(QUERIES, groups=QUERIES))
    assert folds_of(ranked) == folds_of(ranked, {"shuffle": False}, seed=4) == expected
    assert folds_of(ranked, folds=GroupKFold(5)) == expected != folds_of(ranked, seed=4)
    numbers = np.flatnonzero(GROUPS % 3)[30:]
    expected = as_lists(GroupKFold(5).split(numbers, groups=QUERIES[numbers]), numbers)
    assert folds_of(ranked.subset(numbers)) == folds_of(ranked.subset(numbers), folds=GroupKFold(5)) == expected
    with pytest.raises(oocgbm.ParameterError, match="nfold=5 is more than the 2 queries"):
        folds_of(ranked.subset([0, 900]))


@pytest.mark.parametrize("step", [1, 170])
def test_queries_stay_whole_over_many_pages(ranked, monkeypatch, step):
    monkeypatch.setattr("oocgbm.training_data.queries._PAGE_QUERIES", 7)
    rows = range(3, ROWS, step)
    splits = make_folds(ranked.subset(rows), Params.parse(), seed=2)
    folds = folds_of(ranked.subset(rows), seed=2)
    assert_partition(folds, rows)
    assert all(test and not set(QUERIES[train]) & set(QUERIES[test]) for train, test in folds)
    in_pieces = np.concatenate([splits[1][1].mask(start, start + 59) for start in range(0, ROWS, 59)])
    assert np.flatnonzero(in_pieces).tolist() == folds[1][1]


def test_chosen_folds_that_cut_queries_get_a_warning(ranked, caplog):
    folds_of(ranked, groups=QUERIES // 3)
    assert not caplog.messages
    folds_of(ranked, folds=[(range(0, 40, 2), range(1, 40, 2))])
    cut = len(set(QUERIES[0:40:2]) & set(QUERIES[1:40:2]))
    assert f"fold 0 both trains and is tested on {cut} of the queries" in caplog.text
