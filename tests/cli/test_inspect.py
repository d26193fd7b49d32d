import errno
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import oocgbm
from awkward_names import LONG_NAME, NAMES, SHOWN, awkward_model_text
from command_line import call, error_of, succeeded, write_table
from html_page import Page
from lightgbm_models import awkward_table, train_lightgbm

TRAIN = ["label=y", "objective=binary", "num_leaves=4", "device=cpu", "num_threads=1", "verbosity=0"]
REPORT = Path("model.txt.report.json")


def inspected(*words):
    """The terminal's lines, with single spaces, and the page."""
    result = succeeded(call("inspect", *words, "-o", "page.html"))
    return [" ".join(line.split()) for line in result.stdout.split("\n")], Page(Path("page.html").read_text("utf-8"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_table(folder / "table.csv")
    options = ["valid_rows=400:600", "rows=0:400", "metric=auc", "eta=0.9", "early_stopping_round=3"]
    succeeded(call("train", folder / "table.csv", "-o", folder / "model.txt", *TRAIN, *options))
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_train_and_then_inspect_shows_curves_and_times():
    report = json.loads(REPORT.read_text())
    best, auc = report["best_iteration"], np.array(report["metrics"]["valid_rows"]["auc"])
    assert 0 < best < len(auc)
    lines, page = inspected("model.txt")
    assert {f"Trees {best}", f"Best round {best}", f"auc valid_rows {auc[best - 1]:.5g} {best}"} <= set(lines)
    assert {"best", "Seconds per round", "binning", "growing", "Scans", "Read from disk"} <= set(page.texts)
    np.testing.assert_allclose(page.curves[0][:, 0], np.linspace(0, 1000, len(auc)), atol=0.06)
    assert np.corrcoef(page.curves[0][:, 1], auc)[0, 1] < -0.9999
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import|://", Path("page.html").read_text("utf-8"))


def test_a_model_of_lightgbms_has_its_importances_and_says_how_to_get_the_rest():
    model = train_lightgbm(*awkward_table())
    model.save_model("theirs.txt")
    gains, splits = model.feature_importance("gain"), model.feature_importance()
    lines, page = inspected("theirs.txt")
    rows = [line.split() for line in lines if line.startswith("Column_")]
    assert [(name, share, count) for name, share, _, count in rows] == [
        (f"Column_{at}", f"{gains[at] / gains.sum():.1%}", str(splits[at])) for at in np.argsort(-gains) if splits[at]
    ]
    assert {cell for row in rows for cell in row} | {"Gain of each round"} <= set(page.texts)
    assert [len(curve) for curve in page.curves] == [8]
    assert all(any("report=FILE" in text for text in texts) for texts in (lines, page.texts))


def test_a_report_follows_its_trees_and_a_stale_one_is_not_shown():
    Path("copy.txt").write_bytes(Path("model.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert "best" in inspected("copy.txt", f"report={REPORT}")[1].texts
    oocgbm.Booster(model_file="copy.txt").save_model("model.txt", num_iteration=1)
    lines, page = inspected("model.txt")
    assert all(any("belongs to another model" in text for text in texts) for texts in (lines, page.texts))
    assert not {"best", "Seconds per round"} & set(page.texts)


def test_report_names_another_place_and_a_continued_run_counts_on():
    rounds = oocgbm.Booster(model_file="model.txt").current_iteration()
    options = ["input_model=model.txt", "num_iterations=2", "is_training_metric=true", "report=run.json"]
    succeeded(call("train", "table.csv", "-o", "more.txt", *TRAIN, *options))
    assert not Path("more.txt.report.json").exists()
    lines, _ = inspected("more.txt", "report=run.json")
    assert any(re.fullmatch(rf"binary_logloss training \S+ {rounds + 2}", line) for line in lines)
    assert not any("report" in line for line in lines)


def test_a_report_that_cannot_be_kept_does_not_lose_the_model(monkeypatch):
    def fail(report, path, origins):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr("oocgbm.inspection.report_file.write_report", fail)
    result = succeeded(call("train", "table.csv", "-o", "new.txt", *TRAIN, "num_iterations=1"))
    assert "the model is saved, but not its report" in result.stderr
    assert oocgbm.Booster(model_file="new.txt").num_trees() == 1
    if os.name == "posix":
        assert "report" not in succeeded(call("train", "table.csv", "-o", os.devnull, *TRAIN, "num_trees=1")).stderr


def test_a_damaged_report_is_an_error_and_leaves_no_page():
    REPORT.write_text("[1]")
    assert f"{REPORT} is damaged" in error_of(call("inspect", "model.txt", "-o", "page.html"))
    assert not Path("page.html").exists()


def test_bad_paths_are_errors():
    assert "cannot read the report absent.json" in error_of(call("inspect", "model.txt", "report=absent.json"))
    assert "not a LightGBM text model" in error_of(call("inspect", "table.csv"))
    for output in ("model.txt", REPORT):
        assert "would overwrite" in error_of(call("inspect", "model.txt", "-o", output))


def test_a_report_with_other_keys_is_shown_as_far_as_it_goes():
    metrics = {"valid": {"auc-mean": [0.5, None, 0.75], "none": [None], "empty": []}}
    REPORT.write_text(json.dumps({"metrics": metrics, "seconds": {"binning": 1, "dreaming": 3}, "new": [{}]}))
    lines, page = inspected("model.txt")
    assert {"auc-mean valid 0.75 3", "dreaming 75.0% 3 s", "binning 25.0% 1 s", "Total time 4 s"} <= set(lines)
    assert {"dreaming", "75.0%", "No value is finite."} <= set(page.texts)
    assert any("does not say which model" in line for line in lines)


def test_what_is_left_out_is_mentioned():
    metrics = {f"set {number}": {"l2": [1, 2]} for number in range(8)}
    REPORT.write_text(json.dumps({"metrics": metrics, "round_seconds": [30, 5, 1, 1.5, 1, 1]}))
    lines, page = inspected("model.txt")
    assert "and 2 more" in lines
    assert {"The report has 2 more curves.", "Not drawn: round 1 took 30 s, round 2 took 5 s."} <= set(page.texts)
    assert [len(curve) for curve in page.curves] == [2] * 6 + [4]


def test_names_stay_text_in_the_page_and_the_terminal():
    Path("model.txt").write_text(awkward_model_text(), encoding="utf-8")
    metrics = {name: {name: [1.0, 2.0]} for name in NAMES}
    REPORT.write_text(json.dumps({"metrics": metrics, "seconds": dict.fromkeys(NAMES, 1), "device_name": "<script>"}))
    lines, page = inspected("model.txt")
    assert not page.tags & {"script"}
    for shown in SHOWN.values():
        # As a feature, a metric, a data set and a phase.
        assert page.texts.count(shown) >= 4, shown
        assert sum(line.startswith(f"{shown} ") for line in lines) == 3, shown
        assert f"{shown} {shown} 2 2" in lines
    assert all(text.replace("\n", "").isprintable() for text in lines + page.texts)
    assert max(map(len, lines)) < 120
    assert any(text.startswith("start") and text.endswith("end") and text != LONG_NAME for text in page.texts)
