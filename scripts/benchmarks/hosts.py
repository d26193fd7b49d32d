"""Clusters across hosts that share no folder, with the store in SeaweedFS: their speed, and cut links.

It needs root, and SeaweedFS's `weed` on the PATH. Neither that nor Python may lie in /tmp, which each host replaces.
"""

import functools
import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

import oocgbm
from benchmarks.harness import Bench
from benchmarks.workloads import Workload

if TYPE_CHECKING:
    from benchmarks.network import Network

_WORKERS = [f"worker-{number}" for number in range(4)]
_DELAY, _MOST_SLOWDOWN, _TIMED_ROUNDS, _TURNS = 0.001, 1.3, 4, 3
_PARAMS = {"objective": "binary", "device_type": "cpu", "num_threads": 1, "look_ahead": False}
_SMALL = Workload("hosts-small", 40_000, 40, 255)
_FAULT_PARAMS = {"num_leaves": 8, "num_iterations": 60, "worker_timeout": 4, "watchdog_timeout": 60}
# Whatever takes longer than this is a hang.
_MOST_SECONDS = 400


def across_hosts(bench: Bench, names: list[str]) -> None:
    if not shutil.which("weed"):
        raise SystemExit("this suite needs SeaweedFS's weed on the PATH")
    jobs = {"speed": _speed, "tunnel": _through_the_scheduler, "cuts": _cuts, "losses": _losses}
    from benchmarks.network import Network  # It imports what only Unix has.

    with Network(["client", "scheduler", "store", *_WORKERS], _DELAY) as network:
        site = _Site(network)
        bench.run_jobs({name: functools.partial(job, site) for name, job in jobs.items()}, names or jobs)


class _Site:
    """A client, a scheduler, an S3 server and four workers, each on a host of its own."""

    def __init__(self, network: "Network") -> None:
        self.network, self.hosts = network, network.hosts
        self.client, self.scheduler = self.hosts["client"], f"tcp://{self.hosts['scheduler'].address}:8786"
        kept = ("PATH", "PYTHONPATH", "HOME", "OMP_WAIT_POLICY", "OPENBLAS_NUM_THREADS")
        self._environment = {name: os.environ[name] for name in kept if name in os.environ} | {
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_ENDPOINT_URL": f"http://{self.hosts['store'].address}:8333",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        limits = ("-volume.max=64", "-master.volumeSizeLimitMB=1024", "-master.telemetry=false")
        self.start("store", "weed", "server", "-s3", "-dir=/tmp", f"-ip={self.hosts['store'].address}", *limits)
        self.start_scheduler("scheduler")
        for name in _WORKERS:
            self.start_worker(name)
        making = "import s3fs; s3 = s3fs.S3FileSystem(); s3.makedirs('data', True); s3.pipe('data/ready', b'1')"
        _wait_until(lambda: self.start("client", sys.executable, "-c", making).wait() == 0)
        self.await_workers()

    def start(self, host: str, *command: object) -> subprocess.Popen[Any]:
        with (self.hosts[host].folder / "log").open("w") as log:
            return self.hosts[host].start(*command, env=self._environment, stdout=log, stderr=log)

    def start_scheduler(self, host: str) -> None:
        self.start(
            host, sys.executable, "-m", "dask", "scheduler", "--no-dashboard", "--host", self.hosts[host].address
        )

    def start_worker(self, host: str, scheduler: str | None = None) -> None:
        options = ("--nthreads=1", "--no-nanny", "--no-dashboard", "--memory-limit=0")
        self.start(host, sys.executable, "-m", "dask", "worker", scheduler or self.scheduler, *options)

    def await_workers(self, scheduler: str | None = None) -> None:
        waiting = f"import distributed; distributed.Client({scheduler or self.scheduler!r}).wait_for_workers(4)"
        _wait_until(lambda: self.start("client", sys.executable, "-c", waiting).wait(_MOST_SECONDS) == 0)

    def command(self, *words: object, **params: Any) -> subprocess.Popen[Any]:
        settings = (f"{name}={value}" for name, value in ({"scheduler": self.scheduler} | params).items())
        return self.start("client", sys.executable, "-m", "oocgbm", *words, *settings)

    def complete(self, *words: object, **params: Any) -> None:
        if self.command(*words, **params).wait(_MOST_SECONDS):
            raise SystemExit(self.log)

    def train(self, store: str, **params: Any) -> subprocess.Popen[Any]:
        for name in ("model.txt", "report.json"):
            (self.client.folder / name).unlink(missing_ok=True)
        return self.command("train", store, "-o", "model.txt", report="report.json", **_PARAMS | params)

    def result(self, training: subprocess.Popen[Any]) -> tuple[str, dict[str, Any]]:
        """Waits for a run that must succeed, and returns its trees and its report."""
        if training.wait(_MOST_SECONDS):
            raise SystemExit(self.log)
        model, report = ((self.client.folder / name).read_text() for name in ("model.txt", "report.json"))
        return _trees(model), json.loads(report)

    def upload(self, path: os.PathLike[str]) -> str:
        """Copies a file or a store to the server, and returns its URL."""
        name = os.path.basename(path)
        (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, self.client.folder / name)
        putting = f"import s3fs; s3fs.S3FileSystem().put({name!r}, 'data/{name}', recursive=True)"
        if self.start("client", sys.executable, "-c", putting).wait():
            raise SystemExit(self.log)
        self.start("client", "rm", "-r", name).wait()
        return f"s3://data/{name}"

    @property
    def log(self) -> str:
        return (self.client.folder / "log").read_text()


def _wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"nothing has happened for {_MOST_SECONDS} s")
        time.sleep(0.02)


