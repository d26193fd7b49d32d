"""The gradients of lambdarank. Sums are float32 and in LightGBM's order, so that they round as LightGBM's do.

Every floating-point step repeats `ranking.cu`. A pair's *pull* is its lambda: the gradient that moves its rows apart.
"""

from typing import NamedTuple

import numpy as np

from oocgbm_kernels.cpu.gradients import Inputs, to_float
from oocgbm_kernels.cpu.portable_math import portable_exp, portable_log2
from oocgbm_kernels.cpu.score_order import rank_rows
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import PositionBias, RankRules

# LightGBM looks the sigmoid up in a table, whose `_STEPS` entries cover arguments from -`_REACH` to `_REACH`.
_STEPS, _REACH = 1 << 20, 25.0
_LEAST_DISTANCE = float(np.float32(0.01))
_SLOTS = 5


class _Rivals(NamedTuple):
    """For a few labels, a cached list of the label's *rivals*: the query's rows that have another label.

    Most pairs of rows have equal labels and add nothing, so going through rivals alone saves most of the work.
    """

    slots: np.ndarray
    """For each cached list: its label, the index of its first rival ranked below the current row, and its length."""
    ranks: np.ndarray
    """The ranks of each cached list's rivals in ascending order, as int64 [lists, rivals]."""
    values: np.ndarray
    """Each rival's sign (1 if its label is lower, else -1), score, label-gain gap and discount: [list, 4, rival]."""


