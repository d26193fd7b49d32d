"""The workers that a run can count on. It takes in new ones, and lets go of those that are lost."""

import asyncio
import contextlib
import dataclasses
import secrets
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import cloudpickle

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.dask_cluster.checks import check_version, version_probe
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.dask_cluster.machines import allot, card_of
from oocgbm.distributed.calling import Caller, Remote, as_own
from oocgbm.distributed.links import Link
from oocgbm.distributed.member import install, thread_name
from oocgbm.planning.shares import Offer
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import Resources
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_LOOKS = 0.2
# A new worker first has to import oocgbm.
_LEAST_SECONDS_TO_JOIN = 60.0


@dataclasses.dataclass
class Enlisted:
    remote: Remote
    offer: Offer
    kind: tuple[str, str]
    """Its host and its device's name. Workers of one kind are taken to be equally fast."""
    card: tuple[str, str]
    is_measured: bool = False


class Roster:
    def __init__(self, spec: RunSpec, resources: Resources, client: Any) -> None:
        self._resources, self._client, self._run = resources, client, secrets.token_hex(8)
        self._pickled_spec = cloudpickle.dumps(spec)
        self.seconds_to_join = max(self._resources.worker_timeout, _LEAST_SECONDS_TO_JOIN)
        self.caller = Caller(self._resources.worker_timeout, self._resources.watchdog_timeout / 2)
        self.workers: list[Enlisted] = []
        self.everyone: list[Remote] = []
        """Those that were lost too."""
        self._tried: set[str] = set()
        """The addresses that the scheduler lists, and that are not new."""
        self._absent: dict[str, float | None] = {}
        """For those of them that may return: when the scheduler had last heard from each, once it was lost."""

    def close(self) -> None:
        self._drop_lost()
        self.caller.dismiss(self.everyone)

    def update(self) -> bool:
        """Waits until there is a worker. Returns whether any came or went.

        A worker that is unfit is an error at the start of a run, and later only a warning.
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
        if len({worker.kind for worker in self.workers}) == 1:
            return [Offer(worker.offer.budgets) for worker in self.workers]
        unknown = {worker.remote: worker for worker in self.workers if not worker.is_measured}
        for worker, offer in zip(unknown.values(), self.caller.call(list(unknown), "measure"), strict=True):
            worker.offer, worker.is_measured = offer, True
        offers = []
        for worker in self.workers:
            _, *rates = zip(*(other.offer for other in self.workers if other.kind == worker.kind), strict=True)
            offers.append(Offer(worker.offer.budgets, *map(statistics.fmean, rates)))
        return offers

    def _drop_lost(self) -> None:
        for worker in self.workers:
            if worker.remote.lost_because:
                self._note_loss(worker.remote)
        self.workers = [worker for worker in self.workers if not worker.remote.lost_because]

    def _note_loss(self, remote: Remote) -> None:
        log.warning("going on without %s: %s", remote.name, remote.lost_because)
        if remote.may_return:
            self._absent[remote.address] = None

    def _newcomers(self) -> list[str]:
        """With those that are heard from again, and those that were restarted on the same port."""
        listed = self._addresses()
        self._tried &= listed | {worker.remote.address for worker in self.workers}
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
        """Its last member would keep its memory beside a new one's."""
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
        def refuse(error: BaseException) -> None:
            if is_strict:
                raise error
            log.warning("a new worker is not used: %s", error)

        def ask(method: str, arguments: dict[Remote, tuple[Any, ...]]) -> dict[Remote, Any]:
            answers = self.caller.call_apart(method, arguments)
            for remote in arguments.keys() - answers.keys():
                self._note_loss(remote)
            for remote, (_, _, error, _) in answers.items():
                if error:
                    remote.give_up(str(error), may_return=False)
                    is_blind = isinstance(error, StoreError)
                    refuse(_cannot_see(remote, error) if is_blind else as_own(error, remote))
            return {
                remote: answers[remote].value for remote in arguments if remote in answers and not answers[remote].error
            }

        self._tried.update(addresses)
        remotes = []
        with ThreadPoolExecutor(len(addresses)) as pool:
            openings = [pool.submit(self._open, address) for address in addresses]
        for address, opening in zip(addresses, openings, strict=True):
            if not opening.exception():
                remotes.append(self.caller.adopt(address, opening.result()))
        self.everyone += remotes
        for address, opening in zip(addresses, openings, strict=True):
            # One that has died since the scheduler listed it is no cause for an error.
            if (error := opening.exception()) and address in self._addresses():
                refuse(error)

        resources = self._resources
        machines = ask("describe", dict.fromkeys(remotes, (resources,)))
        allotted = allot(resources, list(machines.values()), [worker.card for worker in self.workers])
        settings = dict(zip(machines, allotted, strict=True))
        prepared = ask("prepare", {remote: (self._pickled_spec, resources, own) for remote, own in settings.items()})
        has_others = bool(self.workers)
        for remote, (device, offer) in prepared.items():
            remote.name, remote.is_on_trial = f"{device} at {remote.address}", has_others
            card = card_of(machines[remote], settings[remote]["gpu_device_id"])
            self.workers.append(Enlisted(remote, offer, (machines[remote].host, device), card))
            if not is_strict:
                log.info("A new worker has joined: %s", remote.name)

    def _open(self, address: str) -> Link:
        with _reaching(address):
            found = self._run_on(address, version_probe())
        check_version(f"the worker {address}", found)
        with _reaching(address):
            self._run_on(address, install)
            opening = Link.open(address, self._client.connection_args, self.seconds_to_join, run=self._run)
            return asyncio.run_coroutine_threadsafe(opening, self._client.loop.asyncio_loop).result()

    def _run_on(self, address: str, function: Callable[..., Any]) -> Any:
        """Raises `KeyError` if the scheduler no longer knows the worker."""
        return self._client.run(function, workers=[address], callback_timeout=self.seconds_to_join)[address]


@contextlib.contextmanager
def _reaching(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError) as error:
        raise ClusterError(f"cannot reach the worker {address}: {str(error) or 'it does not answer'}") from None


def _cannot_see(remote: Remote, error: BaseException) -> ClusterError:
    return ClusterError(
        f"{remote.name} does not see the store ({error}); it must be on a file system that all workers share, "
        "under the same path, and so must scratch_dir for data that is binned on the way"
    )
