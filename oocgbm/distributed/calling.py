"""Sends commands from the client to a run's workers, and notices workers that are gone or stuck."""

import contextlib
import dataclasses
import itertools
import pickle
import queue
import time
from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.distributed.links import Link, PeerLost
from oocgbm.distributed.worker import Answer, Command, Heartbeat
from oocgbm.errors import InputError, ParameterError
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.faults import Mismatch
from oocgbm_kernels import DeviceError
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_POLLS = 0.05
# The command that is being cancelled may be in a kernel's first compilation.
_MOST_SECONDS_TO_CANCEL = 20.0
_MOST_SECONDS_TO_DISMISS = 5.0


@dataclasses.dataclass(eq=False)
class Remote:
    """The client's record of one dask worker: its address, connection and device, and why it was lost, if it was."""

    address: str
    link: Link
    device: str = ""  # its name, once the worker is prepared
    card: tuple[str, str] = ("", "")  # see `card_of`
    lost_because: str | None = None
    may_return: bool = False
    """Whether to use this worker again if it comes back after being lost. False if it was dropped for an error."""
    has_stalled: bool = False
    is_cut_off: bool = False
    """Whether the worker was dropped because it and some others could not reach each other."""
    is_on_trial: bool = False
    """Whether the worker joined late and has not finished a round. An error then drops the worker, not the run."""
    report: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.device} at {self.address}" if self.device else f"the worker {self.address}"

    def give_up(self, reason: str, may_return: bool = True) -> None:
        if not self.lost_because:
            self.lost_because, self.may_return = reason, may_return
            self.link.close()


class WorkersLost(ClusterError):
    """A command has failed because a worker is gone. Each lost `Remote` says why in `lost_because`."""


@dataclasses.dataclass
class _Watch:
    """A busy worker's seconds without a heartbeat (`silent`) and without progress (`idle`), and its last heartbeat."""

    silent: float = 0.0
    idle: float = 0.0
    beats: int = -1
    is_waiting: bool = False
    early_parts: int = 0  # as `Link.early_parts_read` was last seen


