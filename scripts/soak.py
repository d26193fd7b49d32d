"""Kills `oocgbm train` at random moments, and checks that every run still ends with the unbroken run's model.

    python scripts/soak.py [--kills 100] [--jobs 1] [--alternate] [--seed 0]

A chain repeats one command, with bagging, early stopping and both working sets, until that finishes. It exits with 1
if any model differs or any process fails.
"""

import argparse
import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import oocgbm

_SETTINGS = (
    "objective=binary metric=auc,binary_logloss num_leaves=15 learning_rate=0.15 num_iterations=400 rows=0:5000 "
    "valid_rows=5000: early_stopping_round=25 bagging_fraction=0.7 bagging_freq=3 feature_fraction=0.6 "
    "working_set_features=60 working_set_rows=0.5 working_set_refresh=7 num_threads=2 gpu_memory=1GB"
)
_STARTING, _RESUMING, _TRAINING, _WRITING = "starting", "resuming", "training", "aimed at a write"
# Every ten kills have these moments, in a random order.
_MOMENTS = [_STARTING, _RESUMING, *[_TRAINING] * 4, *[_WRITING] * 4]
_MOST_ROUNDS_BEFORE_KILL = 14


class Soak:
    def __init__(self, folder: Path, devices: list[str]) -> None:
        self._folder, self._devices = folder, devices
        generator = np.random.default_rng(0)
        X = generator.standard_normal((6000, 300))
        X[:, 0] = generator.integers(0, 12, len(X))
        y = X[:, 1:41].sum(axis=1) / 2 + X[:, 0] % 3 - 1 + generator.logistic(size=len(X)) > 0
        X[generator.random(X.shape) < 0.02] = np.nan
        params = {"categorical_feature": [0], "chunk_rows": 2048, "max_bin": 63, "verbosity": -1}
        oocgbm.build_store((X, y.astype(float)), folder / "store.zarr", params)
        # The unbroken run also compiles the kernels, which a process that is killed early would never finish.
        models = {self._run_unbroken(device) for device in dict.fromkeys(devices)}
        if len(models) > 1:
            raise SystemExit("FAILED: the unbroken runs on the CPU and the GPU differ")
        (self.expected,) = models

    def _run_unbroken(self, device: str) -> bytes:
        started = time.monotonic()
        with self._launch(self._folder, f"device_type={device}") as process:
            log = _read_until(process, "Training on")
            self._seconds_to_start = time.monotonic() - started
            log += process.communicate()[1]
        if process.returncode or "Early stopping, best" not in log:
            raise SystemExit(f"FAILED: the unbroken run must end by early stopping:\n{log}")
        return (self._folder / "model.txt").read_bytes()

    def _launch(self, folder: Path, *settings: str) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "oocgbm", "train", self._folder / "store.zarr", "-o", folder / "model.txt"]
        return subprocess.Popen([*map(str, command), *_SETTINGS.split(), *settings], stderr=subprocess.PIPE, text=True)

    def run_chains(self, moments: list[str], seed: int) -> Counter[str]:
        """Kills once at each of `moments`, in as many chains as that takes."""
        chance, counts = random.Random(seed), Counter[str]()
        while moments:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            saved = folder / "checkpoints"
            for device in itertools.islice(itertools.cycle(self._devices), chance.randrange(2), None):
                interval = 0 if moments[-1:] == [_WRITING] else chance.choice([0, 0.03])
                settings = (f"device_type={device}", f"checkpoint_dir={saved}", f"checkpoint_interval={interval}")
                with self._launch(folder, *settings) as process:
                    log, is_killed = "", False
                    if moments:
                        log = self._await_moment(process, moments[-1], saved, chance)
                        is_killed = process.poll() is None
                        process.kill()
                    log += process.communicate()[1]
                counts[f"resumes on {device}"] += "Resuming from" in log
                if (process.returncode and not is_killed) or "warning:" in log or "error:" in log:
                    print(f"FAILED: a process ended with {process.returncode}:\n{log}")
                    return counts + Counter(failures=1)
                if process.returncode == 0:
                    break
                moment = moments.pop()
                counts.update(["kills", f"kills {moment}"])
                # The file of an earlier kill stays until a process has got as far as the lock.
                counts["kills inside a checkpoint's write"] += moment != _STARTING and _is_writing(saved)
            counts["finished runs"] += 1
            if (folder / "model.txt").read_bytes() != self.expected:
                print(f"FAILED: a chain of seed {seed} gave another model")
                counts["failures"] += 1
        return counts

    def _await_moment(self, process: "subprocess.Popen[str]", moment: str, saved: Path, chance: random.Random) -> str:
        """Returns the log so far."""
        if moment == _STARTING:
            time.sleep(chance.uniform(0, min(self._seconds_to_start, 5)))
            return ""
        log = _read_until(process, "Training on")
        for _ in range(0 if moment == _RESUMING else chance.randint(1, _MOST_ROUNDS_BEFORE_KILL)):
            log += _read_until(process, "valid_rows's")
        if moment == _WRITING:
            _freeze_in_write(process, saved)
        else:
            time.sleep(chance.uniform(0, 0.2 if moment == _RESUMING else 0.02))
        return log


def _read_until(process: "subprocess.Popen[str]", text: str) -> str:
    log = ""
    for line in process.stderr or ():
        log += line
        if text in line:
            break
    return log


def _is_writing(saved: Path) -> bool:
    return any(saved.glob(".checkpoint-*.partial"))


def _freeze_in_write(process: "subprocess.Popen[str]", saved: Path) -> None:
    """A write takes about a millisecond, so the process is suspended first, and let go if that came too late."""
    with contextlib.suppress(psutil.NoSuchProcess):
        handle = psutil.Process(process.pid)
        while process.poll() is None:
            if _is_writing(saved):
                handle.suspend()
                time.sleep(0.02)
                if _is_writing(saved):
                    return
                handle.resume()
            time.sleep(0.0002)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1, help="chains that run side by side")
    parser.add_argument("--alternate", action="store_true", help="switch between the GPU and the CPU at each kill")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, jobs = random.Random(arguments.seed), arguments.jobs
    moments = [moment for _ in range(0, arguments.kills, 10) for moment in chance.sample(_MOMENTS, 10)]
    shares = [moments[job : arguments.kills : jobs] for job in range(jobs)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        soak = Soak(Path(folder), ["cuda", "cpu"] if arguments.alternate else ["cpu"])
        counts = sum(pool.map(soak.run_chains, shares, [chance.getrandbits(32) for _ in shares]), Counter[str]())
    print(f"trees in the model: {soak.expected.count(b'Tree=')}")
    for name in sorted({*counts, "failures"}):
        print(f"{name}: {counts[name]}")
    return 1 if counts["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
