"""A worker's side of a run: a thread that obeys the client's commands for as long as the client stays connected."""

import asyncio
import contextlib
import dataclasses
import gc
import pickle
import queue
import socket
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
from distributed.core import Status as DaskStatus

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.trainer import Trainer
from oocgbm.dask_cluster.machines import Machine, describe_machine
from oocgbm.distributed.links import HANDLER, Inbox, Link, LinkedTeam, Tally
from oocgbm.distributed.warm_bins import WarmBins
from oocgbm.planning.design import SHARE_OF_FREE_GPU_MEMORY, WorkingSizes, find_budgets
from oocgbm.planning.rates import measure_kernel, measure_pcie
from oocgbm.planning.shares import Offer
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.devices import choose_device
from oocgbm.runtime.resources import Resources
from oocgbm.runtime.team import Share
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import DeviceMemoryError

_SECONDS_BETWEEN_HEARTBEATS = 0.25


class Command(NamedTuple):
    """A client's order to call a `method` of `Work` or of its `Trainer`. An empty `method` cancels command `number`."""

    number: int
    method: str
    arguments: tuple[Any, ...] = ()


class Heartbeat(NamedTuple):
    """What a worker sends the client at intervals while a command arrives or runs, to show that it is alive."""

    beats: int  # a count that rises with any progress
    is_waiting: bool  # for another worker
    step: tuple[str, int | None, progress.Unit, int] | None
    """The worker's current progress bar, if any, as (description, total, unit, amount done)."""


class Answer(NamedTuple):
    """A worker's reply to command `number`: the result or the error, and the worker's part of the run's report."""

    number: int
    value: Any
    error: BaseException | None
    report: dict[str, Any]


class Work:
    """A worker's device, trainer and team for one run. The client's commands call its methods."""

    def __init__(self, worker: Any, run: str) -> None:
        self._worker, self._run = worker, run
        self.inboxes: defaultdict[tuple[int, int], Inbox] = defaultdict(Inbox)
        """The queues of messages from other workers, by (serial number of the team, rank of the sender)."""
        self.team: LinkedTeam | None = None
        self.trainer: Trainer | None = None
        self.is_short_of_memory = self.has_failed = False
        self._tally, self._bins = Tally(), WarmBins()
        self._stack = contextlib.ExitStack()

    def claim(self, fingerprints: Sequence[str]) -> tuple[int, int]:
        """Free the kept bins but those of these stores. Return the bytes that those take in RAM, and on the GPU."""
        self._bins = WarmBins.claim(self._worker, fingerprints)
        return self._bins.held_bytes()

    def describe(self, resources: Resources) -> Machine:
        return describe_machine(self._worker, resources)._replace(kept_memory=self._bins.held_bytes()[0])

    def prepare(
        self, pickled_spec: bytes, resources: Resources, gpu_share: float, kept_by_others: int
    ) -> tuple[str, Offer]:
        """Make the run's trainer, and return the device's name and the budgets.

        The worker takes `gpu_share` of its GPU's free memory, and of the bins that it and others have kept there.
        """
        spec: RunSpec = cloudpickle.loads(pickled_spec)
        self._stack.enter_context(progress.verbosity(min(resources.verbosity, 0)))
        self._device = device = choose_device(resources)
        self._stack.enter_context(device.activate())
        self._bins.serve([rows.store for rows in spec.data.sets], device)
        TileCache.empty_idle()
        self._budgets = budgets = find_budgets(resources, device, self._bins.caches)
        # An integrated GPU's budget comes out of this worker's share of the RAM, and so is divided already.
        if budgets.gpu_bytes and resources.gpu_memory is None and not budgets.is_integrated:
            whole = budgets.gpu_bytes + kept_by_others * SHARE_OF_FREE_GPU_MEMORY
            self._budgets = dataclasses.replace(budgets, gpu_bytes=min(int(whole * gpu_share), budgets.gpu_bytes))
            resources = dataclasses.replace(resources, gpu_memory=self._budgets.gpu_bytes)
        self.trainer = Trainer(spec, resources, self._bins.caches)
        return device.name, Offer(self._budgets)

    def measure(self) -> Offer:
        """Measure this worker's kernel and PCIe rates, and return them with its memory budgets."""
        room = min(self._budgets.device_bytes, self._budgets.host_bytes) // 8
        self._bins.rates = self._bins.rates or (measure_kernel(self._device, room), measure_pcie(self._device, room))
        return Offer(self._budgets, *self._bins.rates)

    def join_team(self, number: int, addresses: Sequence[str], rank: int, timeout: float) -> list[int]:
        """Leave any earlier team, and connect to the workers at `addresses`, as team `number`.

        Return the ranks of those that cannot be reached within `timeout` seconds.
        """
        self.leave_team()
        for key in [key for key in list(self.inboxes) if key[0] < number]:
            self.inboxes.pop(key).close()
        self.team = LinkedTeam(addresses, rank, lambda sender: self.inboxes[number, sender], self._tally)
        return self.team.connect(self._worker, timeout, run=self._run, team=number)

    def plan_share(self, share: Share, has_earlier_trees: bool, sizes: WorkingSizes | None) -> WorkingSizes:
        """Plan the trainer's memory for `share`, and return the working sets' sizes, as `Trainer.plan` does."""
        assert self.trainer is not None
        assert self.team is not None
        self.trainer.take_share(share._replace(team=self.team), has_earlier_trees)
        is_short_of_memory, self.is_short_of_memory = self.is_short_of_memory, False
        return self.trainer.plan(sizes, is_short_of_memory)

    def leave_team(self) -> None:
        if self.team:
            self.team.close()
            self.team = None
        if self.trainer:
            self.trainer.stop()

    def perform(self, command: Command) -> Any:
        try:
            return getattr(self if hasattr(self, command.method) else self.trainer, command.method)(*command.arguments)
        except Exception:
            # Leaving a device's context is what turns its driver's errors into ours.
            with self.trainer.activate() if self.trainer else contextlib.nullcontext():
                raise

    def report(self) -> dict[str, Any]:
        return self.trainer.report() | vars(self._tally) if self.trainer else {}

    def close(self, seconds_to_keep: float = 0.0) -> None:
        """End the run. Unless a command has failed, keep its bins for `seconds_to_keep`."""
        bins, self._bins = self._bins, WarmBins()
        with contextlib.suppress(Exception), self._stack:  # nobody is left to tell
            self.leave_team()
            self.trainer = None
            if seconds_to_keep and not self.has_failed:
                bins.leave(self._worker, seconds_to_keep)
        del bins
        if self.has_failed:
            self.has_failed = False
            gc.collect()  # an error's cycles can hold the bins, and an idle worker would never collect them


