"""Dask clusters of real processes, on the loopback interface."""

import contextlib
import json
import logging
import os
import pkgutil
import subprocess
import sys
import time

import dask
from distributed import Client, LocalCluster

# dask's own monitoring would take more of the CPU than these small runs do.
_CALM = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "30s",
    "distributed.scheduler.work-stealing-interval": "1s",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


@contextlib.contextmanager
def local_client(workers, **options):
    options = {"threads_per_worker": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL} | options
    with dask.config.set(_CALM):
        cluster = LocalCluster(
            n_workers=workers,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@contextlib.contextmanager
def dask_commands(folder):
    """Gives a function that runs `dask ...` as a user would, with these variables in its environment."""
    processes = []
    calm = {"DASK_" + name.upper().replace(".", "__").replace("-", "_"): repr(value) for name, value in _CALM.items()}

    def run(*words, **variables):
        environment = os.environ | calm | {"DASK_TEMPORARY_DIRECTORY": str(folder)} | variables
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen([sys.executable, "-m", "dask", *map(str, words)], env=environment, **quiet))
        return processes[-1]

    try:
        yield run
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def patched_worker(client, target, replace):
    """On one worker, `replace(real)` stands in for the attribute `target`, such as "os:getcwd". Gives its address."""
    address = max(client.nthreads())
    client.run(_patch, target, replace, workers=[address])
    try:
        yield address
    finally:
        if address in client.nthreads():
            client.run(_patch, target, None, workers=[address])


_originals = {}


def _patch(target, replace):
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    original = _originals.setdefault(target, vars(owner).get(name))
    setattr(owner, name, replace(getattr(owner, name)) if replace else original)


class UsersCluster:
    """A `dask scheduler` and its `dask worker`s."""

    def __init__(self, run, folder):
        self._run, file = run, folder / f"scheduler-{time.monotonic_ns()}.json"
        listening = ("--host", "127.0.0.1", "--port", 0, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        self.scheduler = run("scheduler", *listening, "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, **variables):
        listening = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
        options = ("--nthreads", 1, "--no-nanny", "--no-dashboard", "--memory-limit", 0)
        return self._run("worker", self.address, *listening, *options, **variables)


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)
