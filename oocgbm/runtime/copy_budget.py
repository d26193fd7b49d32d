"""The memory, threads and progress bar of a step that copies bins from one store to another."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import format_bytes, host_budget, thread_count
from oocgbm_storage import FeatureTable
from oocgbm_storage.copying import Effort

# Beside its tables, a copy holds each feature's numbers, counts and places. A little of that counts as Python's own.
_HELD_BYTES_PER_FEATURE, _UNCOUNTED_BYTES = 120, 32_000_000
# In less room, the entries of a wide table are merged in so many small steps that the copy takes far longer.
_LEAST_WORKING_BYTES, _LEAST_WORKING_BYTES_PER_FEATURE = 8_000_000, 64
# Beyond this, more memory makes no copy faster.
_MOST_WORKING_BYTES = 2 << 30


@contextlib.contextmanager
def copying_step(description: str, rows: int, tables: Sequence[FeatureTable], params: Params) -> Iterator[Effort]:
    """Show the progress of copying `rows` rows, and yield what the copy may use beside the feature `tables`."""
    held, least_working = _needs(tables)
    working = min(max(host_budget(params) - held, least_working), _MOST_WORKING_BYTES)
    with task(description, rows, "rows") as bar:
        yield Effort(working, thread_count(params), bar.advance)


def check_copy_fits(tables: Sequence[FeatureTable], params: Params) -> None:
    """Raise ParameterError if `host_memory` cannot hold the feature `tables` and a copy's buffers."""
    if (memory := host_budget(params)) < (least := sum(_needs(tables))):
        raise ParameterError(
            f"host_memory is {format_bytes(memory)}, too little to copy a store of {len(tables[0]):,} features; "
            f"the least that would do is host_memory={math.ceil(least / 1e6)}MB"
        )


def _needs(tables: Sequence[FeatureTable]) -> tuple[int, int]:
    """Return the bytes that a copy holds throughout for the feature `tables`, and the least that it needs to work."""
    features = max(map(len, tables))
    held = sum(table.nbytes for table in tables) + features * _HELD_BYTES_PER_FEATURE
    return max(held - _UNCOUNTED_BYTES, 0), max(features * _LEAST_WORKING_BYTES_PER_FEATURE, _LEAST_WORKING_BYTES)