class Caller:
    """Sends commands to workers, and collects their answers.

    It drops a worker after `silence_seconds` without a heartbeat, or `stall_seconds` without progress; 0 means never.
    """

    def __init__(self, silence_seconds: float, stall_seconds: float) -> None:
        self._silence_seconds, self._stall_seconds = silence_seconds or float("inf"), stall_seconds or float("inf")
        self._messages: queue.SimpleQueue[tuple[Remote, bytes | None]] = queue.SimpleQueue()
        self._numbers = itertools.count(1)

    def adopt(self, address: str, link: Link) -> Remote:
        remote = Remote(address, link)
        link.listen_in_background(lambda message: self._messages.put((remote, message)))
        return remote

    def call(self, remotes: Sequence[Remote], method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, dict.fromkeys(remotes, arguments))

    def call_each(self, method: str, arguments: Mapping[Remote, tuple[Any, ...]]) -> list[Any]:
        """Run `method` on each worker in `arguments`, and return the results. Raise their errors or `WorkersLost`."""
        answers = self.collect(method, arguments, is_joint=True)
        errors = [(remote, answer.error) for remote, answer in answers.items() if answer.error]
        for remote, error in errors:
            if remote.is_on_trial and not isinstance(error, stopping.Stop | PeerLost | Mismatch):
                remote.give_up(str(error), may_return=False)
            elif not isinstance(error, stopping.Stop | PeerLost):
                raise error_of_worker(error, remote)
        if errors or len(answers) < len(arguments):
            causes = [f"{remote.name}: {remote.lost_because}" for remote in arguments if remote.lost_because]
            causes += [str(error) for _, error in errors if isinstance(error, PeerLost)]
            raise WorkersLost(next(iter(causes), "a worker was lost"))
        return [answers[remote].value for remote in arguments]

    def tell(self, remotes: Sequence[Remote], method: str, *arguments: Any) -> int:
        """Have `remotes` run `method`, and return the command's number. It awaits no answer, so it works in a stop."""
        number = next(self._numbers)
        for remote in remotes:
            remote.link.send(pickle.dumps(Command(number, method, arguments)))
        return number

    def dismiss(self, remotes: Sequence[Remote], seconds_to_keep: float) -> None:
        """End the run on these workers, and wait briefly for them to free or keep their bins for any next run."""
        try:
            waiting = {remote: _Watch() for remote in remotes if not remote.lost_because}
            self._await(self.tell(list(waiting), "close", seconds_to_keep), waiting, {}, _MOST_SECONDS_TO_DISMISS)
        finally:
            for remote in remotes:
                remote.link.close()

    def collect(
        self, method: str, arguments: Mapping[Remote, tuple[Any, ...]], is_joint: bool = False
    ) -> dict[Remote, Answer]:
        """Run `method` on the workers in `arguments`; return answers by worker. If `is_joint`, one failure ends all."""
        number, answers = next(self._numbers), dict[Remote, Answer]()
        waiting = {remote: _Watch() for remote in arguments if not remote.lost_because}
        if is_joint and len(waiting) < len(arguments):
            return answers
        distinct = {id(arguments[remote]): arguments[remote] for remote in waiting}
        encoded = {key: pickle.dumps(Command(number, method, values)) for key, values in distinct.items()}
        for remote in waiting:
            remote.link.send(encoded[id(arguments[remote])])
        try:
            with _Mirror() as mirror:
                while waiting:
                    self._take_message(number, waiting, answers, mirror)
                    stopping.poll()
                    has_failed = len(waiting) + sum(not answer.error for answer in answers.values()) < len(arguments)
                    if is_joint and has_failed:
                        break
        finally:
            # A worker that takes longer than this to cancel the command will still do so before its next one.
            for remote in waiting:
                remote.link.send(pickle.dumps(Command(number, "")))
            self._await(number, waiting, answers, _MOST_SECONDS_TO_CANCEL)
        return answers

    def _await(self, number: int, waiting: dict[Remote, _Watch], answers: dict[Remote, Answer], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            self._take_message(number, waiting, answers, None)

    def _take_message(
        self, number: int, waiting: dict[Remote, _Watch], answers: dict[Remote, Answer], mirror: "_Mirror | None"
    ) -> None:
        started = time.monotonic()
        with contextlib.suppress(queue.Empty):
            remote, encoded = self._messages.get(timeout=_SECONDS_BETWEEN_POLLS)
            message = None if encoded is None else pickle.loads(encoded)
            if message is None:
                remote.give_up("its connection has closed")
            elif isinstance(message, Answer):
                remote.report = message.report or remote.report
                if message.number == number and remote in waiting:
                    answers[remote] = message
                    del waiting[remote]
            elif watch := waiting.get(remote):
                has_advanced = message.beats != watch.beats
                watch.silent, watch.beats, watch.is_waiting = 0.0, message.beats, message.is_waiting
                watch.idle *= not (has_advanced or message.is_waiting)
                if mirror and has_advanced:
                    at_work = next((other for other, own in waiting.items() if not own.is_waiting), remote)
                    mirror.show(message if remote is at_work else None)
        # If far more time has passed, this process was suspended, and that must not count against the workers.
        seconds = min(time.monotonic() - started, 4 * _SECONDS_BETWEEN_POLLS)
        for remote, watch in list(waiting.items()):
            watch.silent, watch.idle = watch.silent + seconds, watch.idle + seconds
            if watch.early_parts != (parts := remote.link.early_parts_read):
                watch.silent, watch.idle, watch.early_parts = 0.0, 0.0, parts
                progress.beat()
            if watch.silent > self._silence_seconds:
                remote.give_up(f"it has been silent for {progress.format_seconds(watch.silent)}")
            elif watch.idle > self._stall_seconds:
                remote.has_stalled = True
                remote.give_up(f"it has made no progress for {progress.format_seconds(watch.idle)}")
            if remote.lost_because:
                del waiting[remote]


class _Mirror(contextlib.ExitStack):
    """Shows a worker's current step, from its heartbeats, in the client's progress display."""

    _task: progress.Task | None = None

    def show(self, heartbeat: Heartbeat | None) -> None:
        progress.beat()
        if heartbeat is None or heartbeat.step is None:
            return
        description, total, unit, done = heartbeat.step
        task = self._task
        if task is None or (task.description, task.total) != (description, total) or done < task.completed:
            self.close()
            task = self._task = self.enter_context(progress.task(description, total, unit))
        task.advance(done - task.completed)


def error_of_worker(error: BaseException, remote: Remote) -> BaseException:
    """Return a worker's error for the client to raise. Unless the data is at fault, it says which worker failed."""
    if isinstance(error, Mismatch):
        return type(error)(f"on {remote.name}, {error.finding}", error.feature)
    if isinstance(error, DeviceError):
        return type(error)(f"on the worker {remote.address}: {error}")
    if isinstance(error, ParameterError | OSError | MemoryError) and not isinstance(error, StoreError):
        error.add_note(f"This was on the worker {remote.address}")
    elif not isinstance(error, InputError | StoreError):
        error.add_note(getattr(error, "worker_traceback", ""))
    return error
