"""Turns survival times into the *outcomes* that training takes as labels; see `oocgbm_kernels.survival_records`."""

from functools import partial

import numpy as np

from oocgbm.errors import InputError, ParameterError
from oocgbm.runtime.resources import format_bytes
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import ColumnReader, Targets

# The tables of the loss and the metrics take this much for each rank, and each model keeps its events' weights.
DEVICE_BYTES_PER_RANK, _HOST_BYTES_PER_RANK, _MODEL_BYTES_PER_RANK = 16, 64, 24
# Up to this size the planner refuses a small budget, since it can name the least that would do.
_LEFT_TO_THE_PLAN = 16 << 20


def host_bytes_of_ranks(ranks: int, models: int = 1) -> int:
    return ranks * (_HOST_BYTES_PER_RANK + _MODEL_BYTES_PER_RANK * models)


def with_outcomes(targets: Targets, rows: RowSelection, memory: int) -> Targets:
    """Return `targets`, whose labels are times with a minus sign if censored, with outcomes ranked among `rows`."""
    times, unmerged = np.empty(0), []
    for part, selected in targets.row_ranges(rows):
        labels = targets.labels(part.start, part.stop)
        unmerged.append(np.unique(labels[selected & ~np.signbit(labels)]))
        if sum(map(len, unmerged)) > len(times):
            times, unmerged = np.unique(np.concatenate([times, *unmerged])), []
        if (needed := host_bytes_of_ranks(len(times))) > max(memory, _LEFT_TO_THE_PLAN):
            raise ParameterError(
                f"host_memory is {format_bytes(memory)}, but {targets.name} has events at {len(times):,} or more "
                f"distinct times, which take {format_bytes(needed)}; round the times, or raise host_memory"
            )
    times = np.unique(np.concatenate([times, *unmerged]))
    return targets._replace(labels=partial(_read_outcomes, targets.labels, times), ranks=len(times) + 1)


def check_some_event(targets: Targets, rows: RowSelection, subject: str) -> None:
    """Refuse `rows` if all that have weight are censored. `subject` names them, as "the training rows" does."""
    for piece in targets.row_ranges(rows):
        outcomes, weights = targets.read(*piece)
        if ((outcomes % 2 == 0) & (True if weights is None else weights > 0)).any():
            return
    raise InputError(f"{targets.name}: {subject} have no event, so no row can be compared with another")


def _read_outcomes(read: ColumnReader, times: np.ndarray, start: int, stop: int) -> np.ndarray:
    labels = read(start, stop)
    return 2.0 * times.searchsorted(np.abs(labels), "right") + np.signbit(labels)
