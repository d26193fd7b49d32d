"""Runs that are stopped by SIGINT, SIGTERM or `time_limit`."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import interrupts
import oocgbm
from command_line import call, succeeded
from long_runs import PARAMS, ROUNDS, Job, before_round
from oocgbm.params import Params
from oocgbm.runtime.devices import check_device
from training_samples import least_budgets, trees_of

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("stopping"))


@pytest.fixture(scope="module")
def paged(job):
    """A scan has many pages."""
    params = PARAMS | {"device_type": "cpu", "time_limit": 86400}
    return params | least_budgets(params, oocgbm.Dataset(job.store))


def checked(result, cause):
    assert result.stdout.count("page\n") == 1, result.stderr
    assert f"{cause} stopped the run after 3 rounds" in result.stderr
    return result


def terminated_in_a_scan(code):
    """SIGTERM needs a process of its own."""
    script = f"""
import sys
sys.path.append({os.path.dirname(interrupts.__file__)!r})
import interrupts, oocgbm.cli
interrupts.interrupt_a_scan("SIGTERM")
{code}
"""
    return checked(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True), "SIGTERM")


def command_stopped_in_a_scan(cause, words):
    if cause == "SIGTERM":
        return terminated_in_a_scan(f"sys.exit(oocgbm.cli.main({words}))")
    with pytest.MonkeyPatch.context() as patch:
        interrupts.interrupt_a_scan(cause, patch.setattr)
        return checked(call(*words), cause)


def words_of(params):
    return [f"{name}={value}" for name, value in params.items()] + [f"num_iterations={ROUNDS}"]


@posix_only
@pytest.mark.parametrize(("cause", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("time_limit", 75)])
def test_train_stops_in_the_middle_of_a_scan_with_the_model_so_far(job, paged, tmp_path, ctrl_c, cause, status):
    model, report, saved = tmp_path / "model.txt", tmp_path / "report.json", tmp_path / "saved"
    saving = {} if cause == "SIGINT" else {"checkpoint_dir": saved}
    words = ["train", str(job.store), "-o", str(model), *words_of(paged | saving | {"report": report})]
    result = command_stopped_in_a_scan(cause, words)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert trees_of(oocgbm.Booster(model_file=model)) == job.expected(3)
    assert json.loads(report.read_text())["stopped_by"] == cause
    job.assert_resumes(saved, 3 if saving else 0)


@posix_only
@pytest.mark.parametrize(("cause", "status"), [("SIGINT", 130), ("time_limit", 75)])
def test_cv_stops_with_the_results_so_far(job, paged, tmp_path, ctrl_c, cause, status):
    words = ["cv", str(job.store), "nfold=2", *words_of(paged | {"host_memory": paged["host_memory"] + 10**6})]
    saving = [*words, f"checkpoint_dir={tmp_path}"]
    result = command_stopped_in_a_scan(cause, saving)
    assert (result.returncode, "over 2 folds, at round 3" in result.stdout) == (status, True)
    assert succeeded(call(*saving)).stdout == succeeded(call(*words[:3], *words_of(PARAMS))).stdout


@posix_only
def test_sigterm_ends_a_python_program_as_usual_but_after_a_checkpoint(job, paged, tmp_path):
    params = paged | {"checkpoint_dir": str(tmp_path)}
    result = terminated_in_a_scan(f"oocgbm.train({params}, oocgbm.Dataset({str(job.store)!r}), 8)")
    assert result.returncode == -signal.SIGTERM
    job.assert_resumes(tmp_path, 3)


@pytest.fixture
def ctrl_c():
    """A shell's background jobs ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("function", [oocgbm.train, oocgbm.cv])
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_in_python_checkpoints_and_then_raises(job, tmp_path, paging_device, ctrl_c, function, presses):
    params = PARAMS | {"device_type": paging_device, "checkpoint_dir": tmp_path}
    interrupt = before_round(2, lambda: [ctrl_c() for _ in range(presses)])
    with pytest.raises(KeyboardInterrupt):
        function(params, oocgbm.Dataset(job.store), ROUNDS, callbacks=[interrupt])
    assert os.listdir(tmp_path) == ["checkpoint-00000001.oocgbm"]


def test_a_callback_is_not_stopped_halfway(job, tmp_path, ctrl_c):
    finished = []

    def predicting(env):
        ctrl_c()
        finished.append(len(env.model.predict(job.store)))

    with pytest.raises(KeyboardInterrupt):
        job.train({"device_type": "cpu", "checkpoint_dir": tmp_path}, predicting)
    assert finished == [6144]
    job.assert_resumes(tmp_path, 1)


@pytest.fixture
def an_hour_passes(monkeypatch):
    clock = type("Clock", (), {"monotonic": lambda: time.monotonic() + 3600})
    return lambda: monkeypatch.setattr("oocgbm.runtime.stopping.time", clock)


@pytest.mark.parametrize("mode", [{}, {"working_set_features": 64, "working_set_rows": 0.5}], ids=["plain", "sets"])
def test_time_limit_in_python_returns_the_model_so_far_at_any_step(job, tmp_path, paging_device, monkeypatch, mode):
    device = check_device(Params.parse({"device_type": paging_device}))
    clock, put = type("Clock", (), {"monotonic": lambda: time.monotonic() + 3600 * (steps[0] <= 0)}), device.put

    def counting(array):
        steps[0] -= 1
        return put(array)

    monkeypatch.setattr("oocgbm.runtime.stopping.time", clock)
    monkeypatch.setitem(vars(device), "put", counting)
    params, stops, steps = (
        mode | {"device_type": paging_device, "checkpoint_dir": tmp_path, "time_limit": "50m"},
        0,
        [1e9],
    )
    job.train(params, rounds=1)
    # The limit comes later and later: in the resume, in a refresh, in a tree.
    for patience in (int(3 * 1.5**power) for power in range(30)):
        steps[0] = patience
        booster = job.train(params)
        if not booster.report["stopped_by"]:
            break
        stops += 1
        assert job.expected(**mode).startswith(trees_of(booster).rstrip())
    assert (stops > 3, trees_of(booster)) == (True, job.expected(**mode))


def test_cv_in_python_returns_the_rounds_before_its_time_limit(job, an_hour_passes):
    params = PARAMS | {"time_limit": "50m"}
    results = oocgbm.cv(params, oocgbm.Dataset(job.store), 8, nfold=2, callbacks=[before_round(3, an_hour_passes)])
    assert results == oocgbm.cv(PARAMS, oocgbm.Dataset(job.store), 2, nfold=2)


def test_a_time_limit_that_allows_no_round_says_so(job, tmp_path, an_hour_passes, caplog):
    result = call("train", job.store, "-o", tmp_path / "model.txt", "time_limit=0.000001")
    assert (result.returncode, "there is no model" in result.stderr, os.listdir(tmp_path)) == (75, True, [])
    job.train({"checkpoint_dir": tmp_path}, rounds=1)
    job.train({"checkpoint_dir": tmp_path, "time_limit": "50m"}, before_round(2, an_hour_passes))
    assert "it needs a longer limit" in caplog.text
