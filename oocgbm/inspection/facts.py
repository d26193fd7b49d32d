"""Derives the figures that both the terminal and the page show.

Each list has a bounded length. A user's names are not escaped here, so whoever shows them must do that.
"""

from typing import NamedTuple

import numpy as np

from oocgbm.inspection.report_file import Report
from oocgbm.model import Model
from oocgbm.runtime.progress import format_seconds
from oocgbm.runtime.resources import format_bytes
from oocgbm.runtime.user_text import number_classes

_MOST_METRICS, _MOST_PHASES = 12, 12
MOST_SETS = 6
FEATURE_FIGURES = ("Share", "Gain", "Splits")


class Feature(NamedTuple):
    """One feature's importance. `share` is its fraction of the gain of all the features."""

    name: str
    gain: float
    share: float
    splits: int

    def figures(self) -> list[str]:
        """Return the cells that go under the headings `FEATURE_FIGURES`."""
        return [format_share(self.share), format_value(self.gain), f"{self.splits:,}"]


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


class Phase(NamedTuple):
    """The time that a run spent on one kind of work. `share` is its fraction of the whole run."""

    name: str
    seconds: float
    share: float


def model_facts(model: Model) -> dict[str, str]:
    """Return a summary of the model, as a text for each heading."""
    leaves = [tree.num_leaves for tree in model.trees]
    used = len(np.unique(model.join_trees("split_feature", np.int64)))
    facts = {
        "Objective": (model.objective or "custom") + " (random forest)" * model.average_output,
        "Classes": number_classes(model.label_classes),
        "Trees": f"{len(leaves):,}" + f" in {model.rounds:,} rounds" * (model.trees_per_round > 1),
        "Leaves per tree": _spread(leaves),
        "Features used": f"{used:,} of {len(model.feature_names):,}",
        "Learning rate": model.parameters.get("learning_rate", ""),
    }
    return {name: text for name, text in facts.items() if text}


def _spread(counts: list[int]) -> str:
    if not counts:
        return ""
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}, mean {np.mean(counts):,.1f}"


def top_features(model: Model, most: int) -> list[Feature]:
    """Return up to `most` used features, by descending gain. Splits decide for a converted model without gains."""
    gains = np.nan_to_num(model.feature_importance("gain"), posinf=1e300)
    splits = np.bincount(model.join_trees("split_feature", np.int64), minlength=len(gains))
    total = gains.sum() or 1
    ranked = np.lexsort((-splits, -gains))[: min(most, np.count_nonzero(splits))]
    return [Feature(model.feature_names[at], gains[at], gains[at] / total, int(splits[at])) for at in ranked]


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
                curves.setdefault(metric, []).append(_ending_with_run(name, np.array(values, np.float64), report))
    return curves, left_out


def time_curve(report: Report) -> Curve:
    return _ending_with_run("seconds", np.array(report.round_seconds, np.float64), report)


def _ending_with_run(name: str, values: np.ndarray, report: Report) -> Curve:
    """Return a curve that ends at the run's last round. A continued or resumed run lacks the earliest values."""
    return Curve(name, max((report.rounds or 0) - len(values), 0) + 1, values)


def longest_phases(report: Report) -> list[Phase]:
    """Return the phases that took the most time, the longest first."""
    total = sum(report.seconds.values())
    longest = sorted(report.seconds.items(), key=lambda pair: -pair[1])[:_MOST_PHASES]
    return [Phase(name, seconds, seconds / total) for name, seconds in longest if seconds]


def run_facts(report: Report) -> dict[str, str]:
    """Return a summary of the run, as a text for each heading. What the report lacks is left out."""
    times, facts = report.round_seconds, {}
    if device := report.device_name or report.device:
        facts["Device"] = device
    if report.workers:
        facts["Workers"] = f"{len(report.workers):,}"
    if report.seconds:
        facts["Total time"] = format_duration(sum(report.seconds.values()))
    if times:
        facts["Rounds run"] = f"{len(times):,} in {format_duration(sum(times))}"
        facts["Median round"] = format_duration(float(np.median(times)))
    for name, number in (("Resumed after round", report.resumed_from), ("Best round", report.best_iteration)):
        if number:
            facts[name] = f"{number:,}"
    if report.stopped_by:
        facts["Stopped by"] = report.stopped_by
    if report.healed:
        facts["Faults mended"] = f"{len(report.healed):,}"
    if report.store_bytes:
        facts["Store"] = format_bytes(report.store_bytes)
        if report.bytes_scanned is not None:
            scans = report.bytes_scanned / report.store_bytes
            facts["Scans"] = f"{scans:,.1f}" + (f" ({scans / len(times):,.2f} a round)" if times else "")
    if report.bytes_from_disk is not None:
        facts["Read from disk"] = format_bytes(report.bytes_from_disk)
    for name, size in (("Sent to the GPU", report.bytes_to_device), ("Peak GPU memory", report.peak_gpu_bytes)):
        if size:
            facts[name] = format_bytes(size)
    return facts


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 99.95:
        return f"{seconds:.3g} s"
    return format_seconds(seconds) if seconds < 86400 else f"{seconds / 86400:.3g} days"


def format_share(share: float) -> str:
    """Return a fraction as a percentage. Tiny ones, which are common in wide tables, get more digits."""
    return f"{share:.3%}" if 0 < share < 0.001 else f"{share:.1%}"


def format_value(value: float) -> str:
    if not np.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.5g}"