def _trees(model: str) -> str:
    return model[model.index("Tree=0") : model.index("end of trees")]


def _speed(site: _Site, bench: Bench) -> None:
    """The same runs take turns on the four hosts, and on a cluster that is all on the client's host."""
    loopback = f"tcp://{site.client.address}:8786"
    site.start_scheduler("client")
    for _ in _WORKERS:
        site.start_worker("client", loopback)
    site.await_workers(loopback)
    for workload in map(bench.workload, ("cluster-wide", "cluster-tall")):
        workload = replace(workload, name=f"{workload.name}-{workload.rows}")
        store = site.upload(workload.store(bench.folder, np))
        runs = [
            site.result(site.train(store, scheduler=scheduler, num_iterations=_TIMED_ROUNDS))
            for scheduler in (loopback, site.scheduler) * _TURNS
        ]
        reports = [report for _, report in runs]
        near, apart = (
            statistics.median(seconds for report in reports[first::2] for seconds in report["round_seconds"][1:])
            for first in (0, 1)
        )
        read = [report["bytes_from_disk"] / report["store_bytes"] for report in reports[1::2]]
        shares = "; ".join(worker["share"] for worker in reports[-1]["workers"])
        bench.show(workload.name, loopback_seconds=near, hosts_seconds=apart, reads=np.round(read, 3), shares=shares)
        bench.target(f"{workload.name}: across hosts, against loopback", apart / near, most=_MOST_SLOWDOWN)
        bench.check(len({trees for trees, _ in runs}) == 1, f"{workload.name}: the same trees")
        bench.check(not any(read[1:]), f"{workload.name}: later runs read no bins")
    site.client.kill_programs()


def _small_store(site: _Site, bench: Bench) -> tuple[str, np.ndarray, oocgbm.Booster]:
    """Has the cluster bin a table. Returns the store's URL, the features, and the model that one process trains."""
    (X, y), path, store = next(_SMALL.batches(np)), bench.folder / f"{_SMALL.name}.npy", "s3://data/small.zarr"
    np.save(path, np.column_stack([y, X]))
    site.complete("bin", site.upload(path), "-o", store, chunk_rows=2048, overwrite=True)
    return store, X, oocgbm.train(_PARAMS | _FAULT_PARAMS | {"verbosity": 0}, oocgbm.Dataset(path))


def _through_the_scheduler(site: _Site, bench: Bench) -> None:
    site.network.cut("client", *_WORKERS)
    store, X, alone = _small_store(site, bench)
    trees, report = site.result(site.train(store, **_FAULT_PARAMS))
    site.complete("predict", "model.txt", store, "-o", "scores.txt")
    same = np.array_equal(np.loadtxt(site.client.folder / "scores.txt"), alone.predict(X))
    site.network.restore()
    _, direct = site.result(site.train(store, **_FAULT_PARAMS))
    seconds = {"relayed": report["round_seconds"], "direct": direct["round_seconds"]}
    figures = {f"{way}_ms_a_round": 1000 * statistics.median(own) for way, own in seconds.items()}
    bench.show("a client that reaches no worker", workers=report["device_name"], **figures)
    bench.check(trees == _trees(alone.model_to_string()), "through the scheduler: the same trees")
    bench.check(same, "through the scheduler: the same predictions")


