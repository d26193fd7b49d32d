"""Finds the workers of a cluster, checks them and prepares them for a run."""

import asyncio
import secrets
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import cloudpickle

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.dask_cluster.checks import check_version, version_probe
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.dask_cluster.machines import allot, card_of
from oocgbm.distributed.calling import Caller, Remote, error_of_worker
from oocgbm.distributed.links import Link
from oocgbm.distributed.worker import install, thread_name
from oocgbm.planning.shares import Offer
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import Resources
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_LOOKS = 0.2
# A new worker first has to import oocgbm.
_LEAST_SECONDS_TO_JOIN = 60.0


class Roster:
    """The list of a run's usable workers. `update` adds those that have joined, and drops those that are lost."""

    def __init__(self, spec: RunSpec, resources: Resources, client: Any) -> None:
        self._resources, self._client, self._run = resources, client, secrets.token_hex(8)
        self._pickled_spec = cloudpickle.dumps(spec)
        self.seconds_to_join = max(self._resources.worker_timeout, _LEAST_SECONDS_TO_JOIN)
        self.caller = Caller(self._resources.worker_timeout, self._resources.watchdog_timeout / 2)
        self.workers: list[Remote] = []
        self._offers: dict[Remote, Offer] = {}
        self._measured: set[Remote] = set()
        self.everyone: list[Remote] = []
        """Every worker that the run has had, including the lost ones."""
        self._tried: set[str] = set()
        """The addresses of the workers that the run has already tried to connect to and prepare."""
        self._absent: dict[str, float | None] = {}
        """For each lost worker that may return, by address: when the scheduler last heard from it, if we asked yet."""

    def close(self) -> None:
        self._drop_lost()
        self.caller.dismiss(self.everyone)

    def update(self) -> bool:
        """Add new workers and drop lost ones, waiting until there is at least one. Return whether the list changed.

        A worker that cannot be prepared is an error at the start of a run, and later only a warning.
        """
        before = list(self.workers)
        with progress.task("Waiting for a worker"):
            while True:
                self._drop_lost()
                if addresses := self._newcomers():
                    self._enlist(addresses, is_strict=not self.everyone)
                if self.workers:
                    return self.workers != before
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                stopping.poll()

    def offers(self) -> list[Offer]:
        """Return each worker's memory budgets, and if hosts or devices differ, its speed: the mean of those like it."""
        kinds = {worker: (worker.card[0], worker.device) for worker in self.workers}
        if len(set(kinds.values())) == 1:
            return [Offer(self._offers[worker].budgets) for worker in self.workers]
        unknown = [worker for worker in self.workers if worker not in self._measured]
        self._offers.update(zip(unknown, self.caller.call(unknown, "measure"), strict=True))
        self._measured.update(unknown)
        offers = []
        for worker, kind in kinds.items():
            _, *rates = zip(*(self._offers[other] for other in kinds if kinds[other] == kind), strict=True)
            offers.append(Offer(self._offers[worker].budgets, *map(statistics.fmean, rates)))
        return offers

    def _drop_lost(self) -> None:
        for worker in self.workers:
            if worker.lost_because:
                self._note_loss(worker)
        self.workers = [worker for worker in self.workers if not worker.lost_because]

    def _note_loss(self, remote: Remote) -> None:
        log.warning("going on without %s: %s", remote.name, remote.lost_because)
        if remote.may_return:
            self._absent[remote.address] = None

    def _newcomers(self) -> list[str]:
        """Return the addresses of workers to add: new ones, restarted ones, and lost ones that are alive again."""
        listed = self._addresses()
        self._tried &= listed | {worker.address for worker in self.workers}
        self._absent = {address: heard for address, heard in self._absent.items() if address in listed}
        if self._absent:
            latest = self._ask_scheduler(
                self._client.run_on_scheduler,
                lambda dask_scheduler: {address: own.last_seen for address, own in dask_scheduler.workers.items()},
            )
            for address in self._absent.keys() & latest.keys():
                if self._absent.pop(address) in (None, latest[address]) or self._is_still_stuck(address):
                    self._absent[address] = latest[address]
                else:
                    self._tried.discard(address)
        return sorted(listed - self._tried)

    def _is_still_stuck(self, address: str) -> bool:
        """Return whether a lost worker is unreachable, or still holds memory in the thread that it had for this run."""
        name = thread_name(self._run)

        def look() -> bool:
            return any(thread.name == name for thread in threading.enumerate())

        try:
            return self._run_on(address, look)
        except (OSError, KeyError):
            return True

    def _addresses(self) -> set[str]:
        return set(self._ask_scheduler(lambda: self._client.scheduler.ncores()))

    def _ask_scheduler(self, request: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if self._client.status != "running":
                raise OSError("the connection has closed")
            return self._client.sync(request, *arguments, callback_timeout=self.seconds_to_join)
        except (OSError, CancelledError, RuntimeError, AttributeError) as error:
            raise ClusterError(f"the dask scheduler is gone ({str(error) or 'it does not answer'})") from None

    def _enlist(self, addresses: Sequence[str], is_strict: bool) -> None:
        """Connect to these workers, and prepare their trainers. A failure raises if `is_strict`, and else warns."""

        def refuse(error: BaseException) -> None:
            if is_strict:
                raise error
            log.warning("a new worker is not used: %s", error)

        def ask(method: str, arguments: dict[Remote, tuple[Any, ...]]) -> dict[Remote, Any]:
            answers = self.caller.collect(method, arguments)
            for remote in arguments.keys() - answers.keys():
                self._note_loss(remote)
            for remote, (_, _, error, _) in answers.items():
                if error:
                    remote.give_up(str(error), may_return=False)
                    lacks_store = isinstance(error, StoreError)
                    refuse(_cannot_see(remote, error) if lacks_store else error_of_worker(error, remote))
            answered = (remote for remote in arguments if remote in answers)
            return {remote: answers[remote].value for remote in answered if not answers[remote].error}

        self._tried.update(addresses)
        with ThreadPoolExecutor(len(addresses)) as pool:
            openings = {address: pool.submit(self._open, address) for address in addresses}
        links = {address: opening.result() for address, opening in openings.items() if not opening.exception()}
        remotes = [self.caller.adopt(address, link) for address, link in links.items()]
        self.everyone += remotes
        for address, opening in openings.items():
            # A worker that has died since the scheduler listed it is no cause for an error.
            if (error := opening.exception()) and address in self._addresses():
                refuse(error)

        machines = ask("describe", dict.fromkeys(remotes, (self._resources,)))
        allotted = allot(self._resources, list(machines.values()), [worker.card for worker in self.workers])
        settings = dict(zip(machines, allotted, strict=True))
        prepared = ask("prepare", {remote: (self._pickled_spec, *own) for remote, own in settings.items()})
        has_others = bool(self.workers)
        for remote, (device, offer) in prepared.items():
            remote.device, remote.is_on_trial, self._offers[remote] = device, has_others, offer
            remote.card = card_of(machines[remote], settings[remote][0].gpu_device_id[0])
            self.workers.append(remote)
            if not is_strict:
                log.info("A new worker has joined: %s", remote.name)

    def _open(self, address: str) -> Link:
        try:
            check_version(f"the worker {address}", self._run_on(address, version_probe()))
            self._run_on(address, install)
            opening = Link.open(address, self._client.connection_args, self.seconds_to_join, run=self._run)
            return asyncio.run_coroutine_threadsafe(opening, self._client.loop.asyncio_loop).result()
        except ClusterError:
            raise
        except (OSError, KeyError) as error:
            raise ClusterError(f"cannot reach the worker {address}: {str(error) or 'it does not answer'}") from None

    def _run_on(self, address: str, function: Callable[..., Any]) -> Any:
        """Run `function` on one worker. Raise `KeyError` if the scheduler no longer knows the worker."""
        return self._client.run(function, workers=[address], callback_timeout=self.seconds_to_join)[address]


def _cannot_see(remote: Remote, error: BaseException) -> ClusterError:
    return ClusterError(
        f"{remote.name} does not see the store ({error}); it must be on a file system that all workers share, "
        "under the same path, and so must scratch_dir for data that is binned on the way"
    )
