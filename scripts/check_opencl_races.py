"""Runs every OpenCL kernel under Oclgrind, which simulates a device and reports data races and stray accesses.

    python scripts/check_opencl_races.py

It trains on tiny tables twice, with Apple's local memory and work-groups. The first time, Oclgrind also lacks float64
and 64-bit atomics. It exits with 1 if Oclgrind reports anything, if a tree is not the CPU's, or if a kernel never ran.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import oocgbm
from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device
from oocgbm_kernels.opencl.discovery import LIMITS_VARIABLE
from oocgbm_kernels.opencl.launcher import Launcher
from oocgbm_kernels.opencl.sources import read_program

_OCLGRIND = ["oclgrind", "--data-races", "--local-mem-size", "32768", "--max-wgsize", "256", "--disable-pch"]
_OPTIONS = {"apple": "-cl-ext=-cl_khr_fp64,-cl_khr_int64_base_atomics", "": ""}
_ROWS = 400
_RUNS: dict[str, dict[str, Any]] = {
    "quantised": {"max_bin": 15, "use_quantized_grad": True, "look_ahead": True},
    "16-bit bins": {"max_bin": 300, "min_data_in_bin": 1, "num_leaves": 2},
    "sparse": {"max_bin": 3, "min_data_in_bin": 1, "working_set_features": 6, "working_set_rows": 0.6},
}


def _train_on_the_simulator() -> None:
    launched, launch = set(), Launcher.launch

    def noting_launch(launcher: Launcher, name: str, *arguments: Any) -> None:
        launched.add(name)
        launch(launcher, name, *arguments)

    Launcher.launch = noting_launch
    # Oclgrind rounds its quotients correctly, but does not say so.
    kernels = choose_device(Params.parse({"device_type": "opencl"})).kernels
    kernels._limits = kernels._limits._replace(divides_exactly=True)
    random = np.random.default_rng(0)
    X = np.column_stack([random.random((_ROWS, 3)), random.integers(0, 3, (_ROWS, 3))])
    rare = random.random((_ROWS, 40)) < 0.012
    y = X[:, 0] + X[:, 4] + 3 * rare[:, 0] + random.random(_ROWS) > 2
    for name, settings in _RUNS.items():
        data = oocgbm.Dataset(scipy.sparse.csr_array(np.hstack([X, rare])) if name == "sparse" else X, y)
        params = {"objective": "binary", "num_leaves": 4, "min_data_in_leaf": 3, "verbosity": -1} | settings
        ours, cpus = (oocgbm.train(params | {"device_type": device}, data, 2) for device in ("opencl", "cpu"))
        if ours.dump_model()["tree_info"] != cpus.dump_model()["tree_info"] or ours.report["healed"]:
            sys.exit(f"{name}: the trees are not the CPU's")
        print(f"{name}: the CPU's trees on {ours.report['device_name']}", flush=True)
    if idle := read_program(has_float64=not os.environ[LIMITS_VARIABLE]).parameters.keys() - launched:
        sys.exit(f"these kernels never ran: {', '.join(sorted(idle))}")


def main() -> int:
    for limits, options in _OPTIONS.items():
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log"  # Oclgrind's exit status ignores what it finds.
            command = [*_OCLGRIND, "--build-options", options, "--log", log, sys.executable, __file__, "--simulated"]
            status = subprocess.run(command, env=os.environ | {LIMITS_VARIABLE: limits}, check=False).returncode
            if (findings := log.read_text(errors="replace") if log.exists() else "") or status:
                print(findings[:10_000])
                return 1
    print("Oclgrind found nothing.")
    return 0


if __name__ == "__main__":
    sys.exit(_train_on_the_simulator() if "--simulated" in sys.argv else main())
