"""Draws curves as inline SVG. Positions are percentages, so a chart takes any width while its text keeps its size."""

import math
from collections.abc import Sequence

import numpy as np

from oocgbm.inspection.facts import Curve

_MOST_BUCKETS = 300
_UNITS = 1000  # the width and the height of the curves' coordinate system
_LARGEST = 1e300


def line_chart(curves: Sequence[Curve], styles: Sequence[int], marked_round: int | None, *, from_zero: bool) -> str:
    """Return the HTML of a line chart of `curves` by round. It has no names in it, so nothing needs escaping.

    `styles` has each curve's colour number in page.css. `marked_round` gets a vertical line labelled "best". With
    `from_zero`, the vertical axis includes 0.
    """
    finite = np.concatenate([curve.values[np.abs(curve.values) < _LARGEST] for curve in curves])
    if not len(finite):
        return '<p class="note">No value is finite.</p>'
    levels = axis_ticks(min(finite.min(), 0) if from_zero else finite.min(), finite.max(), 5)
    first, last = min(curve.first_round for curve in curves), max(curve.at(None)[0] for curve in curves)

    def across(rounds: np.ndarray) -> np.ndarray:
        return (rounds - first) / (last - first) if last > first else np.full(len(rounds), 0.5)

    def down(values: np.ndarray) -> np.ndarray:
        return (levels[-1] - values) / (levels[-1] - levels[0])

    parts = [opened_chart(levels, "A curve by round")]
    rounds = _round_ticks(first, last)
    for number, x in zip(rounds, across(rounds), strict=True):
        parts.append(f'<text x="{x:.2%}" y="100%" dy="18" text-anchor="middle">{number:,.0f}</text>')
    parts.append('<text x="50%" y="100%" dy="35" text-anchor="middle">round</text>')
    if marked_round and first <= marked_round <= last:
        (x,) = across(np.array([marked_round]))
        parts.append(f'<line class="mark" x1="{x:.2%}" x2="{x:.2%}" y2="100%"/>')
        parts.append(f'<text x="{x:.2%}" y="-6" text-anchor="middle">best</text>')
    parts.append(f'<svg viewBox="0 0 {_UNITS} {_UNITS}" preserveAspectRatio="none">')
    for curve, style in zip(curves, styles, strict=True):
        kept, follows_gap = _thinned(curve.values)
        points = zip(_UNITS * across(curve.first_round + kept), _UNITS * down(curve.values[kept]), strict=True)
        # "h0" makes a dot of a point that has no neighbours.
        steps = (
            f"M{x:.1f} {y:.1f}h0" if is_apart else f"L{x:.1f} {y:.1f}"
            for (x, y), is_apart in zip(points, follows_gap, strict=True)
        )
        parts.append(f'<path class="curve c{style}{" lone" * (len(kept) == 1)}" d="{"".join(steps)}"/>')
    return f"{''.join(parts)}</svg></svg></div>"


def opened_chart(levels: np.ndarray, description: str) -> str:
    """Return the start of a chart's <div> and <svg>, with a labelled line at each of the vertical axis's `levels`."""
    labels = _labels(levels)
    margin = 12 + 7 * max(map(len, labels))
    parts = [f'<div class="chart" style="padding-left:{margin}px"><svg role="img" aria-label="{description}">']
    for label, y in zip(labels, (levels[-1] - levels) / (levels[-1] - levels[0]), strict=True):
        parts.append(f'<line class="grid" x2="100%" y1="{y:.2%}" y2="{y:.2%}"/>')
        parts.append(f'<text x="-8" y="{y:.2%}" dy="4" text-anchor="end">{label}</text>')
    return "".join(parts)


def _thinned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose the points of a curve to draw. Return their indices, and whether the line has a gap before each.

    Values that are not finite make the gaps. A long curve keeps its ends, and the extremes of each of 300 equal parts.
    """
    is_drawn = np.abs(values) < _LARGEST
    kept = np.flatnonzero(is_drawn)
    if len(kept) > 2 * _MOST_BUCKETS:
        buckets = np.array_split(kept, _MOST_BUCKETS)
        extremes = [bucket[pick(values[bucket])] for bucket in buckets for pick in (np.argmin, np.argmax)]
        kept = np.unique([kept[0], *extremes, kept[-1]])
    return kept, np.diff(np.cumsum(~is_drawn)[kept], prepend=-1) > 0


def axis_ticks(low: float, high: float, most_steps: int) -> np.ndarray:
    """Return ticks that cover `low` to `high` in about `most_steps` equal steps, each 1, 2 or 5 times a power of 10."""
    if high - low <= max(abs(low) * 1e-9, 1 / _LARGEST):
        room = abs(low) / 10 if abs(low) > 1e-200 else 1
        low, high = low - room * bool(low), high + room
    least = (high - low) / most_steps
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return step * np.arange(math.floor(low / step), math.ceil(high / step) + 1)


def _round_ticks(first: int, last: int) -> np.ndarray:
    """Return the boosting rounds, between `first` and `last`, to label on the horizontal axis."""
    if last - first < 6:
        return np.arange(first, last + 1)
    ticks = axis_ticks(first, last, 5 if last < 10_000 else 4)
    inner = ticks[(ticks > first + (last - first) / 7) & (ticks <= last)]
    return np.array([first, *inner])


def _labels(ticks: np.ndarray) -> list[str]:
    """Return an axis's ticks as text, with just enough decimals to differ. Large ones get k, M, G or an exponent."""
    step_digit, top_digit = (math.floor(math.log10(size) + 1e-6) for size in (ticks[1] - ticks[0], abs(ticks).max()))
    if not -4 <= top_digit < 12:
        return [f"{tick:.{top_digit - step_digit}e}" if tick else "0" for tick in ticks]
    thousands = max(min(top_digit, step_digit + 1) // 3, 0)
    decimals, suffix = max(3 * thousands - step_digit, 0), ("", "k", "M", "G")[thousands]
    return [f"{tick / 1000**thousands:,.{decimals}f}{suffix}" if tick else "0" for tick in ticks]
