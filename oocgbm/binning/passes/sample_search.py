"""Goes through the sample a few sorted features at a time, on several threads and within the budget."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.sample import Sample
from oocgbm.readers.table_memory import SEARCH_BYTES_PER_SAMPLE_ROW
from oocgbm.runtime.progress import task
from oocgbm_kernels.cpu.threads import count_parts, run_parts

Found = TypeVar("Found")

_MOST_PANEL_CELLS = 1 << 22


def search_sample(
    sample: Sample, rows: int, features: int, budget: Budget, search: Callable[[slice, np.ndarray], Found]
) -> Iterator[Found]:
    """`search` is given a run of the features that are read, and their sorted values as `[features, rows]`."""
    column_bytes = rows * SEARCH_BYTES_PER_SAMPLE_ROW
    threads = max(1, min(count_parts(budget.threads, features * rows), budget.searching // column_bytes))
    panel = max(1, min(budget.searching // threads // column_bytes, _MOST_PANEL_CELLS // rows, -(-features // threads)))

    def search_panel(firsts: range, part: int) -> Found:
        span = slice(firsts[part], min(firsts[part] + panel, features))
        ordered = np.empty((span.stop - span.start, rows), sample.dtype)
        sample.read_columns(span.start, ordered)
        ordered.sort(axis=1)
        return search(span, ordered)

    with task("Placing edges", features, "features") as bar:
        for first in range(0, features, panel * threads):
            firsts = range(first, min(first + panel * threads, features), panel)
            yield from run_parts(threads, len(firsts), functools.partial(search_panel, firsts))
            bar.advance(firsts.stop - first)
