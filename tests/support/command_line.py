"""Runs the `oocgbm` command, in this process for speed or in a new one where that matters."""

import contextlib
import io
import subprocess
import sys

import numpy as np

from oocgbm.cli import main

COMMAND = [sys.executable, "-m", "oocgbm"]


def call(*words):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main(list(map(str, words)))
    return subprocess.CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())


def launch(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result


def error_of(result):
    """The `error:` lines of a run that was refused as it should be."""
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert (result.returncode, bool(errors), "Traceback" in result.stderr) == (2, True, False), result.stderr
    return "\n".join(errors)


def write_table(path, *, rows=600, seed=0, classes=2):
    """A CSV file whose label `y`, the second column, follows `a` and `b`. Returns its features and labels."""
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(rows, 4)).round(3)
    score = features[:, 0] - features[:, 1] + generator.normal(size=rows)
    label = np.digitize(score, np.arange(classes - 1))
    np.savetxt(path, np.insert(features, 1, label, axis=1), "%g", ",", header="a,y,b,c,d", comments="")
    return features, label


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
