import json
import os
import re
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from command_line import call, launch, succeeded, write_table
from oocgbm.cli.prediction_files import write_parquet, write_text
from oocgbm.columns.model_input import ValueBatch


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return succeeded(call(*line.split()))


def test_bin_train_and_predict(device_type):
    write_table("part-1.csv", seed=1)
    write_table("part-2.csv", seed=2)
    features, label = write_table("test.csv", seed=3)
    run("bin part-*.csv -o train.zarr label=y --max-bin 15 chunk_rows=256")
    run("bin test.csv -o test.zarr reference=train.zarr")
    trained = run(
        "train train.zarr -o model.txt objective=binary num_trees=10 valid=test.zarr,test.csv metric=auc "
        f"metric_freq=5 is_training_metric=true report=report.json device={device_type}"
    )
    run("predict model.txt test.csv -o from_file.txt")
    run("predict model.txt test.zarr -o from_store.parquet")

    predictions = np.loadtxt("from_file.txt")
    np.testing.assert_allclose(predictions, lightgbm.Booster(model_file="model.txt").predict(features), rtol=1e-9)
    np.testing.assert_array_equal(pq.read_table("from_store.parquet")["prediction"], predictions)
    auc = roc_auc_score(label, predictions)
    assert auc > 0.8
    assert trained.stdout == ""
    assert re.findall(r"\[(\d+)\]\ttraining's auc", trained.stderr) == ["5", "10"]
    assert f"valid_1's auc: {auc:g}\tvalid_2's auc: {auc:g}" in trained.stderr
    assert json.loads(Path("report.json").read_text())["metrics"]["valid_1"]["auc"][-1] == pytest.approx(auc)


def test_a_file_binned_on_the_way_gives_the_model_of_its_store_and_leaves_nothing():
    write_table("train.csv")
    run("bin train.csv -o train.zarr label=y max_bin=15")
    run("train train.zarr -o from_store.txt num_trees=3")
    quiet = run("train train.csv -o from_file.txt num_trees=3 label=y max_bin=15 scratch_dir=scratch verbose=-1")
    assert Path("from_file.txt").read_text() == Path("from_store.txt").read_text()
    assert "[max_bin: 15]" in Path("from_store.txt").read_text()
    assert quiet.stderr == ""
    assert os.listdir("scratch") == []


def test_early_stopping_saves_the_best_round():
    write_table("train.csv", seed=1)
    features, label = write_table("valid.csv", seed=2)
    run("train train.csv -o model.txt label=y objective=binary eta=0.5 valid=valid.csv early_stopping=3 report=r.json")
    losses = json.loads(Path("r.json").read_text())["metrics"]["valid_1"]["binary_logloss"]
    model = lightgbm.Booster(model_file="model.txt")
    assert model.num_trees() == np.argmin(losses) + 1 == len(losses) - 3
    assert log_loss(label, model.predict(features)) == pytest.approx(min(losses))


@pytest.mark.parametrize("objective", [{"objective": "regression"}, {"objective": "multiclass", "num_class": 3}])
def test_predictions_are_written_as_lightgbm_writes_them(objective):
    features, label = write_table("table.csv", classes=3)
    np.savetxt("plain.csv", np.column_stack([label, features]), "%g", ",")
    model = lightgbm.train({**objective, "verbosity": -1, "num_threads": 1}, lightgbm.Dataset(features, label), 6)
    model.save_model("model.txt")
    run("predict model.txt plain.csv -o out.txt raw_score=true start_iteration_predict=1 num_iteration_predict=4")
    expected = model.predict(features, raw_score=True, start_iteration=1, num_iteration=4).reshape(len(label), -1)
    assert Path("out.txt").read_text().splitlines() == ["\t".join(f"{value:.17g}" for value in row) for row in expected]


@pytest.mark.parametrize("rows", [0, 50_001])
def test_writers_keep_every_row_of_uneven_batches(rows):
    values = np.random.default_rng(0).normal(size=(rows, 3))
    batches = np.split(values, [0, 1, 7, 30_000])
    batches = list(map(ValueBatch, batches))
    assert write_text(batches, 3, Path("out.txt")) == write_parquet(batches, 3, Path("out.parquet")) == rows
    np.testing.assert_array_equal(np.array(Path("out.txt").read_text().split(), float), values.ravel())
    assert pq.read_table("out.parquet").to_pydict() == {f"prediction_{k}": values[:, k].tolist() for k in range(3)}


def test_info_and_verify_describe_a_store():
    Path("table.csv").write_text("y,[bold]a\x1b[2J,b\n" + "".join(f"{row % 2},{row},\n" for row in range(90)))
    run("bin table.csv -o store")
    facts = json.loads(run("info store --json").stdout)
    assert [facts[key] for key in ("rows", "features", "bytes", "format_version")] == [90, 2, 90 * 4, 1]
    assert " [bold]a\\x1b[2J " in run("info store").stdout
    assert "intact" in run("verify store").stdout


def test_the_demo_trains_out_of_core_and_leaves_nothing(tmp_path):
    printed = succeeded(launch("demo", env=os.environ | {"TMPDIR": str(tmp_path)})).stdout
    store, budget = (float(re.search(rf"{before}([\d.]+) MB", printed)[1]) for before in ("store of ", "_memory="))
    assert store >= 3 * budget
    assert "streaming 0 B" not in printed
    assert float(re.search(r"Test AUC: (\S+)", printed)[1]) > 0.85
    assert os.listdir(tmp_path) == []
