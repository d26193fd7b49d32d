"""Starts or reaches the dask cluster that `client=`, `scheduler=` or `num_workers=` asks for."""

import contextlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from multiprocessing import resource_tracker
from typing import Any

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import format_seconds, task
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage.scratch_stores import scratch_lease

_LOCAL_SETTINGS = {
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    # dask's default makes malloc return freed memory at once, and each batch would then have to touch fresh pages.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

# A new worker first has to import oocgbm, and a busy scheduler is slow to answer.
_LEAST_SECONDS_TO_ANSWER = 60.0
# A lost machine may be replaced, which takes far longer than it took to notice the loss.
_TIMEOUTS_TO_REPLACE = 10

_thread = threading.local()


class ClusterError(OSError):
    """The cluster cannot be reached, or loses its workers."""


class Patience:
    """Bounds the client's waits for the scheduler and for workers, by `worker_timeout`."""

    def __init__(self, client: Any, worker_timeout: float) -> None:
        self._client, self._seconds_to_replace = client, _TIMEOUTS_TO_REPLACE * worker_timeout
        self.seconds_to_answer = max(worker_timeout, _LEAST_SECONDS_TO_ANSWER)
        self._empty_since: float | None = None

    def ask_scheduler(self, request: Callable[..., Any], *arguments: Any) -> Any:
        """Await `request(*arguments)` on the client's event loop. Raise `ClusterError` if the scheduler is gone."""
        try:
            if self._client.status != "running":
                raise OSError("the connection has closed")
            return self._client.sync(request, *arguments, callback_timeout=self.seconds_to_answer)
        except (OSError, CancelledError, RuntimeError, AttributeError) as error:
            raise ClusterError(f"the dask scheduler is gone ({str(error) or 'it does not answer'})") from None

    def listed_workers(self) -> set[str]:
        return set(self.ask_scheduler(lambda: self._client.scheduler.ncores()))

    def note_workers(self, count: int, advice: str = "") -> None:
        """Note how many workers are left. Raise `ClusterError` if there have been none for too long."""
        self._empty_since = None if count else self._empty_since or time.monotonic()
        if self._empty_since and 0 < self._seconds_to_replace < time.monotonic() - self._empty_since:
            raise ClusterError(
                f"every worker is lost, and no other has come in {format_seconds(self._seconds_to_replace)}; "
                + (advice or "a higher worker_timeout waits longer")
            )


def wants_cluster(params: Params, client: Any) -> bool:
    """Return whether `client`, `scheduler` or `num_workers` is given (two are an error), or `one_cluster` is open."""
    given = {"client": client is not None, "scheduler": params.scheduler, "num_workers": params.num_workers}
    names = [name for name, value in given.items() if value]
    if len(names) > 1:
        raise ParameterError(f"{names[0]} and {names[1]} each choose a cluster; give one of them")
    return bool(names) or cluster_of_this_thread() is not None


def with_a_worker_for_each_gpu(params: Params, client: Any) -> Params:
    """Return `params` with one local worker for each GPU, if they name several GPUs and no cluster."""
    if len(params.gpu_device_id) > 1 and not wants_cluster(params, client):
        return params.updated({"num_workers": len(params.gpu_device_id)})
    return params


def cluster_of_this_thread() -> Any:
    """Return the dask client of the `with one_cluster(...)` block that this thread is in, or None."""
    return getattr(_thread, "client", None)


@contextlib.contextmanager
def one_cluster(params: Params, client: Any) -> Iterator[bool]:
    """Within the block, have `connected` reuse the cluster that `params` or `client` ask for. Yield False if none."""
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
    """Yield `client`, else the enclosing `one_cluster`'s, else a new dask client for `params`, closed afterwards."""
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
    """Refuse a scheduler address that dask's TLS settings rule out. dask itself fails slowly, with a traceback."""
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
    """Start `num_workers` worker processes on this machine, and close them afterwards.

    Whoever can connect to a dask process can run code in it, so connections need a new TLS key, passed by a pipe.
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
    """Return dask's log level: silent unless `verbosity` > 1, since what it logs is harmless or reported by oocgbm."""
    return logging.WARNING if params.verbosity > 1 else logging.CRITICAL


def dask_setup(server: Any) -> None:
    """Close the HTTP port, and make a worker ignore Ctrl-C. dask calls this in the local scheduler and workers."""
    from distributed import Worker

    server.http_server.stop()  # dask always opens this port, and asks its callers for no key.
    if isinstance(server, Worker):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, but the client ends them.


@contextlib.contextmanager
def _keeping_environment() -> Iterator[None]:
    """Restore `os.environ` afterwards. dask changes it to hand its workers settings such as OMP_NUM_THREADS=1."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


def pickle_for_task(value: Any) -> np.ndarray:
    """Pickle `value` into a uint8 array for a dask task. dask passes arrays on as is, but limits `bytes` to 4 GiB."""
    return np.frombuffer(pickle.dumps(value), np.uint8)
