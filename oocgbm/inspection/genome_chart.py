"""Draws each variant's gain at its place on the genome, as inline SVG."""

import re
from collections.abc import Callable

import numpy as np

from oocgbm.inspection.facts import format_value
from oocgbm.inspection.line_chart import axis_ticks, opened_chart
from oocgbm.model import Model
from oocgbm.model.loci import Loci

MOST_POINTS = 2000
# These are shares of the chart's width.
_ALL_GAPS, _LEAST_LABELLED = 0.1, 0.015


def genome_chart(model: Model, escaped: Callable[[str], str]) -> str:
    """Return the HTML of the chart, or "" if no tree splits on a variant. `escaped` makes a user's text safe."""
    if (variants := model.column_record.variants) is None:
        return ""
    gains, loci = np.nan_to_num(model.feature_importance("gain"), posinf=1e300)[variants.features], variants.loci
    if not len(used := np.flatnonzero(gains)):
        return ""
    shown = used[np.argsort(-gains[used], kind="stable")[:MOST_POINTS]]
    order, starts, widths, across = _layout(loci)
    levels = axis_ticks(0, gains.max(), 5)
    parts = [opened_chart(levels, "Gain along the genome")]
    for index in order[widths[order] >= _LEAST_LABELLED].tolist():
        label, middle = escaped(_short(loci.names[index])), starts[index] + widths[index] / 2
        parts.append(f'<text x="{middle:.2%}" y="100%" dy="18" text-anchor="middle">{label}</text>')
    parts.append('<text x="50%" y="100%" dy="35" text-anchor="middle">chromosome</text>')
    styles = np.zeros(len(loci.names), np.int64)
    styles[order[1::2]] = 1
    for place in shown[::-1].tolist():
        index, name = loci.chromosomes[place], escaped(model.feature_names[variants.features[place]])
        title = f"{name} at {escaped(loci.names[index])}:{loci.positions[place]:,}, gain {format_value(gains[place])}"
        centre = f'cx="{across[place]:.2%}" cy="{1 - gains[place] / levels[-1]:.2%}"'
        parts.append(f'<circle class="c{styles[index]}" {centre} r="3"><title>{title}</title></circle>')
    return f"{''.join(parts)}</svg></div>"


def _layout(loci: Loci) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the chromosomes in order; by chromosome, its start and width; and each variant's place, all from 0 to 1.

    A chromosome reaches from its first variant to its last.
    """
    order = np.array(sorted(np.unique(loci.chromosomes).tolist(), key=lambda index: _natural(loci.names[index])))
    firsts, lasts = np.full(len(loci.names), np.inf), np.zeros(len(loci.names))
    np.minimum.at(firsts, loci.chromosomes, positions := loci.positions.astype(np.float64))
    np.maximum.at(lasts, loci.chromosomes, positions)
    lengths, gap = np.maximum(lasts - firsts + 1, 0), _ALL_GAPS / len(order)
    unit = (1 - _ALL_GAPS) / lengths.sum()
    starts, widths = np.zeros(len(lengths)), unit * lengths
    starts[order] = np.cumsum(widths[order] + gap) - widths[order] - gap / 2
    return order, starts, widths, starts[loci.chromosomes] + unit * (positions - firsts[loci.chromosomes] + 0.5)


def _short(name: str) -> str:
    return re.sub(r"(?i)^chr(?=.)", "", name)


def _natural(name: str) -> tuple[bool, int, str]:
    """Numbers come in their order, and then X, Y and longer names."""
    return not (short := _short(name)).isdecimal(), len(short), short
