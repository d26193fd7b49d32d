"""The first minute: `oocgbm doctor` and `oocgbm demo` with empty caches of compiled kernels, and then again."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness import Bench, gpu_name, seconds_of

_MOST_SECONDS_ON_A_GPU = {"doctor": 20, "demo": 15}


def commands(bench: Bench, names: list[str]) -> None:
    jobs = {name: partial(_time_command, name) for name in _MOST_SECONDS_ON_A_GPU}
    bench.run_jobs(jobs, names or jobs)


def _time_command(name: str, bench: Bench) -> None:
    command = [sys.executable, "-m", "oocgbm", name, f"device_type={bench.device}", f"scratch_dir={bench.disk}"]
    with tempfile.TemporaryDirectory() as caches:
        folders = {"NUMBA_CACHE_DIR": "numba", "CUPY_CACHE_DIR": "cupy", "CUDA_CACHE_PATH": "driver"}
        environment = os.environ | {variable: os.path.join(caches, folder) for variable, folder in folders.items()}
        cold, warm = (seconds_of(partial(subprocess.run, command, env=environment, check=True)) for _ in range(2))
    card = {"card": gpu_name()} if bench.device == "cuda" else {}
    bench.show(name, **card, cores=os.cpu_count(), cold_seconds=cold, warm_seconds=warm)
    if card:
        bench.target(f"{name}, cold seconds", cold, most=_MOST_SECONDS_ON_A_GPU[name])