@compiled
def rank_queries(
    rules: RankRules,
    inputs: Inputs,
    bias: PositionBias,
    starts: np.ndarray,
    longest: int,
    out: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Writes the gradients and hessians of queries [first, stop) to `out`. No query has over `longest` rows.

    A query that is not selected, or whose labels are all equal, is skipped, and its rows of `out` stay as they are.
    """
    all_scores, all_labels, weights, selected = inputs
    scratch, ranked, sums = np.empty((2, longest), np.int64), np.empty((2, longest)), np.empty((2, longest), np.float32)
    rivals = _Rivals(
        np.empty((_SLOTS, 3), np.int64), np.empty((_SLOTS, longest), np.int64), np.empty((_SLOTS, 4, longest))
    )
    counts, ideal, pairs = np.zeros(len(rules.gains), np.int64), np.empty(rules.top), np.empty((2, longest))
    shown = np.empty(longest)
    for query in range(first, stop):
        start, rows = starts[query], starts[query + 1] - starts[query]
        if len(selected) and not selected[start]:
            continue
        scores = all_scores[0][start : start + rows] if all_scores.shape[1] > 1 else np.zeros(rows)
        labels, top = all_labels[start : start + rows], min(rules.top, rows)
        differing = 0
        for row in range(rows):
            differing += labels[row] != labels[0]
        if not differing:
            continue
        if len(bias.biases):
            for row in range(rows):
                shown[row] = scores[row] + bias.biases[bias.positions[start + row] >> 1]
            scores = shown[:rows]
        ideal_gains(labels, rules.gains, rules.discounts, counts, ideal[:top])
        order = rank_rows(scores, rows, scratch)
        for rank in range(rows):
            ranked[0, rank], ranked[1, rank] = scores[order[rank]], labels[order[rank]]
            sums[0, rank] = sums[1, rank] = 0
        best = ideal[top - 1]
        total = _sum_pairs(rules, ranked, rows, 1.0 / best if best > 0 else best, rivals, pairs, sums)
        scale = portable_log2(1.0 + total) / total if rules.is_normalised and total > 0 else 1.0
        for rank in range(rows):
            row = start + order[rank]
            weight = weights[row] if len(weights) else 1.0
            for kind in range(2):
                out[0, row, kind] = to_float(to_float(sums[kind, rank] * scale) * weight)


@compiled
def _sum_pairs(
    rules: RankRules, ranked: np.ndarray, rows: int, unit: float, rivals: _Rivals, pairs: np.ndarray, sums: np.ndarray
) -> float:
    """Adds the gradients and hessians of a query's pairs to `sums`, by rank. Returns twice their total lambda.

    `ranked` holds the query's scores and labels in order of rank. `unit` is one over its ideal DCG. A pair counts only
    if its labels differ and one row is among the first `rules.top`. `rivals` and `pairs` are scratch.
    """
    (gains, discounts, top, sigmoid, is_normalised), (slots, ranks, values), total = rules, rivals, 0.0
    reach = _REACH / sigmoid
    steps_per_score = _STEPS / (2 * reach)
    by_distance = is_normalised and ranked[0, 0] != ranked[0, rows - 1]
    for slot in range(_SLOTS):
        slots[slot, 0] = -1
    for upper in range(min(top, rows - 1)):
        score, label, discount = ranked[0, upper], int(ranked[1, upper]), discounts[upper]
        slot = label % _SLOTS
        if slots[slot, 0] != label:
            count = 0
            for lower in range(upper + 1, rows):
                ranks[slot, count] = lower
                count += ranked[1, lower] != label
            for rival in range(count):
                lower = ranks[slot, rival]
                sign = 1.0 if label > ranked[1, lower] else -1.0
                values[slot, 0, rival], values[slot, 1, rival] = sign, ranked[0, lower]
                values[slot, 2, rival] = sign * (gains[label] - gains[int(ranked[1, lower])])
                values[slot, 3, rival] = discounts[lower]
            slots[slot, 0], slots[slot, 1], slots[slot, 2] = label, 0, count
        while slots[slot, 1] < slots[slot, 2] and ranks[slot, slots[slot, 1]] < upper:
            slots[slot, 1] += 1
        below = range(np.uint64(slots[slot, 1]), np.uint64(slots[slot, 2]))
        # This loop has no branches or running sums, so that it is vectorised.
        for rival in below:
            lead = values[slot, 0, rival] * (score - values[slot, 1, rival])
            change = values[slot, 2, rival] * (discount - values[slot, 3, rival]) * unit
            change /= _LEAST_DISTANCE + abs(lead) if by_distance else 1.0
            step = min(max(np.floor((lead + reach) * steps_per_score), 0.0), _STEPS - 1.0)
            swap_chance = 1.0 / (1.0 + portable_exp(step * (2 * _REACH / _STEPS) - _REACH))
            pairs[0, rival] = swap_chance * (sigmoid * change)
            pairs[1, rival] = swap_chance * (1.0 - swap_chance) * (sigmoid * sigmoid * change)
        gradient, hessian, pulls_below = sums[0, upper], sums[1, upper], 0.0
        for rival in below:
            pull, curvature = to_float(values[slot, 0, rival] * pairs[0, rival]), to_float(pairs[1, rival])
            sums[0, np.uint64(ranks[slot, rival])] += pull
            sums[1, np.uint64(ranks[slot, rival])] += curvature
            gradient, hessian, pulls_below = gradient - pull, hessian + curvature, pulls_below + pairs[0, rival]
        sums[0, upper], sums[1, upper], total = gradient, hessian, total + pulls_below
    return 2.0 * total


@compiled
def ideal_gains(
    labels: np.ndarray, gains: np.ndarray, discounts: np.ndarray, counts: np.ndarray, out: np.ndarray
) -> None:
    """Sets `out[k]` to the ideal DCG of the top k + 1 ranks. `counts` is scratch, with a 0 for each label value."""
    highest = 0
    for row in range(len(labels)):
        counts[int(labels[row])] += 1
        highest = max(highest, int(labels[row]))
    total, rank = 0.0, 0
    for grade in range(highest, -1, -1):
        for _ in range(min(counts[grade], len(out) - rank)):
            total += gains[grade] * discounts[rank]
            out[rank] = total
            rank += 1
        counts[grade] = 0
