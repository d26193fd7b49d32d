import os
from pathlib import Path

import lightgbm
import numpy as np
import pytest

import oocgbm
from command_line import call, contents, error_of, succeeded

SETTINGS = {"objective": "binary", "num_leaves": 4, "num_iterations": 4, "learning_rate": 0.5, "device": "cpu"}


def save(path, table, **options):
    np.savetxt(path, table, "%g", ",", **options)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """The label and five features. Its first row could pass for a header."""
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    features = generator.normal(size=(500, 5)).round(2)
    table = np.column_stack([features[:, 0] - features[:, 1] + generator.normal(size=500) > 0, features])
    table[0] = range(6)
    save("train.csv", table[:300])
    save("a.csv", table[300:400])
    save("b b.csv", table[400:])
    lines = [f"{name} = {value}\n" for name, value in SETTINGS.items()]
    Path("train.conf").write_text("".join(["task = train\ndata = train.csv\n", *lines]))
    return table


def run(*words):
    return succeeded(call("config=train.conf", *words)).stderr


def model(path="LightGBM_model.txt"):
    return lightgbm.Booster(model_file=path)


def trees(path="LightGBM_model.txt"):
    return Path(path).read_text().partition("end of trees")[0]


def predictions(*words):
    log = run("task=predict", "input_model=LightGBM_model.txt", *words)
    assert "warning" not in log
    return np.loadtxt("LightGBM_predict_result.txt")


def test_one_config_trains_and_predicts_as_lightgbm_does(table):
    columns = ["label=2", "ignore_column=3"]
    save("train.csv", table[:300, [1, 2, 0, 3, 4, 5]])
    save("train.csv.weight", 1 + np.arange(300) % 3)
    save("with_label.csv", table[300:, [1, 2, 0, 3, 4, 5]])
    save("without_label.csv", table[300:, 1:])
    assert "warning" not in run(*columns)
    settings = SETTINGS | {"verbosity": -1, "label_column": 2, "ignore_column": 3}
    theirs = lightgbm.train(settings, lightgbm.Dataset("train.csv", params=settings))
    for data in ("with_label.csv", "without_label.csv"):
        np.testing.assert_allclose(predictions(f"data={data}", *columns), theirs.predict(table[300:, 1:]), atol=1e-6)
    np.testing.assert_allclose(
        predictions("data=with_label.csv", "raw_score=true", "start_iteration_predict=1", "num_iteration_predict=2"),
        model().predict(table[300:, 1:], 1, 2, raw_score=True),
    )


def test_a_header_is_not_guessed_at(table):
    save("train.csv", table, header="y,a,b,c,d,e", comments="")
    assert "set header=true" in error_of(call("config=train.conf"))
    for words in (["header=true"], ["label=name:y"]):
        run(*words)
        assert model().feature_name() == list("abcde")


def test_metrics_are_logged_for_each_valid_file():
    log = run("test=a.csv,train.csv,b b.csv", "metric=auc", "metric_freq=2")
    lines = [line.split("\t") for line in log.splitlines() if "auc" in line]
    assert [line[0].split()[-1] for line in lines] == ["[2]", "[4]"]
    assert [result.split("'")[0] for result in lines[0][1:]] == ["training", "valid_1", "valid_2"]


def test_snapshots_count_the_rounds_of_this_run():
    run("snapshot_freq=2", "output_model=first")
    run("save_period=3", "input_model=first", "output_model=second", "saved_feature_importance_type=1")
    snapshots = {path.name: model(path).num_trees() for path in Path().glob("*snapshot*")}
    assert snapshots == {"first.snapshot_iter_2": 2, "first.snapshot_iter_4": 4, "second.snapshot_iter_3": 7}
    assert Path("first.snapshot_iter_4").read_text() == Path("first").read_text()
    assert f"Column_0={int(model('second').feature_importance('gain')[0])}\n" in Path("second").read_text()


def test_early_stopping_cuts_the_model_only_if_it_stops_the_run():
    run("valid=a.csv", "early_stopping=3", "num_iterations=100")
    best = model().num_trees()
    theirs = lightgbm.train(
        SETTINGS | {"num_iterations": 100, "early_stopping": 3, "verbosity": -1},
        lightgbm.Dataset("train.csv"),
        valid_sets=[lightgbm.Dataset("a.csv")],
    )
    assert best == theirs.best_iteration
    run("valid=a.csv", "early_stopping=3", f"num_iterations={best + 2}")
    assert model().num_trees() == best + 2
    summary = succeeded(call("inspect", "LightGBM_model.txt"))
    assert ("valid_1" in summary.stdout, "warning" in summary.stderr) == (True, False)
    assert "early_stopping_round=3 has no effect" in run("early_stopping=3")


def test_saved_stores_give_the_same_trees():
    metrics = run("valid=a.csv").count("valid_1")
    expected = trees()
    os.remove("LightGBM_model.txt")
    run("task=save_binary", "valid=a.csv")
    assert not os.path.exists("LightGBM_model.txt")
    saved = contents(Path("train.csv.bin"))
    assert run("valid=a.csv", "save_binary=true").count("which an earlier run binned") == 2
    assert (trees(), contents(Path("train.csv.bin"))) == (expected, saved)
    os.remove("train.csv")
    for data in ("train.csv.bin", "train.csv"):
        assert run(f"data={data}", "valid=a.csv.bin").count("valid_1") == metrics
        assert trees() == expected


def test_a_saved_store_that_is_out_of_date_is_not_trained_on(table):
    run("save_binary=true", "max_bin=3", "valid=a.csv")
    coarse = trees()
    assert "train.csv.bin is out of date" in run()
    assert trees() != coarse
    save("train.csv", table[:200])
    run("save_binary=true", "max_bin=3", "valid=a.csv")
    assert oocgbm.Dataset("train.csv.bin").num_data() == 200


def test_a_saved_store_also_stands_for_the_training_file_as_validation_data():
    result = call("train", "a.csv", "-o", "model.txt", "num_trees=1", "save_binary=true", "valid=a.csv")
    assert "valid_1" in succeeded(result).stderr


def test_lightgbms_own_binary_file_is_read_in_place_of_a_lost_file_and_never_replaced():
    lightgbm.Dataset("train.csv", params={"verbosity": -1}).save_binary("train.csv.bin")
    theirs = Path("train.csv.bin").read_bytes()
    assert "move it away" in error_of(call("config=train.conf", "task=save_binary"))
    assert "save_binary=true is not followed" in run("save_binary=true")
    assert (model().num_trees(), Path("train.csv.bin").read_bytes()) == (4, theirs)
    Path("train.csv").unlink()
    assert "train.csv.bin, a binary Dataset of LightGBM" in run()


def test_a_store_that_was_not_saved_so_is_not_replaced():
    succeeded(call("bin", "a.csv", "-o", "train.csv.bin"))
    assert "overwrite=true" in error_of(call("config=train.conf", "task=save_binary"))
    assert oocgbm.Dataset("train.csv.bin").num_data() == 100


def test_python_passes_over_the_names_of_the_command_line(table, recwarn):
    names = {"task": "train", "data": "x", "config": "x", "output_model": "x", "snapshot_freq": 1, "save_binary": True}
    before = os.listdir()
    plain, other = (oocgbm.train(SETTINGS | own, oocgbm.Dataset(table[:, 1:], table[:, 0])) for own in ({}, names))
    assert (other.model_to_string(), os.listdir(), recwarn.list) == (plain.model_to_string(), before, [])
