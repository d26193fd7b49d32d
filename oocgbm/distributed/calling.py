"""The client's side of its links to the members of a run: it gives commands, and notices who is gone or stuck."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import queue
import time
from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.distributed.linked_team import PeerLost
from oocgbm.distributed.links import Link
from oocgbm.distributed.member import Answer, Command, Sign
from oocgbm.errors import InputError, ParameterError
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.faults import Mismatch
from oocgbm_kernels import DeviceError
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_POLLS = 0.05
# The command that is being cut short may be in a kernel's first compilation.
_MOST_SECONDS_TO_CUT_SHORT = 20.0
_MOST_SECONDS_TO_DISMISS = 5.0


@dataclasses.dataclass(eq=False)
class Remote:
    """A member, as the client knows it."""

    address: str
    link: Link
    name: str
    lost_because: str | None = None
    may_return: bool = False
    """False if it was found unfit."""
    is_on_trial: bool = False
    """It has come to a run that can do without it, and has not been through a round yet."""
    report: dict[str, Any] = dataclasses.field(default_factory=dict)

    def give_up(self, reason: str, may_return: bool = True) -> None:
        if not self.lost_because:
            self.lost_because, self.may_return = reason, may_return
            self.link.close()


class WorkersLost(ClusterError):
    """A command has failed for want of a worker. Those that are gone say why in `lost_because`."""


@dataclasses.dataclass
class _Watch:
    """Seconds since a member's last sign, and since its last progress."""

    silent: float = 0.0
    idle: float = 0.0
    beats: int = -1
    is_waiting: bool = False


class Caller:
    def __init__(self, silence_seconds: float, stall_seconds: float) -> None:
        """A member is given up after so long without a sign of life, or without progress. 0 is never."""
        self._silence_seconds, self._stall_seconds = silence_seconds or float("inf"), stall_seconds or float("inf")
        self._messages: queue.SimpleQueue[tuple[Remote, bytes | None]] = queue.SimpleQueue()
        self._numbers = itertools.count(1)

    def adopt(self, address: str, link: Link) -> Remote:
        remote = Remote(address, link, f"the worker {address}")
        link.listen_in_background(lambda message: self._messages.put((remote, message)))
        return remote

    def call(self, remotes: Sequence[Remote], method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, dict.fromkeys(remotes, arguments))

    def call_each(self, method: str, arguments: Mapping[Remote, tuple[Any, ...]]) -> list[Any]:
        """They work together, so the first to fail cuts the others short. Raises its error, or `WorkersLost`."""
        answers = self._collect(method, arguments, is_joint=True)
        errors = [(remote, answer.error) for remote, answer in answers.items() if answer.error]
        for remote, error in errors:
            if remote.is_on_trial and not isinstance(error, stopping.Stop | PeerLost | Mismatch):
                remote.give_up(str(error), may_return=False)
            elif not isinstance(error, stopping.Stop | PeerLost):
                raise as_own(error, remote)
        if errors or len(answers) < len(arguments):
            causes = [f"{remote.name}: {remote.lost_because}" for remote in arguments if remote.lost_because]
            causes += [str(error) for _, error in errors if isinstance(error, PeerLost)]
            raise WorkersLost(next(iter(causes), "a worker was lost"))
        return [answers[remote].value for remote in arguments]

    def call_apart(self, method: str, arguments: Mapping[Remote, tuple[Any, ...]]) -> dict[Remote, Answer]:
        """Each for itself. Those that are lost have no answer."""
        return self._collect(method, arguments, is_joint=False)

    def tell(self, remotes: Sequence[Remote], method: str) -> int:
        """Does not wait, so it serves a run that is being stopped too. Returns the command's number."""
        number = next(self._numbers)
        for remote in remotes:
            remote.link.send(pickle.dumps(Command(number, method)))
        return number

    def dismiss(self, remotes: Sequence[Remote]) -> None:
        """Gives them a moment to free their memory, which the next run's budgets will count on."""
        try:
            waiting = {remote: _Watch() for remote in remotes if not remote.lost_because}
            self._await(self.tell(list(waiting), "close"), waiting, {}, _MOST_SECONDS_TO_DISMISS)
        finally:
            for remote in remotes:
                remote.link.close()

    def _collect(
        self, method: str, arguments: Mapping[Remote, tuple[Any, ...]], is_joint: bool
    ) -> dict[Remote, Answer]:
        number, answers = next(self._numbers), dict[Remote, Answer]()
        encode = functools.cache(lambda key: pickle.dumps(Command(number, method, by_id[key])))
        by_id = {id(own): own for own in arguments.values()}
        waiting = {remote: _Watch() for remote in arguments if not remote.lost_because}
        if is_joint and len(waiting) < len(arguments):
            return answers
        for remote in waiting:
            remote.link.send(encode(id(arguments[remote])))
        try:
            with contextlib.closing(_Mirror()) as mirror:
                while waiting:
                    self._take_message(number, waiting, answers, mirror)
                    stopping.poll()
                    has_failed = len(waiting) + sum(not answer.error for answer in answers.values()) < len(arguments)
                    if is_joint and has_failed:
                        break
        finally:
            self._cut_short(number, waiting, answers)
        return answers

    def _cut_short(self, number: int, waiting: dict[Remote, _Watch], answers: dict[Remote, Answer]) -> None:
        """One that takes longer will still do so before its next command."""
        for remote in waiting:
            remote.link.send(pickle.dumps(Command(number, "")))
        self._await(number, waiting, answers, _MOST_SECONDS_TO_CUT_SHORT)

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
        # A look that comes late means that this process was suspended, which is no fault of theirs.
        seconds = min(time.monotonic() - started, 4 * _SECONDS_BETWEEN_POLLS)
        for remote, watch in list(waiting.items()):
            watch.silent, watch.idle = watch.silent + seconds, watch.idle + seconds
            if watch.silent > self._silence_seconds:
                remote.give_up(f"it has been silent for {progress.format_seconds(watch.silent)}")
            elif watch.idle > self._stall_seconds:
                remote.give_up(f"it has made no progress for {progress.format_seconds(watch.idle)}")
            if remote.lost_because:
                del waiting[remote]


class _Mirror:
    """Shows one worker's current step among this process's own."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._task: progress.Task | None = None

    def show(self, sign: Sign | None) -> None:
        progress.beat()
        if sign is None or sign.step is None:
            return
        description, total, unit, done = sign.step
        task = self._task
        if task is None or (task.description, task.total) != (description, total) or done < task.completed:
            self._stack.close()
            task = self._task = self._stack.enter_context(progress.task(description, total, unit))
        task.advance(done - task.completed)

    def close(self) -> None:
        self._stack.close()


def as_own(error: BaseException, remote: Remote) -> BaseException:
    """A worker's error as one machine would give it. Unless the data is at fault, it also says where it was."""
    if isinstance(error, Mismatch):
        return type(error)(f"on {remote.name}, {error.finding}", error.feature)
    if isinstance(error, DeviceError):
        return type(error)(f"on the worker {remote.address}: {error}")
    if isinstance(error, ParameterError | OSError | MemoryError) and not isinstance(error, StoreError):
        error.add_note(f"This was on the worker {remote.address}")
    elif not isinstance(error, InputError | StoreError):
        error.add_note(getattr(error, "worker_traceback", ""))
    return error
