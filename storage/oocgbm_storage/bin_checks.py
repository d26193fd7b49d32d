"""Refuses bins that would leave a store with gaps, overlaps or impossible values."""

import numpy as np

from oocgbm_storage.bin_files import BinFiles
from oocgbm_storage.features import MOST_BINS


class RowOrder:
    """Knows each feature's next row among a writer's `rows`. While all features keep step, that is one number."""

    def __init__(self, files: BinFiles, rows: range) -> None:
        self._files, self._stop = files, rows.stop
        self._count = len(files.bits if files.features is None else files.features)
        self._next_rows = np.array([rows.start])

    def advance(self, rows: range, features: np.ndarray | None) -> None:
        """Note that `features`, or all if None, get these `rows`. Raise ValueError unless those are their next."""
        if features is not None:
            self._check_features(features)
        if features is None or len(features) == self._count:
            is_ragged = len(self._next_rows) > 1
            expected = self._next_rows[self._files.is_held] if is_ragged else self._next_rows
            check_rows("bins", expected, rows, self._stop)
            self._next_rows = np.array([rows.stop])
            return
        if len(self._next_rows) == 1:
            self._next_rows = np.repeat(self._next_rows, len(self._files.bits))
        check_rows("bins", self._next_rows[features], rows, self._stop)
        self._next_rows[features] = rows.stop

    def _check_features(self, features: np.ndarray) -> None:
        if features.ndim != 1 or (features[1:] <= features[:-1]).any():
            raise ValueError("the features of bins must be ascending, without repeats")
        is_held = self._files.is_held
        is_foreign = (features < 0) | (features >= len(is_held)) | ~is_held.take(features, mode="clip")
        for feature in features[is_foreign][:1]:
            raise ValueError(f"feature {feature} is not among the {self._count} that are being written")


def check_rows(what: str, expected: np.ndarray, rows: range, stop: int) -> None:
    """Raise ValueError unless `rows` start at each of the `expected` rows, and end by the row `stop`."""
    for row in expected[expected != rows.start][:1]:
        raise ValueError(f"the rows of {what} must come in order: expected row {row}, not {rows.start}")
    if rows.stop > stop:
        raise ValueError(f"{rows.stop} rows of {what} do not fit in {stop}")


def check_bins(files: BinFiles, features: np.ndarray, bins: np.ndarray) -> None:
    """Raise ValueError unless each of `features` has the bins in its line of `bins` [features, rows]."""
    for extremes in (bins.max(axis=1), *([bins.min(axis=1)] if bins.dtype.kind == "i" else [])):
        for at in np.flatnonzero((extremes < 0) | (extremes >= files.num_bins[features]))[:1]:
            raise ValueError(f"feature {features[at]} has no bin {extremes[at]}")


def check_entries(rows: range, entry_features: np.ndarray, entry_rows: np.ndarray, entry_bins: np.ndarray) -> None:
    fields = entry_features, entry_rows, entry_bins
    if any(field.shape != (len(entry_rows),) or field.dtype.kind not in "iu" for field in fields):
        raise ValueError("the features, rows and bins of entries must be equally long vectors of integers")
    for what, field, stop in (("row", entry_rows, len(rows)), ("bin", entry_bins, MOST_BINS)):
        for extreme in (int(field.min()), int(field.max())) if len(field) else ():
            if not 0 <= extreme < stop:
                raise ValueError(f"an entry's {what} must be at least 0 and under {stop}, not {extreme}")
