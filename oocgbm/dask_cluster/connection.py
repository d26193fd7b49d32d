"""The dask cluster that `client=`, `scheduler=` or `num_workers=` asks for, and what its workers have to offer."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from typing import Any

import numpy as np

from oocgbm.dask_cluster.machines import Machine, describe_machine
from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder, thread_count
from oocgbm.version import __version__
from oocgbm_storage import StoreError
from oocgbm_storage.locations import full_name, to_location
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.scratch_stores import scratch_lease

# dask pauses and then restarts a worker whose memory nears its limit.
_SHARE_OF_MEMORY_LIMIT = 0.5
_LOCAL_SETTINGS = {
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    # dask would have freed memory returned at once, and each block would then touch fresh pages.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

_thread = threading.local()


class ClusterError(OSError):
    """The cluster cannot be reached, or loses its workers."""


def wants_cluster(params: Params, client: Any) -> bool:
    given = {"client": client is not None, "scheduler": params.scheduler, "num_workers": params.num_workers}
    names = [name for name, value in given.items() if value]
    if len(names) > 1:
        raise ParameterError(f"{names[0]} and {names[1]} each choose a cluster; give one of them")
    return bool(names) or cluster_of_this_thread() is not None


def with_a_worker_for_each_gpu(params: Params, client: Any) -> Params:
    if len(params.gpu_device_id) > 1 and not wants_cluster(params, client):
        return params.updated({"num_workers": len(params.gpu_device_id)})
    return params


def cluster_of_this_thread() -> Any:
    """The client of the surrounding `one_cluster`, if any."""
    return getattr(_thread, "client", None)


@contextlib.contextmanager
def one_cluster(params: Params, client: Any) -> Iterator[bool]:
    """Has all the work within use the same cluster, if one is asked for. Gives whether one is."""
    if not wants_cluster(params, client):
        yield False
        return
    outer = cluster_of_this_thread()
    with connected(params, client) as _thread.client:
        try:
            yield True
        finally:
            _thread.client = outer


@contextlib.contextmanager
def connected(params: Params, client: Any = None) -> Iterator[Any]:
    """A dask client. One that is given stays open, and the user's default client stays the default."""
    from distributed import Client
    from distributed.utils import silence_logging_cmgr

    client = cluster_of_this_thread() if client is None else client
    if client is not None:
        if not isinstance(client, Client):
            raise TypeError(f"client must be a dask.distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise ParameterError(
                "client is asynchronous, and this call would block its event loop; "
                "make the call in another thread, for example with asyncio.to_thread"
            )
        if client.status == "closed":
            raise ParameterError("client is closed")
        yield client
        return
    if params.scheduler:
        _check_transport(params.scheduler)
    with contextlib.ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(_log_level(params)))
        with task("Starting workers" if params.scheduler is None else "Connecting"):
            address = params.scheduler or stack.enter_context(_local_cluster(params))
            try:
                client = stack.enter_context(contextlib.closing(Client(address, set_as_default=False)))
            except (OSError, ValueError) as error:
                raise ClusterError(f"cannot reach the scheduler at {params.scheduler or address}: {error}") from None
        yield client


def _check_transport(scheduler: str) -> None:
    """dask meets these faults with a traceback, and its client then takes a minute to close."""
    from distributed.comm import parse_address
    from distributed.comm.registry import get_backend
    from distributed.security import Security

    subject = f"scheduler={scheduler}"
    try:
        scheme = parse_address(scheduler)[0]
        get_backend(scheme)
    except ValueError as error:
        raise ParameterError(f"{subject}: {error}") from None
    security = Security()
    if security.require_encryption and scheme in ("tcp", "ws"):
        raise ParameterError(f"{subject} is not encrypted, which dask's require-encryption forbids; use tls://")
    settings = "dask's settings distributed.comm.tls.ca-file, .client.cert and .client.key"
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise ParameterError(f"the files that {settings} name cannot be used: {error}") from None
    if context is None and scheme == "tls":
        raise ParameterError(f"{subject} uses TLS, which needs {settings}")


@contextlib.contextmanager
def _local_cluster(params: Params) -> Iterator[Any]:
    """Whoever can connect to a dask process can run code in it, so these demand a key that is made for this cluster.

    The workers are given the key through a pipe.
    """
    import dask

    with (
        scratch_lease(scratch_folder(params)) as lease,
        dask.config.set({**_LOCAL_SETTINGS, "temporary-directory": str(lease.folder)}),
        _keeping_environment(),
        contextlib.ExitStack() as stack,
    ):
        # dask cannot close a cluster that is half started, so Ctrl-C here waits for the thread.
        with ThreadPoolExecutor(1) as pool:
            cluster = pool.submit(lambda: stack.enter_context(_start_local_cluster(params))).result()
        yield cluster


