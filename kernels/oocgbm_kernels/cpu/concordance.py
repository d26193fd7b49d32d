"""Gathers rows by score, and weighs the pairs in which the event has the higher one. The twin of `concordance.cu`."""

import numpy as np

from oocgbm_kernels.cpu.auc import Columns, add_product, key_of
from oocgbm_kernels.cpu.risk_sets import outcome_of
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.survival_records import KEYS, OUTCOMES, WEIGHTS, OutcomeFilter


@compiled
def gather_outcomes(
    columns: Columns, chosen: OutcomeFilter, by_outcome: np.ndarray, count: np.ndarray, gathered: np.ndarray
) -> None:
    scores, labels, weights, selected, divisor = columns
    for row in range(len(labels)):
        key = key_of(scores[row] if divisor == 1.0 else scores[row] / divisor)
        if key < chosen.low or key > chosen.high or (len(selected) and not selected[row]):
            continue
        outcome = outcome_of(labels[row], len(by_outcome))
        weight = int(weights[row] * chosen.scale + 0.5) if len(weights) else 1
        by_outcome[outcome] += weight
        place = count[0]
        if place < gathered.shape[1]:
            gathered[KEYS, place], gathered[OUTCOMES, place], gathered[WEIGHTS, place] = key, outcome, weight
        count[0] += 1


def weigh_concordant(gathered: np.ndarray) -> int:
    """Goes through the rows by ascending key, and keeps the weight of those passed in a Fenwick tree by outcome."""
    lines = map(np.ascontiguousarray, gathered)
    high, low = _weigh_concordant(np.argsort(gathered[KEYS]), *lines, int(gathered[OUTCOMES].max(initial=0)) + 1)
    return (int(high) << 64) + int(low)


def weigh_pairs(events: np.ndarray, others: np.ndarray) -> int:
    """Returns the weight of the pairs of an event and a row that outlived it. Each array has weights by outcome."""
    high, low = _weigh_pairs(events, others)
    return (int(high) << 64) + int(low)


@inlined
def _weight_above(tree: np.ndarray, outcome: int) -> int:
    node, total = len(tree) - 2 - outcome, 0
    while node > 0:
        total, node = total + tree[node], node & node - 1
    return total


@compiled
def _weigh_concordant(
    order: np.ndarray, keys: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, size: int
) -> tuple[np.uint64, np.uint64]:
    tree, total, start = np.zeros(size + 1, np.int64), (np.uint64(0), np.uint64(0)), 0
    while start < len(order):
        stop = start + 1
        while stop < len(order) and keys[order[stop]] == keys[order[start]]:
            stop += 1
        # Rows with one key are weighed before and after they join the tree, so a tie counts once and the rest twice.
        for has_joined in (False, True):
            for row in order[start:stop]:
                if not outcomes[row] & 1:
                    total = add_product(total, weights[row], _weight_above(tree, outcomes[row]))
            for row in order[start : start if has_joined else stop]:
                node = size - outcomes[row]
                while node <= size:
                    tree[node] += weights[row]
                    node += node & -node
        start = stop
    return total


@compiled
def _weigh_pairs(events: np.ndarray, others: np.ndarray) -> tuple[np.uint64, np.uint64]:
    total, above = (np.uint64(0), np.uint64(0)), 0
    for outcome in range(len(events) - 1, -1, -1):
        if not outcome & 1:
            total = add_product(total, events[outcome], above)
        above += others[outcome]
    return total