class _UpsetRun:
    """A run with checkpoints, whose network is upset after its third round."""

    def __init__(self, site: _Site, store: str, upset: Callable[[], object]) -> None:
        self._site, self._store, folder = site, store, f"saved-{secrets.token_hex(4)}"
        self._params = _FAULT_PARAMS | {"checkpoint_dir": folder, "checkpoint_interval": 0}
        self.process = site.train(store, **self._params)
        self.wait_for(lambda: len(list((site.client.folder / folder).glob("checkpoint-*"))) >= 3)
        upset()
        self._upset_at = time.monotonic()

    def wait_for(self, holds: Callable[[], object]) -> None:
        _wait_until(lambda: holds() or self.process.poll() is not None)

    def expect_trees(self, bench: Bench, title: str, alone: oocgbm.Booster, workers: int) -> None:
        trees, report = self._site.result(self.process)
        warnings = [line for line in self._site.log.splitlines() if "going on without" in line]
        same = trees == _trees(alone.model_to_string())
        bench.show(title, same_trees=same, ends_with=report["device_name"], pause=max(report["round_seconds"]))
        print(*warnings, sep="\n", flush=True)
        bench.check(same and bool(warnings), f"{title}: a warning, and the same trees")
        bench.check(report["device_name"] == f"{workers} workers", f"{title}: {workers} workers at the end")

    def expect_error(self, bench: Bench, title: str, alone: oocgbm.Booster) -> str:
        """Checks that the run fails, and resumes on a cluster that is started again. Returns the failed run's log."""
        site, status = self._site, self.process.wait(_MOST_SECONDS)
        seconds, log = time.monotonic() - self._upset_at, site.log
        print(log[log.find("error") :])
        _restart_cluster(site)
        trees, report = site.result(site.train(self._store, **self._params))
        same = trees == _trees(alone.model_to_string())
        bench.show(title, status=status, seconds_to_fail=seconds, resumed_from=report["resumed_from"], same_trees=same)
        is_clear = status == 2 and "the same command resumes it" in log and "Traceback" not in log
        bench.check(is_clear and same and report["resumed_from"] >= 3, f"{title}: a clear error, and a resume")
        return log


def _restart_cluster(site: _Site) -> None:
    for name in ("scheduler", *_WORKERS):
        site.hosts[name].kill_programs()
    site.network.restore()
    site.start_scheduler("scheduler")
    for name in _WORKERS:
        site.start_worker(name)
    site.await_workers()


def _cuts(site: _Site, bench: Bench) -> None:
    """Faults that a run outlives."""
    (store, _, alone), network = _small_store(site, bench), site.network
    for title, ends in {
        "a link between two workers is cut, and restored": _WORKERS[:2],
        "all of a worker's links are cut, and restored": _WORKERS[:1],
    }.items():
        run = _UpsetRun(site, store, lambda ends=ends: network.cut(*ends))
        run.wait_for(lambda: "going on without" in site.log)
        network.restore()
        run.expect_trees(bench, title, alone, workers=4)
    run = _UpsetRun(site, store, lambda: network.cut("client", _WORKERS[0]))
    run.expect_trees(bench, "the link from the client to a worker is cut", alone, workers=4)
    network.restore()
    run = _UpsetRun(site, store, lambda: (network.cut(_WORKERS[0]), site.hosts[_WORKERS[0]].kill_programs()))
    run.expect_trees(bench, "a worker's host is lost", alone, workers=3)
    network.restore()
    site.start_worker(_WORKERS[0])
    site.await_workers()


def _losses(site: _Site, bench: Bench) -> None:
    """Faults that end a run."""
    (store, _, alone), network = _small_store(site, bench), site.network
    for title, lost in {
        "the store's host is lost, and a worker's, whose bins the others must read": ["store", _WORKERS[0]],
        "the scheduler's host is lost": ["scheduler"],
        "every worker's host is lost": _WORKERS,
    }.items():
        run = _UpsetRun(site, store, lambda lost=lost: [network.cut(name) for name in lost])
        log = run.expect_error(bench, title, alone)
        bench.check(("store" in lost) == (store in log[log.find("error") :]), f"{title}: the error names the cause")
