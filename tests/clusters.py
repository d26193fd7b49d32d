"""Dask clusters of real processes, on the loopback interface."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time

from distributed import Client, LocalCluster


@contextlib.contextmanager
def local_client(workers, **options):
    options = {"threads_per_worker": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL} | options
    with (
        LocalCluster(
            n_workers=workers,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextlib.contextmanager
def dask_commands(folder):
    """Gives a function that runs `dask ...` as a user would, with these variables in its environment."""
    processes = []

    def run(*words, **variables):
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)} | variables
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen([sys.executable, "-m", "dask", *map(str, words)], env=environment, **quiet))
        return processes[-1]

    try:
        yield run
    finally:
        for process in processes:
            process.kill()
            process.wait()


class UsersCluster:
    """A `dask scheduler` and its `dask worker`s."""

    def __init__(self, run, folder, *options):
        self._run, self._options, file = run, options, folder / f"scheduler-{time.monotonic_ns()}.json"
        listening = ("--host", "127.0.0.1", "--port", 0, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        self.scheduler = run("scheduler", *listening, "--scheduler-file", file, *options)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, **variables):
        options = ("--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard", "--memory-limit", 0)
        return self._run(
            "worker", self.address, *options, "--dashboard-address", "127.0.0.1:0", *self._options, **variables
        )


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)
