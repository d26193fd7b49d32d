"""Runs calls as dask tasks. dask runs the tasks of a lost worker again."""

import asyncio
import contextlib
import dataclasses
import itertools
import pickle
import secrets
import threading
import time
import traceback
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError
from typing import Any

from distributed import KilledWorker, get_worker
from distributed.client import ClosedClientError

from oocgbm.dask_cluster.checks import check_installed
from oocgbm.dask_cluster.connection import ClusterError, Patience, pickle_for_task
from oocgbm.errors import InputError
from oocgbm.runtime.calls import Call, Cancelled, Gauge, in_order
from oocgbm.runtime.progress import Task
from oocgbm.version import __version__
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_TO_STOP = 10.0
_SECONDS_BETWEEN_LOOKS = 2.0
# A worker remembers only this many idle runs, since a run whose client was killed never says that it has ended.
_MOST_RUNS_KEPT = 4


@dataclasses.dataclass(frozen=True)
class ClusterRunner:
    """Runs function calls as dask tasks, and yields their results in order. It implements `runtime.calls.Runner`."""

    client: Any
    slots: int
    slots_per_process: int  # the most calls that a process may run at a time, however many threads it has
    worker_timeout: float = 0.0

    def run(self, shared: Any, calls: Iterable[Call], bar: Task) -> Generator[Any, None, None]:
        client, name = self.client, f"oocgbm-{secrets.token_hex(8)}"
        gauges: list[Gauge] = []
        futures: dict[int, Any] = {}
        patience = Patience(client, self.worker_timeout)
        # The shared data is a task's result, and not scattered, so that dask can make it again if its worker is lost.
        package = client.submit(bytes, pickle_for_task((shared, self.slots_per_process)), key=f"{name}-shared")

        # A worker may join after the check at the start. A local function also runs where oocgbm is absent.
        def perform(version: str, *arguments: Any) -> Any:
            from oocgbm.version import __version__ as installed

            if installed != version:
                raise ImportError(f"a worker has oocgbm {installed}, but this is oocgbm {version}")
            from oocgbm.dask_cluster.runner import _perform  # As a global, it would be imported before the check.

            return _perform(*arguments)

        def start(number: int, call: Call) -> Any:
            gauges.append(Gauge(bar, call.weight))
            needs = [] if call.needs is None else [client.compute(call.needs)]
            work = pickle_for_task((call.function, call.arguments))
            key = f"{call.function.__name__.strip('_')}-{name[-16:]}{number:08x}"
            futures[number] = client.submit(perform, __version__, name, package, number, work, *needs, key=key)
            return _Awaited(futures[number], patience)

        client.subscribe_topic(name, lambda event: gauges[event[1][0]].show(event[1][1]))
        try:
            for number, (result, error, cause) in enumerate(in_order(map(start, itertools.count(), calls), self.slots)):
                del futures[number]
                if error is not None:
                    raise error from cause
                gauges[number].fill()
                yield result
        except ImportError:
            check_installed(client)
            raise
        except KilledWorker:
            raise ClusterError(
                "each worker that took up one part of the work has died; if they ran out of memory, lower host_memory"
            ) from None
        except (CancelledError, ClosedClientError) as error:
            reason = getattr(error, "reason", None) or "the client has closed"
            raise ClusterError(f"the cluster dropped the work: {reason}") from None
        finally:
            # The cluster may be gone, and then so are the calls.
            with contextlib.suppress(Exception):
                if client.status == "running":
                    client.cancel(list(futures.values()))
                    client.run(_end_run, name, on_error="ignore", callback_timeout=_SECONDS_TO_STOP)
                    client.unsubscribe_topic(name)


@dataclasses.dataclass(frozen=True)
class _Awaited:
    """A dask future whose `result` does not wait for ever on a cluster that has lost its workers or its scheduler."""

    future: Any
    patience: Patience

    def result(self) -> Any:
        while not self.future.done():
            try:
                result = self.future.result(timeout=_SECONDS_BETWEEN_LOOKS)
                break
            except TimeoutError:
                self.patience.note_workers(len(self.patience.listed_workers()))
        else:
            result = self.future.result()
        self.patience.note_workers(1)
        return result


class _Run:
    """The state that the tasks of one `ClusterRunner.run` share within a worker's process."""

    def __init__(self) -> None:
        self.calls: set[int] = set()  # the threads that are running a call
        self.has_ended = False
        self._lock = threading.Lock()
        self.unpacked: tuple[Any, threading.Semaphore] | None = None

    def unpack(self, package: bytes) -> tuple[Any, threading.Semaphore]:
        with self._lock:
            if self.unpacked is None:
                shared, slots = pickle.loads(package)
                self.unpacked = shared, threading.Semaphore(slots)
            return self.unpacked


_runs: dict[str, _Run] = {}


def _perform(name: str, package: bytes, number: int, work: Any, *needs: Any) -> tuple[Any, Any, Any]:
    """Run `work`, pickled call `number` of run `name`, on the run's shared data `package` and dask results `needs`.

    Return (result, error, the error's cause), since dask would log an error that is raised.
    """
    run, worker = _runs.setdefault(name, _Run()), get_worker()
    for stale in list(_runs)[:-_MOST_RUNS_KEPT]:
        if stale != name and not _runs.get(stale, run).calls:
            _runs.pop(stale, None)
    done, reported = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, reported
        if run.has_ended:
            raise Cancelled
        done += int(amount)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            worker.log_event(name, (number, done))

    run.calls.add(threading.get_ident())
    try:
        advance(0)
        shared, slots = run.unpack(package)
        function, arguments = pickle.loads(work)
        with slots:
            advance(0)
            return function(shared, advance, *arguments, *needs), None, None
    except Exception as error:
        if not isinstance(error, InputError | StoreError):
            error.add_note(f"On the worker {worker.address}:\n{traceback.format_exc()}")
        return None, error, error.__context__ if isinstance(error.__context__, OSError) else None
    finally:
        run.calls.discard(threading.get_ident())


async def _end_run(name: str) -> None:
    """Stop run `name`'s running tasks here, as dask cannot, and wait, so that none writes to a deleted folder."""
    run = _runs.setdefault(name, _Run())
    run.has_ended = True
    while run.calls:
        await asyncio.sleep(0.01)
    run.unpacked = None
