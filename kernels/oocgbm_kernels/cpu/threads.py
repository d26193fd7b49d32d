"""Runs GIL-free numba functions side by side.

numba's own `parallel=True` compiles several times slower, and its fallback scheduler aborts the process when
two Python threads enter it at once.
"""

import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event

Result = TypeVar("Result")

# Waking a thread costs about as much as this many simple steps.
_LEAST_STEPS_PER_THREAD = 50_000
_RANGES_PER_THREAD = 16


@functools.cache
def announce_compiling() -> None:
    """Explains the wait of a cold start, once in a process."""
    logging.getLogger("oocgbm").info("Compiling kernels as they are needed. Later runs will find them cached")


class _Announcer(event.Listener):
    """Hears of each function that numba does not find in its cache."""

    def on_start(self, compilation: Any) -> None:
        if str(compilation.data["dispatcher"].py_func.__module__).startswith("oocgbm"):
            announce_compiling()

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def compiled(function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
    """Compiles `function` on first use, without the GIL and with IEEE division, and caches it on disk if it can.

    `function` should not return a tuple of arrays, because numba then turns Ctrl-C into a `SystemError`.
    """
    jit = functools.partial(numba.njit, function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    try:
        return jit(cache=True)
    except RuntimeError:  # numba can write none of its cache folders.
        return jit(cache=False)


def inlined(function: Callable[..., Result]) -> Callable[..., Result]:
    """Like `compiled`, but inlines `function` into its callers, since a call keeps an inner loop from vectorising."""
    return compiled(function, forceinline=True)


@functools.cache
def _pool(threads: int, process_id: int) -> ThreadPoolExecutor:
    """Returns the shared pool of this size. Each process has its own, since a forked child inherits no threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-compute")


def count_parts(threads: int, steps: int) -> int:
    """Returns how many of `threads` are worth using for a job of about `steps` simple steps."""
    return max(1, min(threads, steps // _LEAST_STEPS_PER_THREAD))


def run_parts(threads: int, parts: int, work: Callable[[int], Result]) -> list[Result]:
    """Returns `[work(0), ..., work(parts - 1)]`, run side by side with part 0 in this thread. `parts <= threads`."""
    if parts == 1:
        return [work(0)]
    pool = _pool(threads - 1, os.getpid())
    others = [pool.submit(work, part) for part in range(1, parts)]
    try:
        first = work(0)
    except BaseException:
        wait(others)
        raise
    return [first, *(other.result() for other in others)]


def run_ranges(threads: int, items: int, steps_per_item: int, work: Callable[[int, int], Result]) -> list[Result]:
    """Calls `work(start, stop)` in threads on even shares of `range(items)`, and returns the results in order."""
    parts = min(count_parts(threads, items * steps_per_item), max(items, 1))
    if parts == 1:
        return [work(0, items)]
    return run_parts(threads, parts, lambda part: work(items * part // parts, items * (part + 1) // parts))


def run_uneven(threads: int, items: int, steps_per_item: int, work: Callable[[int, int], Result]) -> list[Result]:
    """Like `run_ranges`, for items of unequal cost: each thread takes the next small range as soon as it is free."""
    parts = min(count_parts(threads, items * steps_per_item), max(items, 1))
    if parts == 1:
        return [work(0, items)]
    worthwhile = count_parts(parts * _RANGES_PER_THREAD, items * steps_per_item // _RANGES_PER_THREAD)
    ranges = max(min(worthwhile, items), parts)
    waiting, results = iter(range(ranges)), dict[int, Result]()

    def take_ranges(part: int) -> None:
        for index in waiting:
            results[index] = work(items * index // ranges, items * (index + 1) // ranges)

    run_parts(threads, parts, take_ranges)
    return [results[index] for index in range(ranges)]


def run_queries(threads: int, starts: np.ndarray, steps_per_row: int, work: Callable[[int, int], None]) -> None:
    """Calls `work(first, stop)` in threads, on query ranges of about equal rows. Query q starts at row `starts[q]`."""

    def work_on_rows(low: int, high: int) -> None:
        work(*starts.searchsorted([starts[0] + low, starts[0] + high]).tolist())

    run_ranges(threads, int(starts[-1] - starts[0]), steps_per_row, work_on_rows)
