"""Exact sums of per-row terms, taken by several threads in pieces that stay in the cache."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.team import Team
from oocgbm_kernels.cpu.threads import count_parts, run_parts

# Raw scores [classes, rows], labels and weights, all float64. A block is valid until the next is asked for.
Block = tuple[np.ndarray, np.ndarray, np.ndarray | None]
Blocks = Callable[[], Iterator[Block]]
# From the number of a piece's first row and its three arrays, the values to add to each sum.
Terms = Callable[[int, np.ndarray, np.ndarray, np.ndarray | None], Sequence[np.ndarray]]

_MOST_PIECE_BYTES = 4 << 20
_LEAST_PIECE_ROWS = 256
_WORKING_COLUMNS = 4
_STEPS_PER_SCORE = 4


def sum_over_rows(
    blocks: Iterable[Block], terms: Terms, count: int, *, memory: int, threads: int, team: Team
) -> list[float]:
    """The `count` sums of `terms` over all rows."""
    sums_by_part = [[ExactSum() for _ in range(count)]]
    piece_bytes = min(memory // threads, _MOST_PIECE_BYTES)

    def add_part(block: Block, first_row: int, parts: int, part: int) -> None:
        scores, labels, weights = block
        piece_rows = max(piece_bytes // (8 * (2 * len(scores) + count + _WORKING_COLUMNS)), _LEAST_PIECE_ROWS)
        stop = len(labels) * (part + 1) // parts
        for start in range(len(labels) * part // parts, stop, piece_rows):
            rows = slice(start, min(start + piece_rows, stop))
            piece = terms(first_row + start, scores[:, rows], labels[rows], None if weights is None else weights[rows])
            for total, values in zip(sums_by_part[part], piece, strict=True):
                total.add(values)

    first_row = 0
    for block in blocks:
        parts = count_parts(threads, block[0].size * _STEPS_PER_SCORE)
        sums_by_part += [[ExactSum() for _ in range(count)] for _ in range(len(sums_by_part), parts)]
        run_parts(threads, parts, functools.partial(add_part, block, first_row, parts))
        first_row += len(block[1])
    return [total.value() for total in _merged(team.gather(_merged(sums_by_part)))]


def _merged(sums_by_part: list[list[ExactSum]]) -> list[ExactSum]:
    totals = [ExactSum() for _ in sums_by_part[0]]
    for sums in sums_by_part:
        for total, share in zip(totals, sums, strict=True):
            total.merge(share)
    return totals
