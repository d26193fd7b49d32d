"""`oocgbm importance` has LightGBM's figures for the same model, and a variant's place from its file."""

import re

import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from genotype_samples import Cohort
from html_page import Page
from training_samples import mixed_table, objective_for

PARAMS = {"num_leaves": 6, "min_data_in_leaf": 5, "verbosity": -1}
READERS = {"tsv": lambda path: pd.read_csv(path, sep="\t"), "csv": pd.read_csv, "parquet": pd.read_parquet}


def importance(folder, *words, kind="tsv"):
    succeeded(call("importance", folder / "model.txt", *words, "-o", folder / f"table.{kind}"))
    return READERS[kind](folder / f"table.{kind}")


@pytest.mark.parametrize(("classes", "kind"), [(1, "tsv"), (2, "csv"), (3, "parquet")])
def test_the_figures_are_lightgbms(tmp_path, binned, monkeypatch, classes, kind):
    monkeypatch.setattr("oocgbm.inspection.importance_table.RUN_LENGTH", 4)
    X, y = mixed_table(300, 6, 0, classes)
    table = pd.DataFrame(X).add_prefix("x").assign(unused=1.0)
    store = binned(table.assign(y=y), label="y").path
    oocgbm.train(PARAMS | objective_for(classes), oocgbm.Dataset(store), 4).save_model(tmp_path / "model.txt")
    theirs = lightgbm.Booster(model_file=tmp_path / "model.txt")
    plain = importance(tmp_path, kind=kind)
    assert list(plain) == ["feature", "splits", "gain"]
    assert plain.gain.is_monotonic_decreasing
    plain = plain.set_index("feature").loc[table.columns]
    assert plain.splits.tolist() == theirs.feature_importance().tolist()
    np.testing.assert_allclose(plain.gain, theirs.feature_importance("gain"), rtol=1e-6)

    table.to_parquet(tmp_path / "data.parquet")
    sizes = np.abs(theirs.predict(table[50:], num_iteration=3, pred_contrib=True)).mean(axis=0).reshape(-1, 8)[:, :-1]
    for data in (store, tmp_path / "data.parquet"):
        found = importance(tmp_path, data, "rows=50:", "num_iteration_predict=3", kind=kind)
        assert found.mean_abs_shap.is_monotonic_decreasing
        found = found.set_index("feature").loc[table.columns].filter(like="shap").to_numpy().T
        np.testing.assert_allclose(found, [sizes.sum(axis=0), *sizes[: 3 * (classes == 3)]], rtol=1e-9)


def test_skipped_rows_do_not_count_and_names_stay_text(tmp_path, written):
    X, y = np.random.default_rng(0).normal(size=(50, 2)), np.arange(50)
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(X, y, feature_name=['=a,"b"', "c\td"]), 2)
    booster.save_model(tmp_path / "model.txt")
    data = written("data.csv", "1,2\n3\n-1,0\n")
    found = importance(tmp_path, data, "bad_rows=skip", kind="csv").set_index("feature").mean_abs_shap
    expected = np.abs(booster.predict([[1, 2], [-1, 0]], pred_contrib=True)).mean(axis=0)
    assert found[['\'=a,"b"', "c\\td"]].tolist() == pytest.approx(expected[:2])
    start = ["importance", tmp_path / "model.txt"]
    assert "no row that can be predicted" in error_of(
        call(*start, data, "bad_rows=skip", "rows=1:2", "-o", tmp_path / "t")
    )
    assert "without DATA" in error_of(call(*start, "rows=1:2", "-o", tmp_path / "t"))
    assert "would overwrite" in error_of(call(*start, data, "-o", data))


@pytest.fixture
def study(tmp_path):
    """Trains on three chromosomes and a covariate, and returns each variant's chromosome and position."""
    cohort, places = Cohort.random(), {}
    for chromosome, chosen in [("X", slice(1, 3)), ("<b>", slice(0, 1)), ("10", slice(3, 30)), ("2", slice(30, 60))]:
        bed = (part := cohort.variants(chosen)).write_bed(tmp_path / f"set{len(places):02}", chromosome)
        places |= {name: (chromosome, 100 + index) for index, name in enumerate(part.names)}
    data = oocgbm.Dataset(bed.with_name("set*.bed"), params={"use_columns": "SEX,*"})
    oocgbm.train(PARAMS, data, 30).save_model(tmp_path / "model.txt")
    return places


def test_a_variant_has_its_place(study, tmp_path):
    table = importance(tmp_path, kind="parquet").set_index("feature")
    assert table.loc["SEX", ["chromosome", "position"]].isna().all()
    used = table[table.splits > 0].drop("SEX", errors="ignore")
    assert {"X", "<b>", "10"} <= set(used.chromosome)
    assert list(zip(used.chromosome, used.position, strict=True)) == [study[name] for name in used.index]


def test_the_page_plots_the_gain_along_the_genome(study, tmp_path):
    succeeded(call("inspect", tmp_path / "model.txt", "-o", tmp_path / "page.html"))
    markup, gains = (tmp_path / "page.html").read_text(), importance(tmp_path).set_index("feature").gain
    points = re.findall(r'cx="(\S+)%" cy="(\S+)%" r="3"><title>(\S+)', markup)
    across, down, names = zip(*sorted((float(x), float(y), name) for x, y, name in points), strict=True)
    order = ["2", "10", "X", "<b>"]
    assert list(names) == sorted(
        set(gains[gains > 0].index) - {"SEX"}, key=lambda v: (order.index(study[v][0]), study[v])
    )
    assert 0 < across[0] < across[-1] < 100
    heights = 100 - np.array(down)
    np.testing.assert_allclose(heights / heights.max(), gains[list(names)] / gains.max(), atol=1e-3)
    assert "<b>" in Page(markup).texts
