"""Derives the figures that both the terminal and the page show.

Each list has a bounded length. A user's names are not escaped here, so whoever shows them must do that.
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
    """One row of a ranking: a feature with its `share` of all the gain, or a phase with its share of the run's time."""

    name: str
    share: float
    amounts: list[str]

    def figures(self) -> list[str]:
        """Return the cells that go under the headings `FEATURE_FIGURES` or `PHASE_FIGURES`."""
        return [format_share(self.share), *self.amounts]


class Curve(NamedTuple):
    """A value for each round from `first_round` on, which counts from 1. A round without a value has NaN."""

    name: str
    first_round: int
    values: np.ndarray

    def at(self, round_number: int | None) -> tuple[int, float]:
        """Return (round, value) for this round, or for the last round if the curve does not include it."""
        last = self.first_round + len(self.values) - 1
        chosen = round_number if round_number and self.first_round <= round_number <= last else last
        return chosen, float(self.values[chosen - self.first_round])


def model_facts(model: Model) -> dict[str, str]:
    """Return a summary of the model, as a text for each heading."""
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
    """Return up to `most` used features, by descending gain. Splits decide for a converted model without gains."""
    gains = np.nan_to_num(model.feature_importance("gain"), posinf=1e300)
    splits = np.bincount(model.join_trees("split_feature", np.int64), minlength=len(gains))
    shares = gains / (gains.sum() or 1)
    ranked = np.lexsort((-splits, -gains))[: min(most, np.count_nonzero(splits))]
    return [Bar(model.feature_names[at], shares[at], [format_value(gains[at]), f"{splits[at]:,}"]) for at in ranked]


def gain_curve(model: Model) -> Curve:
    """Return the gain of each round's splits. It stands in for a learning curve, as it needs only the model file."""
    gains = np.array([tree.split_gain.sum() for tree in model.trees], np.float64)
    return Curve("training", 1, gains.reshape(-1, model.trees_per_round).sum(axis=1))


def learning_curves(report: Report) -> tuple[dict[str, list[Curve]], int]:
    """Return each metric's curves, one for each data set, and the number of curves left out to keep it short."""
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
    """Return a curve that ends at the run's last round. A continued or resumed run lacks the earliest values."""
    return Curve(name, max((report.rounds or 0) - len(values), 0) + 1, np.array(values, np.float64))


def longest_phases(report: Report) -> list[Bar]:
    """Return the phases that took the most time, the longest first."""
    total = sum(report.seconds.values())
    longest = sorted(report.seconds.items(), key=lambda pair: -pair[1])[:_MOST_PHASES]
    return [Bar(name, seconds / total, [format_duration(seconds)]) for name, seconds in longest if seconds]


def run_facts(report: Report) -> dict[str, str]:
    """Return a summary of the run, as a text for each heading. What the report lacks is left out."""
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
