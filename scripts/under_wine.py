"""Runs oocgbm on a Windows Python under Wine. It needs x86-64 Linux, with wine, micromamba, uv and ld on the PATH.

    python scripts/under_wine.py FOLDER tour               The README's commands, a config, a kill and Ctrl-C
    python scripts/under_wine.py FOLDER pytest [WORD ...]  The tests, with the reason for each that is skipped

FOLDER keeps Wine's drive C: and the packages, 2.5 GB in all, for the next call. The tour compares every model with the
one that this Python trains. It exits with 1 if a check fails.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import oocgbm
from wine_python import WinePython

_ROUNDS, _INTERRUPTED, _MOST_SECONDS = 150, 130, 1800
_FOLDER = "My Données"
_CONFIG = f"""\
# As Notepad saves it.
task = train
objective = binary
data = C:\\{_FOLDER}\\train-1.csv
header = true
label_column = name:y
num_trees = 10
bagging_fraction = 0.8
bagging_freq = 1
output_model = C:\\{_FOLDER}\\config.txt
"""


class Tour:
    """A user's first steps, in a folder whose name has a space and an accent."""

    def __init__(self, python: WinePython) -> None:
        self._python, self._folder = python, python.drive_c / _FOLDER
        self.failures: list[str] = []
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        random = np.random.default_rng(0)
        for name in ("train-1.csv", "train-2.csv"):
            X = random.normal(size=(2000, 8))
            table = np.column_stack([X[:, 0] * X[:, 1] + X[:, 2] > random.logistic(size=len(X)), X])
            header = "y," + ",".join(f"x{number}" for number in range(X.shape[1]))
            np.savetxt(self._folder / name, table, "%.5g", ",", "\r\n", header, comments="")

    def take(self) -> None:
        training = ("train", "train-*.csv", "label=y", "objective=binary", "gpu_memory=6GB")
        self._succeeds(*training, "-o", "model.txt")
        self._has_linux_trees("model.txt", "train-*.csv")
        self._succeeds("predict", "model.txt", "train-2.csv", "-o", "scores.txt")
        here = oocgbm.Booster(model_file=self._folder / "model.txt").predict(self._folder / "train-2.csv")
        is_close = np.allclose(np.loadtxt(self._folder / "scores.txt"), here, rtol=1e-15, atol=0)
        self._check(is_close, "the probabilities are Linux's, but for the last bits of exp")

        (self._folder / "train.conf").write_text(_CONFIG, "utf-8-sig", newline="\r\n")
        self._succeeds(f"config=C:\\{_FOLDER}\\train.conf")
        self._has_linux_trees("config.txt", "train-1.csv", num_trees=10, bagging_fraction=0.8, bagging_freq=1)

        saving = (*training, "-o", "resumed.txt", f"num_trees={_ROUNDS}", "checkpoint_dir=run", "checkpoint_interval=0")
        self._stop(signal.SIGKILL, *saving)
        self._check(not (self._folder / "resumed.txt").exists(), "a killed run leaves no model")
        self._check(self._stop(signal.SIGINT, *saving) == _INTERRUPTED, "Ctrl-C ends a resumed run with status 130")
        rounds = oocgbm.Booster(model_file=self._folder / "resumed.txt").current_iteration()
        self._has_linux_trees("resumed.txt", "train-*.csv", num_trees=rounds)
        self._succeeds(*saving, "direct_io=true")
        self._has_linux_trees("resumed.txt", "train-*.csv", num_trees=_ROUNDS)

        self._succeeds(*training, "-o", "workers.txt", "num_trees=10", "num_workers=2", "chunk_rows=1024")
        self._has_linux_trees("workers.txt", "train-*.csv", num_trees=10)
        self._succeeds("demo")
        self._succeeds("doctor")

    def _check(self, holds: bool, claim: str) -> None:
        print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
        self.failures += [claim] * (not holds)

    def _succeeds(self, *words: str) -> None:
        self._check(self._python.run("-m", "oocgbm", *words, cwd=self._folder) == 0, f"oocgbm {' '.join(words)}")

    def _has_linux_trees(self, model: str, files: str, **params: object) -> None:
        params |= {"objective": "binary", "label": "y", "device_type": "cpu", "verbosity": -1}
        here = oocgbm.train(params, oocgbm.Dataset(self._folder / files, params=params)).model_to_string()
        there = (self._folder / model).read_bytes().decode()
        trees = {text[text.index("Tree=0") : text.index("end of trees")] for text in (here, there)}
        self._check(len(trees) == 1, f"{model} has Linux's trees")

    def _stop(self, number: signal.Signals, *words: str) -> int:
        """Sends a command a signal once it has saved three more rounds, and returns its exit status."""

        def saved() -> int:
            return len(list(self._folder.glob("run/checkpoint-*")))

        wanted, deadline = saved() + 3, time.monotonic() + _MOST_SECONDS
        with self._python.start("-m", "oocgbm", *words, cwd=self._folder) as process:
            try:
                while saved() < wanted and process.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.01)
                process.send_signal(number)
                print(process.communicate(timeout=_MOST_SECONDS)[0].decode(errors="replace"), end="")
            except subprocess.TimeoutExpired:
                process.kill()
        return process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("job", choices=["tour", "pytest"])
    parser.add_argument("words", nargs=argparse.REMAINDER, help="pytest's arguments")
    arguments = parser.parse_args()
    with WinePython(arguments.folder) as python:
        if arguments.job == "pytest":
            return python.run("-m", "pytest", "-rfEs", "-p", "no:cacheprovider", *arguments.words)
        tour = Tour(python)
        tour.take()
        return int(bool(tour.failures))


if __name__ == "__main__":
    sys.exit(main())
