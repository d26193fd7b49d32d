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

from oocgbm import progress, stopping
from oocgbm.distributed.cluster import ClusterError
from oocgbm.distributed.linked_team import PeerLost
from oocgbm.distributed.links import Link
from oocgbm.distributed.member import Answer, Command, Sign
from oocgbm.errors import InputError
from oocgbm.streaming.integrity import Mismatch
from oocgbm_kernels import DeviceError
from oocgbm_storage import StoreError

_SECONDS_BETWEEN_POLLS = 0.05
# The command that is being cut short may be in a kernel's first compilation.
_MOST_SECONDS_TO_CUT_SHORT = 20.0


@dataclasses.dataclass(eq=False)
class Remote:
    """A member, as the client knows it."""

    address: str
    link: Link
    name: str
    lost_because: str | None = None
    report: dict[str, Any] = dataclasses.field(default_factory=dict)


class WorkersLost(ClusterError):
    """A command has failed for want of a worker. Those that are gone say why in `lost_because`."""


@dataclasses.dataclass
class _Watch:
    """Seconds since a member's last sign, and since its last progress."""

    silent: float = 0.0
    idle: float = 0.0
    beats: int = -1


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
            if not isinstance(error, stopping.Stop | PeerLost):
                raise as_own(error, remote)
        if errors or len(answers) < len(arguments):
            raise WorkersLost(
                next((str(error) for _, error in errors if isinstance(error, PeerLost)), "workers keep dying")
            )
        return [answers[remote].value for remote in arguments]

    def call_apart(self, method: str, arguments: Mapping[Remote, tuple[Any, ...]]) -> dict[Remote, Answer]:
        """Each for itself. Those that are lost have no answer."""
        return self._collect(method, arguments, is_joint=False)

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
        deadline = time.monotonic() + _MOST_SECONDS_TO_CUT_SHORT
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
                remote.lost_because = remote.lost_because or "its connection has closed"
            elif isinstance(message, Answer):
                remote.report = message.report
                if message.number == number and remote in waiting:
                    answers[remote] = message
                    del waiting[remote]
            elif watch := waiting.get(remote):
                has_advanced = message.beats != watch.beats
                watch.silent, watch.beats = 0.0, message.beats
                watch.idle *= not (has_advanced or message.is_waiting)
                if mirror and has_advanced:
                    mirror.show(message if remote is next(iter(waiting)) else None)
        # A look that comes late means that this process was suspended, which is no fault of theirs.
        seconds = min(time.monotonic() - started, 4 * _SECONDS_BETWEEN_POLLS)
        for remote, watch in list(waiting.items()):
            watch.silent, watch.idle = watch.silent + seconds, watch.idle + seconds
            if watch.silent > self._silence_seconds:
                remote.lost_because = f"it has been silent for {progress.format_seconds(watch.silent)}"
            elif watch.idle > self._stall_seconds:
                remote.lost_because = f"it has made no progress for {progress.format_seconds(watch.idle)}"
            if remote.lost_because:
                remote.link.close()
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
    """A worker's error as one machine would give it. Only a fault of the hardware, or a bug, says where it was."""
    if isinstance(error, Mismatch):
        return type(error)(f"on {remote.name}, {error.finding}", error.feature)
    if isinstance(error, DeviceError):
        return type(error)(f"on the worker {remote.address}: {error}")
    if not isinstance(error, InputError | StoreError | OSError | MemoryError):
        error.add_note(getattr(error, "worker_traceback", ""))
    return error
