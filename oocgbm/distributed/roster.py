"""Finds the workers of a cluster, checks them and prepares them for a run."""

import asyncio
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.dask_cluster.checks import check_version, version_probe
from oocgbm.dask_cluster.connection import ClusterError, Patience
from oocgbm.dask_cluster.machines import allot, card_of
from oocgbm.distributed.calling import Caller, Remote, WorkersLost, error_of_worker
from oocgbm.distributed.links import Link, can_reach
from oocgbm.distributed.relay import reach_worker
from oocgbm.distributed.worker import abandon, install
from oocgbm.planning.shares import Offer
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import Resources
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_LOOKS = 0.2


class Roster:
    """The list of a run's usable workers. `update` adds those that have joined, and drops those that are lost."""

    def __init__(self, spec: RunSpec, resources: Resources, client: Any) -> None:
        self._resources, self._client, self._run = resources, client, secrets.token_hex(8)
        self._pickled_spec = cloudpickle.dumps(spec)
        self._store, self._fingerprints = spec.data.store, [rows.store.fingerprint for rows in spec.data.sets]
        self._patience = Patience(client, resources.worker_timeout)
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
        self._probes: dict[str, Future[bool] | None] = {}
        """For each of those that was cut off from other workers: its latest attempt to reach them."""
        self._relayed: set[str] = set()

    def close(self) -> None:
        self._drop_lost()
        self.caller.dismiss(self.everyone, self._resources.worker_keep_time)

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
                if self.everyone:  # The first worker may wait long in a queue of jobs.
                    self._patience.note_workers(len(self.workers), self._likely_cause())
                if self.workers:
                    return self.workers != before
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                stopping.poll()

    def connect_team(self, team: Sequence[Remote], number: int) -> None:
        """Have the workers of team `number` connect to each other. If some cannot, drop a few and raise `WorkersLost`.

        In a run's first team that is an error, since a firewall is then likelier than a fault.
        """
        addresses, timeout = [remote.address for remote in team], self._resources.worker_timeout
        orders = {remote: (number, addresses, rank, timeout) for rank, remote in enumerate(team)}
        missed = self.caller.call_each("join_team", orders)
        if not (cuts := [(rank, peer) for rank, peers in enumerate(missed) for peer in peers]):
            return
        self.caller.call(team, "leave_team")  # This raises if the cause is a worker that has died meanwhile.
        finding = "the worker {} cannot reach the worker {}".format(*(addresses[rank] for rank in cuts[0]))
        if number == 1:
            raise ClusterError(f"{finding}; every worker must be able to connect to every other, at that address")
        while cuts:
            counts = Counter(rank for cut in cuts for rank in cut)
            worst = max(counts, key=lambda rank: (counts[rank], team[rank].is_on_trial, rank))
            others = sorted({addresses[rank] for cut in cuts if worst in cut for rank in cut if rank != worst})
            # One that fails on its return would do so again and again, and hold up the run each time.
            team[worst].give_up(f"it is cut off from {', '.join(others)}", may_return=not team[worst].is_on_trial)
            team[worst].is_cut_off = True
            cuts = [cut for cut in cuts if worst not in cut]
        raise WorkersLost(finding)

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

    def _likely_cause(self) -> str:
        if self._store.is_remote and any(remote.has_stalled for remote in self.everyone):
            return f"they stopped making progress, so check that they can reach {self._store.path}"
        return ""

    def _drop_lost(self) -> None:
        for worker in self.workers:
            if worker.lost_because:
                self._note_loss(worker)
        self.workers = [worker for worker in self.workers if not worker.lost_because]

    def _note_loss(self, remote: Remote) -> None:
        log.warning("going on without %s: %s", remote.name, remote.lost_because)
        if remote.may_return:
            self._absent[remote.address] = None
            if remote.is_cut_off:
                self._probes[remote.address] = None

    def _newcomers(self) -> list[str]:
        """Return the addresses of workers to add: new ones, restarted ones, and lost ones that are alive again."""
        listed = self._patience.listed_workers()
        self._tried &= listed | {worker.address for worker in self.workers}
        self._absent = {address: heard for address, heard in self._absent.items() if address in listed}
        self._probes = {address: probe for address, probe in self._probes.items() if address in listed}
        if self._absent:
            latest = self._patience.ask_scheduler(
                self._client.run_on_scheduler,
                lambda dask_scheduler: {address: own.last_seen for address, own in dask_scheduler.workers.items()},
            )
            for address in self._absent.keys() & latest.keys():
                is_silent = self._absent.pop(address) in (None, latest[address])
                if is_silent or self._is_still_cut_off(address) or self._is_still_stuck(address):
                    self._absent[address] = latest[address]
                else:
                    self._tried.discard(address)
        return sorted(listed - self._tried)

    def _is_still_stuck(self, address: str) -> bool:
        """Return whether a lost worker is unreachable, or still holds memory in the thread that it had for this run."""
        try:
            return not self._run_on(address, abandon, self._run)
        except (OSError, KeyError):
            return True

    def _is_still_cut_off(self, address: str) -> bool:
        """Return whether a lost worker has yet to show that it reaches the others. Rounds go on while it tries."""
        if address not in self._probes:
            return False
        if (probe := self._probes[address]) and not probe.done():
            return True
        if probe and not probe.exception() and probe.result():
            del self._probes[address]
            return False

        async def ask(others: list[str]) -> bool:
            return (await self._client.run(can_reach, others, workers=[address]))[address]

        self._probes[address] = self._on_loop(ask([worker.address for worker in self.workers]))
        return True

    def _on_loop(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)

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
            if (error := opening.exception()) and address in self._patience.listed_workers():
                refuse(error)

        if relayed := self._relayed.intersection(links):
            log.info("The scheduler passes on the messages of %d of %d new workers", len(relayed), len(links))

        # All must have freed what they do not need before any measures its machine's free memory.
        kept = ask("claim", dict.fromkeys(remotes, (self._fingerprints,)))
        machines = ask("describe", dict.fromkeys(kept, (self._resources,)))
        allotted = allot(self._resources, list(machines.values()), [worker.card for worker in self.workers])
        settings = dict(zip(machines, allotted, strict=True))
        kept_on_card = Counter[tuple[str, str]]()
        for remote, (own, _) in settings.items():
            remote.card = card_of(machines[remote], own.gpu_device_id[0])
            kept_on_card[remote.card] += kept[remote][1]
        beside = {remote: kept_on_card[remote.card] - kept[remote][1] for remote in settings}
        prepared = ask(
            "prepare", {remote: (self._pickled_spec, *own, beside[remote]) for remote, own in settings.items()}
        )
        has_others = bool(self.workers)
        for remote, (device, offer) in prepared.items():
            remote.device, remote.is_on_trial, self._offers[remote] = device, has_others, offer
            self.workers.append(remote)
            if not is_strict:
                log.info("A new worker has joined: %s", remote.name)

    def _open(self, address: str) -> Link:
        try:
            check_version(f"the worker {address}", self._run_on(address, version_probe()))
            self._run_on(address, install)
            reaching = reach_worker(self._client, address, self._patience.seconds_to_answer)
            comm, is_relayed = self._on_loop(reaching).result()
            (self._relayed.add if is_relayed else self._relayed.discard)(address)
            return self._on_loop(Link.open(comm, run=self._run)).result()
        except ClusterError:
            raise
        except (OSError, KeyError) as error:
            raise ClusterError(f"cannot reach the worker {address}: {str(error) or 'it does not answer'}") from None

    def _run_on(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function` on one worker. Raise `KeyError` if the scheduler no longer knows the worker."""
        timeout = self._patience.seconds_to_answer
        return self._client.run(function, *arguments, workers=[address], callback_timeout=timeout)[address]


def _cannot_see(remote: Remote, error: BaseException) -> ClusterError:
    return ClusterError(
        f"{remote.name} does not see the store ({error}); it must be in object storage, or under one path on a "
        "file system that all workers share; data that is binned on the way needs such a folder as scratch_dir"
    )
