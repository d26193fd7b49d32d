"""Derives the figures about a model and its run that `oocgbm inspect` shows, in the terminal and on its HTML page.

Long lists are cut short. The names of features, metrics and data sets are not escaped, so callers must do that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.inspection.report_file import Report
from oocgbm.model import Model
from oocgbm.runtime.resources import format_bytes
from oocgbm.runtime.user_text import number_classes

_MOST_METRICS, _MOST_PHASES = 12, 12
MOST_SETS = 6
FEATURE_FIGURES, PHASE_FIGURES = ("Share", "Gain", "Splits"), ("Share", "Time")


class Bar(NamedTuple):
    """One bar of a bar chart: a feature and its `share` of the gain, or a run's phase and its `share` of the time."""

    name: str
    share: float
    amounts: list[str]

    def figures(self) -> list[str]:
        """Return the bar's numbers as table cells: its share, then a feature's gain and splits or a phase's time."""
        return [format_share(self.share), *self.amounts]


class Curve(NamedTuple):
    """One line of a chart: a value for each round from `first_round` (counted from 1) on. A missing value is NaN."""

    name: str
    first_round: int
    values: np.ndarray

    def at(self, round_number: int | None) -> tuple[int, float]:
        """Return (round, value) at `round_number`, or at the last round if that is None or outside the curve."""
        last = self.first_round + len(self.values) - 1
        chosen = round_number if round_number and self.first_round <= round_number <= last else last
        return chosen, float(self.values[chosen - self.first_round])


def model_facts(model: Model) -> dict[str, str]:
    """Return a summary of the model as `{heading: text}`, such as `{"Trees": "100"}`."""
    leaves = [tree.num_leaves for tree in model.trees]
    low, high = min(leaves, default=0), max(leaves, default=0)
    spread = f"{low:,} to {high:,}, mean {np.mean(leaves):,.1f}" if low < high else f"{low:,}"
    used = len(np.unique(model.join_trees("split_feature", np.int64)))
    facts = {
        "Objective": (model.objective or "custom") + " (random forest)" * model.average_output,
        "Classes": number_classes(model.label_classes),
        "Trees": f"{len(leaves):,}" + f" in {model.rounds:,} rounds" * (model.trees_per_round > 1),
        "Leaves per tree": spread if leaves else "",
        "Features used": f"{used:,} of {len(model.feature_names):,}",
        "Learning rate": model.parameters.get("learning_rate", ""),
    }
    return {name: text for name, text in facts.items() if text}


def top_features(model: Model, most: int) -> list[Bar]:
    """Return a `Bar` for up to `most` features in use, by descending gain. The number of splits breaks ties."""
    gains = np.nan_to_num(model.feature_importance("gain"), posinf=1e300)
    splits = np.bincount(model.join_trees("split_feature", np.int64), minlength=len(gains))
    shares = gains / (gains.sum() or 1)
    used = np.flatnonzero(splits)
    ranked = used[np.lexsort((-splits[used], -gains[used]))[:most]]
    return [Bar(model.feature_names[at], shares[at], [format_value(gains[at]), f"{splits[at]:,}"]) for at in ranked]


def gain_curve(model: Model) -> Curve:
    """Return the total split gain of each round. It is drawn when no report supplies curves of metrics."""
    gains = np.array([tree.split_gain.sum() for tree in model.trees], np.float64)
    return Curve("training", 1, gains.reshape(-1, model.trees_per_round).sum(axis=1))


def learning_curves(report: Report) -> tuple[dict[str, list[Curve]], int]:
    """Return `{metric: a Curve for each data set}` for up to 12 metrics and 6 sets, and how many curves are omitted."""
    curves: dict[str, list[Curve]] = {}
    left_out = 0
    for name, metrics in report.metrics.items():
        for metric, values in metrics.items():
            if len(curves.get(metric, ())) == MOST_SETS or (metric not in curves and len(curves) == _MOST_METRICS):
                left_out += 1
            elif values:
                curves.setdefault(metric, []).append(run_curve(name, values, report))
    return curves, left_out


def run_curve(name: str, values: Sequence[float | None], report: Report) -> Curve:
    """Return per-round `values` as a `Curve` that ends at `report`'s last round, as a resumed run lacks early ones."""
    return Curve(name, max((report.rounds or 0) - len(values), 0) + 1, np.array(values, np.float64))


def longest_phases(report: Report) -> list[Bar]:
    """Return a `Bar` for each of the run's slowest phases, such as "binning" or "growing", the slowest first."""
    total = sum(report.seconds.values())
    longest = sorted(report.seconds.items(), key=lambda pair: -pair[1])[:_MOST_PHASES]
    return [Bar(name, seconds / total, [format_duration(seconds)]) for name, seconds in longest if seconds]


def run_facts(report: Report) -> dict[str, str]:
    """Summarise the run as `{heading: text}`, such as `{"Best round": "42"}`. Figures not in `report` are omitted."""
    times, scans = report.round_seconds, ""
    if report.store_bytes and report.bytes_scanned is not None:
        count = report.bytes_scanned / report.store_bytes
        scans = f"{count:,.1f}" + (f" ({count / len(times):,.2f} a round)" if times else "")
    facts = {
        "Device": report.device_name or report.device,
        "Workers": report.workers and f"{len(report.workers):,}",
        "Total time": report.seconds and format_duration(sum(report.seconds.values())),
        "Rounds run": times and f"{len(times):,} in {format_duration(sum(times))}",
        "Median round": times and format_duration(float(np.median(times))),
        "Resumed after round": report.resumed_from and f"{report.resumed_from:,}",
        "Best round": report.best_iteration and f"{report.best_iteration:,}",
        "Stopped by": report.stopped_by,
        "Faults mended": report.healed and f"{len(report.healed):,}",
        "Store": report.store_bytes and format_bytes(report.store_bytes),
        "Scans": scans,
        "Read from disk": report.bytes_from_disk is not None and format_bytes(report.bytes_from_disk),
        "Sent to the GPU": report.bytes_to_device and format_bytes(report.bytes_to_device),
        "Peak GPU memory": report.peak_gpu_bytes and format_bytes(report.peak_gpu_bytes),
    }
    return {name: str(text) for name, text in facts.items() if text}


def format_duration(seconds: float) -> str:
    for unit, size, most in (("ms", 1e-3, 0.9995), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < most:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 86_400:.3g} days"


def format_share(share: float) -> str:
    """Return a fraction as a percentage. Tiny ones, which are common in wide tables, get more digits."""
    return f"{share:.3%}" if 0 < share < 0.001 else f"{share:.1%}"


def format_value(value: float) -> str:
    if not np.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.5g}"
