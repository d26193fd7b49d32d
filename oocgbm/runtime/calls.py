"""Runs calls side by side and gives their results in order, so that the first error raised is the earliest."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from oocgbm.runtime.progress import Task

# Calls that are started ahead of the oldest unfinished one, for each that can run.
_CALLS_PER_SLOT = 4

Advance = Callable[[int], None]
"""Reports progress. It raises `Stopped` once the result is no longer wanted."""


class Stopped(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Call:
    """`function(shared, advance, *arguments)`, and one argument more if there are `needs`. It may be run twice."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    weight: int  # how far it moves the progress bar in all
    needs: Any = None  # on a cluster: a dask delayed, whose result is that last argument


class Runner(Protocol):
    @property
    def slots(self) -> int:
        """How many calls run at a time. With one, a call is asked for only when those before it have been given."""

    def run(self, shared: Any, calls: Iterable[Call], bar: Task) -> Generator[Any, None, None]:
        """Once this is exhausted or closed, no call is running."""


class Gauge:
    """One call's share of a progress bar. A call that is run again does not count twice."""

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
    """The results of futures, each of which `started` starts when it is asked for it."""
    waiting: collections.deque[Any] = collections.deque()
    for future in started:
        waiting.append(future)
        if slots == 1 or len(waiting) >= slots * _CALLS_PER_SLOT:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@dataclasses.dataclass(frozen=True)
class ThreadRunner:
    slots: int

    def run(self, shared: Any, calls: Iterable[Call], bar: Task) -> Generator[Any, None, None]:
        stopped = threading.Event()

        def perform(call: Call) -> Any:
            gauge, done = Gauge(bar, call.weight), 0

            def advance(amount: int) -> None:
                nonlocal done
                if stopped.is_set():
                    raise Stopped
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
