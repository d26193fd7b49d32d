"""The first lines of a run's log: where it trains, how long it should take, and what would make it shorter."""

import contextlib
from collections.abc import Sequence

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.planning.forecast import Expectation, Shortcut
from oocgbm.runtime import progress


def log_expectations(expectations: Sequence[Expectation], rounds: int, params: Params) -> None:
    for device, plan, *_ in expectations:
        progress.log.info("Training on %s: %s", device, plan)
    if seconds := max(expectation.round_seconds or 0 for expectation in expectations):
        total = progress.format_seconds(seconds * rounds)
        progress.log.info("Expecting %.3g s a round, and %s for %s rounds", seconds, total, f"{rounds:,}")
        if (shortcuts := max(expectations, key=lambda own: own.round_seconds or 0).shortcuts) is not None:
            _log_shortcut(shortcuts, seconds * rounds, params)
    else:
        progress.log.info("Expecting under a minute for %s rounds", f"{rounds:,}")


def _log_shortcut(shortcuts: Sequence[Shortcut], seconds: float, params: Params) -> None:
    """Name the first of `shortcuts` that the run's other `params` allow, or else the budgets."""
    for settings, share in shortcuts:
        with contextlib.suppress(ParameterError):
            params.updated(settings).check_complete()
            progress.log.info(
                "Most of that is spent fetching bins. With %s it would take %s, for other trees that are usually as "
                "good; `oocgbm plan` compares the modes",
                " ".join(f"{name}={value}" for name, value in settings.items()),
                progress.format_seconds(share * seconds),
            )
            return
    progress.log.info(
        "Most of that is spent fetching bins. More gpu_memory or host_memory would cut it; `oocgbm plan` says how much"
    )
