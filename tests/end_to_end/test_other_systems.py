"""What can be checked on POSIX of how oocgbm behaves elsewhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import oocgbm
from command_line import call, succeeded, write_table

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
        "PYTHONPATH": os.pathsep.join(
            [str(Path(__file__).parents[1] / "support" / "without_posix"), *map(os.path.abspath, sys.path)]
        ),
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
