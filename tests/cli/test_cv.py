import json
import re
from pathlib import Path

import numpy as np
import pytest

import oocgbm
from command_line import call, error_of, succeeded, write_table

SETTINGS = {"objective": "binary", "metric": "auc,binary_logloss", "num_leaves": 4, "learning_rate": 0.7}
WORDS = ["table.csv", "label=y", *(f"{name}={value}" for name, value in SETTINGS.items())]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return oocgbm.Dataset(*write_table("table.csv"), params={"verbosity": -1})


def printed(result):
    return {name: (mean, stdv) for name, mean, stdv in re.findall(r"(.+): (\S+) \+/- (\S+)", succeeded(result).stdout)}


def last_round(results):
    names = [key.removesuffix("-mean") for key in results if key.endswith("-mean")]
    return {name: tuple(f"{results[f'{name}-{part}'][-1]:g}" for part in ("mean", "stdv")) for name in names}


def test_cv_prints_the_best_round_and_writes_its_report(data):
    result = call("cv", *WORDS, "nfold=3", "seed=4", "rows=100:", "early_stopping_round=2", "report=report.json")
    expected = oocgbm.cv(SETTINGS | {"early_stopping_round": 2}, data.subset(range(100, 600)), nfold=3, seed=4)
    assert printed(result) == last_round(expected)
    best = len(expected["valid auc-mean"])
    assert f"over 3 folds, at round {best}:" in result.stdout
    assert re.search(r"\[1\]\s+valid's auc: \S+ \+ \S+", result.stderr)
    report = json.loads(Path("report.json").read_text())
    assert (report["best_iteration"], report["rounds"]) == (best, best + 2)
    assert report["metrics"]["valid"]["auc"][:best] == expected["valid auc-mean"]


def test_files_give_folds_and_groups(data):
    ids = np.arange(600) % 7
    np.savetxt("ids", ids, "%d")
    pairs = [(ids != fold, ids == fold) for fold in range(7)]
    words = ["cv", *WORDS, "num_iterations=2", "is_training_metric=true"]
    for word, options in (("fold_file=ids", {"folds": pairs}), ("group_file=ids", {"groups": ids})):
        expected = oocgbm.cv(SETTINGS, data, 2, eval_train_metric=True, **options)
        assert printed(call(*words, word)) == last_round(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cv table.csv metric=None", "nothing to measure"),
        ("cv table.csv fold_file=absent", "absent: no such file"),
        ("cv table.csv nfold=601", "more than the 600 rows"),
        ("cv table.csv rows=numbers report=numbers", "would overwrite or alter the input numbers"),
        ("train table.csv -o numbers valid_rows=numbers", "would overwrite or alter the input numbers"),
        ("train table.csv -o model rows=0:601", "rows=0:601 names row 600"),
    ],
)
def test_bad_rows_and_folds_are_errors(data, line, message):
    Path("numbers").write_text("1\n2\n")
    assert message in error_of(call(*line.split()))
    assert sorted(path.name for path in Path().iterdir()) == ["numbers", "table.csv"]
