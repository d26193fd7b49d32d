"""Fits the arrays that a Dataset is given to its rows. Their length says whether they count the skipped rows too."""

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.arguments import check_array, scores_by_row
from oocgbm.errors import InputError


def fitted_array(name: str, values: np.ndarray, rows: InputRows) -> np.ndarray:
    """The labels, weights, initial scores or query sizes of the stored rows, checked."""
    if rows.has_gaps and name == "query_sizes":
        values = rows.staying.count_in_runs(values) if values.sum() == rows.count else values
    elif rows.has_gaps:
        is_flat_by_class = name == "init_score" and values.ndim == 1 and len(values) not in (0, rows.count, rows.stored)
        if is_flat_by_class and len(values) % rows.count == 0:
            if len(values) % rows.stored == 0:
                raise InputError(f"{rows.describe()}, so a flat init_score is ambiguous: give it as [rows, classes]")
            values = scores_by_row(values, rows.count)
        values = rows.without_skipped(values)
    check_array(name, values, rows.stored)
    return values
