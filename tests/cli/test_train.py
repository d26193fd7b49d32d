import json
import os
import re
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from command_line import call, succeeded, write_table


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
