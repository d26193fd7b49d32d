"""What can be checked on POSIX of how oocgbm behaves elsewhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oocgbm
from command_line import call, succeeded, write_table
from training_samples import trees_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems by hiding parts of Linux")

NAMES = ["größe", "цена", "重さ", "d"]
JOB = """
import importlib, json, os, pkgutil, sys
import oocgbm, oocgbm_kernels, oocgbm_storage
from oocgbm.cli import main
assert not eval("hasattr(os, 'pwrite')", {"os": os, "__name__": "oocgbm"})
for package in (oocgbm, oocgbm_kernels, oocgbm_storage):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith(("__main__", "cuda.binning")):
            importlib.import_module(module.name)
for words in json.loads(sys.argv[1]):
    print(words[0], "ends with", main(words), flush=True)
"""


def path_with(imitation):
    return os.pathsep.join([str(Path(__file__).parents[1] / "support" / imitation), *map(os.path.abspath, sys.path)])


def test_the_main_job_needs_no_posix_call_and_no_utf8_console(tmp_path):
    table = tmp_path / "table.csv"
    features, _ = write_table(table)
    rows = table.read_text().partition("\n")[2]
    table.write_text(",".join([NAMES[0], "y", *NAMES[1:]]) + "\n" + rows, encoding="utf-8")
    training = ["objective=binary", "num_iterations=4", "device_type=cpu"]
    commands = [
        ["bin", "table.csv", "-o", "store", "label=y", "chunk_rows=256"],
        ["bin", "table.csv", "-o", "store", "label=y", "overwrite=true", "num_workers=1"],
        ["verify", "store"],
        ["info", "store"],
        ["train", "store", "-o", "model.txt", *training, "direct_io=true", "report=report.json"],
        ["train", "store", "-o", "model.txt", *training, "checkpoint_dir=checkpoints", "checkpoint_interval=0"],
        ["train", "store", "-o", "model.txt", *training, "checkpoint_dir=checkpoints"],
        ["train", "table.csv", "-o", "cached.txt", "label=y", *training, "cache_dir=cache"],
        ["bin", "table.csv", "-o", "store", "label=y", "append=true"],
        ["predict", "model.txt", "table.csv", "-o", "predictions.txt"],
        ["bin", "table.csv", "-o", "other", "label=цены"],
    ]
    elsewhere = {
        "PYTHONPATH": path_with("without_posix"),
        "PYTHONIOENCODING": "cp1252",
        "PYTHONWARNDEFAULTENCODING": "1",
    }
    result = subprocess.run(
        [sys.executable, "-c", JOB, json.dumps(commands)],
        cwd=tmp_path,
        env=os.environ | elsewhere,
        capture_output=True,
        encoding="cp1252",
        timeout=600,
    )
    statuses = [int(line.split()[-1]) for line in succeeded(result).stdout.splitlines() if " ends with " in line]
    assert statuses == [0] * (len(commands) - 1) + [2], result.stderr
    assert "Traceback" not in result.stderr
    assert "\\u0446\\u0435\\u043d\\u044b" in result.stderr.splitlines()[-1]

    succeeded(call("train", table, "-o", tmp_path / "here.txt", "label=y", *training))
    assert oocgbm.Booster(model_file=tmp_path / "model.txt").feature_name() == NAMES
    expected = oocgbm.Booster(model_file=tmp_path / "here.txt").predict(features)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "predictions.txt"), expected)


def test_the_main_job_needs_nothing_of_linux_and_uses_the_calls_of_macos(tmp_path):
    """The store has more files than macOS lets a process open at once."""
    write_table(tmp_path / "table.csv", rows=34_000)
    training = ["objective=binary", "num_iterations=2"]
    commands = [
        ["bin", "table.csv", "-o", "store", "label=y", "chunk_rows=128"],
        ["train", "store", "-o", "model.txt", *training, "direct_io=true", "checkpoint_dir=run", "report=report.json"],
        ["train", "table.csv", "-o", "cached.txt", "label=y", *training, "cache_dir=cache"],
        ["predict", "model.txt", "store", "-o", "predictions.txt"],
    ]
    job = "import json, sys; from oocgbm.cli import main; sys.exit(any(map(main, json.loads(sys.argv[1]))))"
    elsewhere = {"PYTHONPATH": path_with("like_macos"), "OOCGBM_TEST_CALLS": str(tmp_path / "calls")}
    options = {"cwd": tmp_path, "env": os.environ | elsewhere, "capture_output": True, "text": True, "timeout": 600}
    assert "macOS" in succeeded(subprocess.run([sys.executable, "-c", job, json.dumps(commands)], **options)).stderr
    assert sum(path.is_file() for path in (tmp_path / "store").rglob("*")) > 256
    assert set((tmp_path / "calls").read_text().split()) == {"F_NOCACHE", "F_FULLFSYNC"}
    params = {"objective": "binary", "label": "y", "device_type": "cpu", "verbosity": -1}
    here = oocgbm.train(params, oocgbm.Dataset(tmp_path / "table.csv", params=params), 2)
    for name in ("model.txt", "cached.txt"):
        assert trees_of(oocgbm.Booster(model_file=tmp_path / name)) == trees_of(here)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "predictions.txt"), here.predict(tmp_path / "table.csv"))
