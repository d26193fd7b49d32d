"""`labels` and `grid` on the command line: the folder of models, its summary, and predicting with it."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from trait_samples import trait_store, trait_table

SHORT = ("num_iterations=4", "num_leaves=5", "verbosity=0")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return trait_store(tmp_path_factory.mktemp("traits") / "traits.zarr")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(folder):
    with (folder / "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_labels_and_a_grid_give_the_files_of_single_runs(store, tmp_path):
    (tmp_path / "grid.toml").write_text('eta = [0.1, 0.5]\nmetric = [["l2", "l1"]]\n')
    common = ("valid_rows=2500:", *SHORT)
    succeeded(call("train", store, "-o", "out", "labels=sh*,height", "grid=grid.toml", *common))
    rows, report = summary(tmp_path / "out"), json.loads((tmp_path / "out/report.json").read_text())
    assert list(rows[0]) == ["file", "label", "learning_rate", "best_round", "valid_rows l2", "valid_rows l1", "status"]
    assert [row["file"] for row in rows] == [
        f"{a},learning_rate={b}.txt" for a in ("share", "height") for b in (0.1, 0.5)
    ]
    for row, section in zip(rows, report["models"], strict=True):
        own = (f"label={row['label']}", f"eta={row['learning_rate']}", "metric=l2,l1", "missing_label=skip")
        succeeded(call("train", store, "-o", "one.txt", *own, *common))
        assert (tmp_path / "out" / row["file"]).read_bytes() == (tmp_path / "one.txt").read_bytes()
        solo = json.loads((tmp_path / "one.txt.report.json").read_text())
        assert section["metrics"] == solo["metrics"]
        assert (float(row["valid_rows l1"]), row["best_round"]) == (solo["metrics"]["valid_rows"]["l1"][-1], "4")
    assert report["bytes_from_disk"] < 2 * solo["bytes_from_disk"]
    assert "valid_rows" in succeeded(call("inspect", f"out/{rows[0]['file']}")).stdout


def test_a_folder_predicts_each_models_own_columns(store, tmp_path):
    grid = [
        {"label": "kind", "objective": "multiclass", "num_class": 3, "num_iterations": 2, "use_columns": "x2,x11"},
        {"label": "ill", "objective": "binary", "ignore_column": "x2"},
        {"label": "height", "boosting": "rf", "feature_fraction": 0.5, "num_iterations": 6},
    ]
    (tmp_path / "grid.json").write_text(json.dumps(grid))
    succeeded(call("train", store, "-o", "out", "grid=grid.json", *SHORT))
    (tmp_path / "out/stale.txt").write_text("not a model")
    table = trait_table(50, seed=1).assign(id=np.arange(50) + 7)
    table.to_csv("new.csv", index=False)
    boosters = [oocgbm.Booster(model_file=f"out/{own['label']}.txt") for own in grid]

    succeeded(call("predict", "out", "new.csv", "-o", "new.txt", "id_column=id"))
    header, found = ["id", "kind_0", "kind_1", "kind_2", "ill", "height"], np.loadtxt("new.txt", skiprows=1)
    assert (tmp_path / "new.txt").read_text().startswith("\t".join(header) + "\n")
    np.testing.assert_array_equal(found, np.column_stack([table.id, *(own.predict(table) for own in boosters)]))

    succeeded(call("predict", "out", store, "-o", "all.parquet", "raw_score=true", "num_iteration_predict=3"))
    raw = np.column_stack([own.predict(store, raw_score=True, num_iteration=3) for own in boosters])
    pd.testing.assert_frame_equal(pd.read_parquet("all.parquet"), pd.DataFrame(raw, columns=header[1:]))
    assert "does not apply to a folder" in error_of(call("predict", "out", store, "-o", "x", "contrib=true"))
    error_of(call("predict", "out", store, "-o", "out/ill.txt"))


def test_a_text_file_keeps_its_labels_and_their_names_are_made_safe(tmp_path):
    names = {"height": "../a b", "share": "=SUM(1)", "kind": "../A b", "time": "nul"}
    trait_table(300, 25).drop(columns="ill").rename(columns=names).to_csv("table.csv", index=False)
    (tmp_path / "labels").write_text("\n".join(names.values()))
    succeeded(call("train", "table.csv", "-o", "out", "labels=file:labels", "valid=table.csv", *SHORT))
    rows = summary(tmp_path / "out")
    assert [(row["file"], row["label"]) for row in rows] == [
        ("_a_b.txt", "../a b"),
        ("SUM_1_.txt", "'=SUM(1)"),
        ("_A_b_2.txt", "../A b"),
        ("_nul.txt", "nul"),
    ]
    assert oocgbm.Booster(model_file="out/_nul.txt").feature_name() == [f"x{n}" for n in range(25)] + [
        "died",
        "weight",
        "huge",
    ]


def test_a_failure_is_an_error_after_the_other_models_are_saved(store, tmp_path):
    (tmp_path / "grid").write_text('objective = "poisson"\n[[grid]]\neta = [90, 0.1]\n[[grid]]\neta = 0.2\n')
    message = error_of(call("train", store, "-o", "out", "label=huge", "grid=grid", *SHORT))
    assert message.startswith("error: the model learning_rate=90 failed: a gradient is beyond")
    rows = [(row["file"], row["status"][:8]) for row in summary(tmp_path / "out")]
    assert rows == [("", "failed: "), ("learning_rate=0.1.txt", "finished"), ("learning_rate=0.2.txt", "finished")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.toml", "num_leafs = [3]", "grid=g.toml: unknown parameter 'num_leafs'; did you mean"),
        ("g.toml", "num_leaves = [3, 1]", "grid=g.toml: num_leaves=1"),
        ("g.toml", "objective = binary", "is not TOML"),
        ("g.toml", "num_leaves = []", "no usable value for 'num_leaves'"),
        ("g.toml", "eta = 1\nlearning_rate = 2", "gives learning_rate twice"),
        ("g.toml", "max_bin = [15, 63]", "max_bin belongs to the whole run"),
        ("g.toml", "", "is empty"),
        ("g.json", '{"eta": [1,}', "line 1: this is not JSON"),
        ("g.json", "[1]", "must hold parameters"),
        ("g.json", json.dumps({"seed": list(range(200)), "max_depth": list(range(200))}), "40,000 combinations"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_grid_is_refused(store, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in error_of(call("train", store, "-o", "out", "label=share", f"grid={name}"))


def test_cv_prints_a_line_for_each_model(store):
    lines = succeeded(call("cv", store, "labels=height,share", "nfold=2", *SHORT)).stdout.splitlines()
    for line, label in zip(lines[1:], ("height", "share"), strict=True):
        solo = succeeded(call("cv", store, f"label={label}", "missing_label=skip", "nfold=2", *SHORT)).stdout.split()
        assert line.split() == [label, "4", solo[-3], solo[-1], "finished"]


def test_plan_forecasts_the_time_of_all_the_models(store, tmp_path):
    def plan(*words):
        return json.loads(succeeded(call("plan", store, "--json", "read_rate=1", "kernel_rate=1", *words)).stdout)

    (tmp_path / "grid.toml").write_text("use_quantized_grad = [false, true]")
    one, shared, turns = (
        plan("label=share"),
        plan("labels=share,kind,time"),
        plan("labels=share,kind", "grid=grid.toml"),
    )
    assert [(own["models"], own["turns"]) for own in (one, shared, turns)] == [(1, 1), (3, 1), (4, 2)]
    assert one["seconds"] < shared["seconds"] < 3 * one["seconds"]
    assert turns["seconds"] == pytest.approx(2 * plan("labels=share,kind")["seconds"], rel=0.1)