def _thread_name(run: str) -> str:
    return f"oocgbm-worker-{run}"


class _Actor:
    """Runs the client's commands in turn in a thread, while dask's event loop reads messages and sends heartbeats."""

    def __init__(self, worker: Any, run: str, link: Link) -> None:
        self.work, self.link = Work(worker, run), link
        self._thread = threading.Thread(target=self._obey, name=_thread_name(run), daemon=True)
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._current: tuple[int, stopping.Scope, progress.Run] | None = None
        self._last_cancelled = 0

    async def serve(self) -> None:
        self._thread.start()
        heartbeats = asyncio.ensure_future(self._send_heartbeats())
        try:
            await self.link.listen(self._receive)
        finally:
            heartbeats.cancel()

    def _receive(self, message: bytes | None) -> None:
        command = None if message is None else pickle.loads(message)
        if command is None or not command.method:
            with self._lock:
                self._last_cancelled = command.number if command else 2**62
                if self._current and self._current[0] <= self._last_cancelled:
                    self._current[1].request = "the client"
        if command is None or command.method:
            self._commands.put(command)

    async def _send_heartbeats(self) -> None:
        while True:
            parts = self.link.early_parts_read
            await asyncio.sleep(_SECONDS_BETWEEN_HEARTBEATS)
            if current := self._current:
                run, team = current[2], self.work.team
                steps = ((task.description, task.total, task.unit, task.completed) for task in list(run.tasks)[::-1])
                self.link.send(pickle.dumps(Heartbeat(run.beats, bool(team and team.is_waiting), next(steps, None))))
            elif self.link.early_parts_read > parts:
                self.link.send(pickle.dumps(Heartbeat(self.link.early_parts_read, False, None)))

    def _obey(self) -> None:
        with progress.verbosity(0) as run, stopping.scope(None) as scope, contextlib.closing(self.work):
            while command := self._commands.get():
                with self._lock:
                    self._current = (command.number, scope, run)
                    scope.request = "the client" if command.number <= self._last_cancelled else None
                self.link.send(self._answer(command))
                self._current = None

    def _answer(self, command: Command) -> bytes:
        try:
            stopping.poll()
            return pickle.dumps(Answer(command.number, self.work.perform(command), None, self.work.report()))
        except (Exception, stopping.Stop) as error:
            self.work.has_failed = True
            self.work.is_short_of_memory |= isinstance(error, DeviceMemoryError)
            return pickle.dumps(Answer(command.number, None, _portable(error), self.work.report()))


def _portable(error: BaseException) -> BaseException:
    """Return a copy of `error` that the client can unpickle, and that keeps its traceback for a bug report."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.worker_traceback = f"on a worker on {socket.gethostname()}:\n{trace}"
    return copy


_actors: weakref.WeakKeyDictionary[Any, dict[str, _Actor]] = weakref.WeakKeyDictionary()


def abandon(run: str, dask_worker: Any) -> bool:
    """End `run` on a worker that may not know that its link is cut. Return whether the run's thread has ended."""
    if actor := _actors.get(dask_worker, {}).get(run):
        actor.link.close()
    return all(thread.name != _thread_name(run) for thread in threading.enumerate())


def install(dask_worker: Any) -> None:
    """Register the handler by which a dask worker accepts connections (`Link`s) from clients and other workers."""
    actors = _actors.setdefault(dask_worker, {})

    async def take_link(comm: Any, run: str, team: int | None = None, sender: int = 0) -> Any:
        """Serve a new connection. The client's (`team` is None) carries commands; a worker's, messages to queue."""
        link = Link(comm)
        if team is None:
            actors[run] = _Actor(dask_worker, run, link)
            try:
                await actors[run].serve()
            finally:
                del actors[run]
        elif run in actors:
            await actors[run].work.inboxes[team, sender].fill(link)
        comm.abort()
        return DaskStatus.dont_reply

    dask_worker.handlers.setdefault(HANDLER, take_link)
