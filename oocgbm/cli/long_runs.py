"""What the commands that train have in common: stopping in good order, and saving a model."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from oocgbm.booster import Booster
from oocgbm.params import Params
from oocgbm.runtime import stopping
from oocgbm_storage.locations import Location


def save_model(booster: Booster, path: Location, rounds: int, params: Params) -> None:
    booster.save_model(path, rounds, importance_type=("split", "gain")[params.saved_feature_importance_type])


@contextlib.contextmanager
def stoppable(params: Params) -> Iterator[stopping.Scope]:
    """Let SIGINT, SIGTERM or `time_limit` stop training in the `with` body, which can then still save its results.

    The signal is delivered again once the body ends. `time_limit` counts from the start of the process.
    """
    age = time.time() - psutil.Process().create_time()
    # A process over a minute old is a program that calls `main` itself, so its age does not count.
    with stopping.scope(params.time_limit, time.monotonic() - (age if 0 < age < 60 else 0)) as scope:
        scope.wants_signals = True
        yield scope


def check_finished(report: Mapping[str, Any]) -> None:
    """Raise `OutOfTime` if `time_limit` ended the run, so that the exit status says so."""
    if report["stopped_by"] == stopping.TIME_LIMIT:
        raise stopping.OutOfTime
