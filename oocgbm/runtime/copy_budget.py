"""The memory, threads and progress bar of a step that copies bins from one store to another."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import format_bytes, host_budget, memory_of_features, thread_count
from oocgbm_storage import FeatureTable
from oocgbm_storage.copying import Effort

_LEAST_WORKING_BYTES = 8_000_000
# Beyond this, more memory makes no copy faster.
_MOST_WORKING_BYTES = 2 << 30


@contextlib.contextmanager
def copying_step(description: str, rows: int, tables: Sequence[FeatureTable], params: Params) -> Iterator[Effort]:
    """Show the progress of copying `rows` rows, and yield what the copy may use beside the feature `tables`."""
    working = min(max(host_budget(params) - memory_of_features(tables, 0), _LEAST_WORKING_BYTES), _MOST_WORKING_BYTES)
    with task(description, rows, "rows") as bar:
        yield Effort(working, thread_count(params), bar.advance)


def check_copy_fits(tables: Sequence[FeatureTable], params: Params) -> None:
    """Raise ParameterError if `host_memory` cannot hold the feature `tables` and a copy's buffers."""
    if (memory := host_budget(params)) < (least := memory_of_features(tables, 0) + _LEAST_WORKING_BYTES):
        raise ParameterError(
            f"host_memory is {format_bytes(memory)}, too little to copy a store of {len(tables[0]):,} features; "
            f"the least that would do is host_memory={math.ceil(least / 1e6)}MB"
        )
