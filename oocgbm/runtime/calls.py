"""Runs calls in parallel and yields their results in order, so that the first error raised is the earliest."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from oocgbm.runtime.progress import Task

# For each slot, up to this many calls are started before the oldest one's result is awaited.
CALLS_PER_SLOT = 4

Advance = Callable[[int], None]
"""A function by which a call reports its progress. It raises `Cancelled` once the result is no longer wanted."""


class Cancelled(Exception):
    """Raised inside a parallel `Call` when it reports progress, to end it once its result is no longer wanted."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One unit of work, which a `Runner` runs as `function(shared, advance, *arguments)`. It may be run twice.

    `shared` is the value that `Runner.run` gives to every call, and `advance(amount)` reports progress.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    weight: int  # how far the finished call moves the progress bar
    needs: Any = None  # on a cluster, a dask delayed whose result is passed as one more argument


class Runner(Protocol):
    """Runs calls in parallel, on threads or on a cluster."""

    @property
    def slots(self) -> int:
        """How many calls run at a time. If it is 1, `run` yields each call's result before it starts the next call."""

    def run(self, shared: Any, calls: Iterable[Call], bar: Task) -> Generator[Any, None, None]:
        """Run `calls`, passing `shared` to each, and yield their results in order. Their progress advances `bar`. Once
        the generator is exhausted or closed, no call is still running."""


class Gauge:
    """Advances `bar` for one `Call`, by at most `weight` in all, so that a call that is rerun does not count twice."""

    def __init__(self, bar: Task, weight: int) -> None:
        self._bar, self._weight, self._shown = bar, weight, 0
        self._lock = threading.Lock()

    def show(self, done: int) -> None:
        with self._lock:
            step = max(0, min(done, self._weight) - self._shown)
            self._shown += step
        self._bar.advance(step)

    def fill(self) -> None:
        self.show(self._weight)


def in_order(started: Iterable[Any], slots: int) -> Generator[Any, None, None]:
    """Yield the results of the futures in `started`, in order, keeping a few pending for each of the `slots` threads or
    workers. `started` must be lazy: it submits a call only when its future is asked for."""
    waiting: collections.deque[Any] = collections.deque()
    for future in started:
        waiting.append(future)
        if slots == 1 or len(waiting) >= slots * CALLS_PER_SLOT:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@dataclasses.dataclass(frozen=True)
class ThreadRunner:
    """A `Runner` with `slots` threads in this process. With one slot, it uses the calling thread."""

    slots: int

    def run(self, shared: Any, calls: Iterable[Call], bar: Task) -> Generator[Any, None, None]:
        stopped = threading.Event()

        def perform(call: Call) -> Any:
            gauge, done = Gauge(bar, call.weight), 0

            def advance(amount: int) -> None:
                nonlocal done
                if stopped.is_set():
                    raise Cancelled
                done += amount
                gauge.show(done)

            result = call.function(shared, advance, *call.arguments)
            gauge.fill()
            return result

        if self.slots == 1:
            yield from map(perform, calls)
            return
        pool = ThreadPoolExecutor(self.slots, thread_name_prefix="oocgbm-call")
        try:
            yield from in_order((pool.submit(perform, call) for call in calls), self.slots)
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
