"""Divides ranking queries between the device, which takes most, and the host, which puts the rest together."""

import itertools
from collections.abc import Iterator

import numpy as np

from oocgbm.scan.row_tables import ScoredRows
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import RangeValues, cut_rows
from oocgbm_kernels.records import MOST_RANKED_ROWS

MOST_ROWS_PER_LAUNCH = 1 << 19
"""Ranking this many rows keeps a launch well under 100 ms on a small card."""

# If queries for the device and queries for the host alternate more often than this, the host takes them all.
_MOST_RUNS = 16


def runs_for_device(
    queries: Queries, rows: range, selection: RowSelection, step: int = MOST_ROWS_PER_LAUNCH
) -> Iterator[tuple[np.ndarray, bool]]:
    """Cut `rows` into runs of queries, of about `step` rows. Yield their bounds, and whether a device can rank them.

    It can if each query is short, lies wholly in `rows`, and has all or none of its rows in `selection`.
    """
    start = rows.start
    while start < rows.stop:
        whole = queries.bounds(range(start, min(start + step, rows.stop)))
        bounds = whole.clip(rows.start, rows.stop)
        sizes, selected = np.diff(bounds), selection.mask(start, int(bounds[-1]))
        is_plain = (sizes == np.diff(whole)) & (sizes <= MOST_RANKED_ROWS)
        if not selected.all():
            is_plain &= np.add.reduceat(selected, bounds[:-1] - start, dtype=np.int64) % sizes == 0
        changes = (np.flatnonzero(np.diff(is_plain)) + 1).tolist()
        if len(changes) >= _MOST_RUNS:
            changes, is_plain[0] = [], False
        for first, stop in itertools.pairwise([0, *changes, len(sizes)]):
            yield bounds[first : stop + 1], bool(is_plain[first])
        start = int(bounds[-1])


def scores_on_host(rows: ScoredRows, line: range, row_ranges: dict[int, list[range]]) -> RangeValues:
    """Yield one `line` of the scores in `row_ranges`, which are listed by span."""
    for span, own in row_ranges.items():
        scores, first = rows.state["scores"].load(span, line), rows.plan.spans[span].start
        for part in itertools.chain.from_iterable(map(cut_rows, own)):
            yield part, rows.device.get(scores[:, part.start - first : part.stop - first])