def _start_local_cluster(params: Params) -> Any:
    from distributed import LocalCluster, Security

    if sys.platform != "win32" and hasattr(signal, "pthread_sigmask"):
        # The workers inherit this thread's mask, which covers their imports. Starting the tracker would clear it.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return LocalCluster(
            n_workers=params.num_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            protocol="tls",
            security=Security.temporary(),
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0", "preload": [__name__]},
            memory_limit=0,
            preload=[__name__],
            silence_logs=_log_level(params),
        )
    except RuntimeError as error:
        raise ClusterError(
            f"the local workers did not start ({error}); each imports the script that started it, which must "
            'keep its own work under `if __name__ == "__main__":`'
        ) from None


def _log_level(params: Params) -> int:
    """dask logs tracebacks of faults that it gets over, or that end in an error of ours."""
    return logging.WARNING if params.verbosity > 1 else logging.CRITICAL


def dask_setup(server: Any) -> None:
    """dask calls this as the local scheduler starts, and in each local worker."""
    from distributed import Worker

    server.http_server.stop()  # dask always opens this port, and asks its callers for no key.
    if isinstance(server, Worker):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, but the client ends them.


@contextlib.contextmanager
def _keeping_environment() -> Iterator[None]:
    """dask hands settings such as OMP_NUM_THREADS=1 to its workers by changing this process's environment."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Of the workers that are there now. The memory and the threads are those of the smallest."""

    slots: int  # tasks that all workers can run at a time
    slots_per_process: int
    memory_per_process: int
    threads_per_task: int


def measure(client: Any, params: Params) -> Capacity:
    """Waits for a first worker. `host_memory` is for each process; by default those on a machine share its memory."""
    with task("Waiting for a worker"):
        client.submit(int, pure=False).result()
    check_installed(client)
    # Tasks use no GPU, so the workers are spared the search for one.
    workers = list(client.run(describe_machine, params=params.updated({"device_type": "cpu"})).values())
    slots_by_process = Counter[tuple[str, int]]()
    for worker in workers:
        slots_by_process[worker.host, worker.process] += worker.dask_threads
    processes = Counter(host for host, _ in {*slots_by_process, (socket.gethostname(), os.getpid())})

    def memory_of(worker: Machine) -> int:
        if worker.free_memory == params.host_memory:
            return worker.free_memory
        share, limit = worker.free_memory // processes[worker.host], worker.memory_limit
        return min(share, int(limit * _SHARE_OF_MEMORY_LIMIT)) if limit else share

    threads = max(1, thread_count(params) // params.num_workers) if params.num_workers else 1
    return Capacity(slots_by_process.total(), max(slots_by_process.values()), min(map(memory_of, workers)), threads)


def pickle_for_task(value: Any) -> np.ndarray:
    """`value` as an argument that dask does not search. As `bytes` it would go through msgpack, which ends at 4 GiB."""
    return np.frombuffer(pickle.dumps(value), np.uint8)


def check_installed(client: Any) -> None:
    """The scheduler needs oocgbm too, since it unpickles the tasks."""
    for address, found in client.run(version_probe()).items():
        check_version(f"the worker {address}", found)
    check_version(f"the scheduler {client.scheduler.address}", client.run_on_scheduler(version_probe()))


def version_probe() -> Callable[[], str]:
    """A local function travels whole, so it also runs where oocgbm is absent or another version."""

    def describe() -> str:
        try:
            from oocgbm.version import __version__ as version
        except ImportError as error:
            return f"no oocgbm ({error})"
        return f"oocgbm {version}"

    return describe


def check_version(place: str, found: str) -> None:
    """`found` is what `version_probe` gave there."""
    if found != f"oocgbm {__version__}":
        raise ClusterError(f"{place} has {found}, but this is oocgbm {__version__}; install that version there")


def check_shared(client: Any, paths: Sequence[str | os.PathLike[str]]) -> None:
    for path in map(full_name, map(to_location, paths)):
        if isinstance(path, RemotePath):
            for address, problem in client.run(_why_unseen, path.afresh()).items():
                if problem:
                    raise ClusterError(
                        f"the worker {address} does not see {path}: {problem}; workers get storage_options, "
                        "but not this process's environment or files of credentials"
                    )
            continue
        for address, exists in client.run(os.path.exists, path).items():
            if not exists:
                raise ParameterError(
                    f"the worker {address} does not see {path}; the input and the store (for a temporary store, "
                    "scratch_dir) must be on a file system that all workers share, under the same paths"
                )


async def _why_unseen(path: RemotePath) -> str:
    """In a thread, since the worker must go on answering while a request is retried."""
    try:
        return "" if await asyncio.to_thread(path.exists) else "it is not there"
    except StoreError as error:
        return str(error)
