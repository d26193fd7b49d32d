"""What `train` and `cv` share: they stop in good order, and say so in their exit status."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from oocgbm.params import Params
from oocgbm.runtime import stopping


@contextlib.contextmanager
def stoppable(params: Params) -> Iterator[stopping.Scope]:
    """A signal is held until the block has written its results. `time_limit` counts from the start of the process."""
    age = time.time() - psutil.Process().create_time()
    # A program that calls `main` itself may be days old.
    with stopping.scope(params.time_limit, time.monotonic() - (age if 0 < age < 60 else 0)) as scope:
        scope.wants_signals = True
        yield scope


def check_finished(report: Mapping[str, Any]) -> None:
    if report["stopped_by"] == stopping.TIME_LIMIT:
        raise stopping.OutOfTime
