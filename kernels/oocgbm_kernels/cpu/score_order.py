"""Orders a query's rows by descending score. Equal scores keep the order of their rows, as in LightGBM."""

import numpy as np

from oocgbm_kernels.cpu.threads import compiled

# Comparing every pair of so few rows is done with vectors, and beats a sort whose branches cannot be predicted.
_RUN_ROWS = 64
_MOST_INSERTED = 16


@compiled
def rank_rows(scores: np.ndarray, top: int, scratch: np.ndarray) -> np.ndarray:
    """Returns the `top` rows with the highest scores, best first, or all the rows if there are fewer.

    The result is a view of `scratch`, which is int64 [2, at least the number of rows].
    """
    rows, order, spare = len(scores), scratch[0], scratch[1]
    if top <= _MOST_INSERTED and 4 * top < rows:
        _insert_best(scores, order[:top])
        return order[:top]
    for start in range(0, rows, _RUN_ROWS):
        _order_run(scores[start : start + _RUN_ROWS], start, order[start:])
    width = _RUN_ROWS
    while width < rows:
        for start in range(0, rows, 2 * width):
            middle, stop = min(start + width, rows), min(start + 2 * width, rows)
            left, right = start, middle
            for place in range(start, stop):
                one, other = order[min(left, middle - 1)], order[min(right, stop - 1)]
                takes_right = (left == middle) | ((right < stop) & (scores[other] > scores[one]))
                spare[place] = other if takes_right else one
                left, right = left + 1 - takes_right, right + takes_right
        order, spare, width = spare, order, 2 * width
    return order[: min(top, rows)]


@compiled
def _order_run(scores: np.ndarray, first_row: int, order: np.ndarray) -> None:
    # A NaN score makes the second loop leave some rank unfilled, which must still hold a valid row.
    for row in range(len(scores)):
        order[row] = first_row
    for row in range(len(scores)):
        score, rank = scores[row], 0
        for other in range(len(scores)):
            rank += (scores[other] > score) | ((scores[other] == score) & (other < row))
        order[rank] = first_row + row


@compiled
def _insert_best(scores: np.ndarray, best: np.ndarray) -> None:
    last, least = len(best) - 1, 0.0
    for row in range(len(scores)):
        if row > last and not scores[row] > least:
            continue
        place = min(row, last)
        while place > 0 and scores[row] > scores[best[place - 1]]:
            best[place] = best[place - 1]
            place -= 1
        best[place] = row
        least = scores[best[min(row, last)]]
