"""Measures where a run's time goes, for its report."""

import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    """Adds up the seconds that a run spends in each phase. Time outside any phase is reported as "other"."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._is_timing = False

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time that the `with` body takes to `phase`. A phase within another counts for the outer one."""
        if self._is_timing:
            yield
            return
        started, self._is_timing = time.perf_counter(), True
        try:
            yield
        finally:
            self._is_timing = False
            self._seconds[phase] = self._seconds.get(phase, 0.0) + time.perf_counter() - started

    def read(self) -> dict[str, float]:
        return self._seconds | {"other": time.perf_counter() - self._started - sum(self._seconds.values())}
