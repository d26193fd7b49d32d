"""Divides a list of cells, such as a sparse matrix gives, into the entries of sparse features and columns of others."""

from collections.abc import Iterator

import numpy as np

from oocgbm_storage.bin_files import BinFiles

# The features, rows and bins of some cells.
Cells = tuple[np.ndarray, np.ndarray, np.ndarray]

_FOREIGN = np.iinfo(np.int32).min
_BIN_BITS = 16


class ListedCells:
    """Divides lists of the cells of `features` (None for all), in which `unlisted` gives the bins of the other cells.

    The list holds all entries of `sparse_features`, whose unlisted bin is their omitted one. The other features are
    *filled*: their columns are made whole. The time for a list follows its length and the filled cells.
    """

    def __init__(self, files: BinFiles, features: np.ndarray | None, unlisted: np.ndarray | None) -> None:
        self.unlisted = unlisted
        features = np.flatnonzero(files.is_held) if features is None else features
        omitted = files.omitted_bin[features]
        blanks = np.maximum(omitted, 0) if unlisted is None else unlisted[features]
        is_filled = blanks != omitted
        self.sparse_features, self._filled = features[~is_filled], features[is_filled]
        is_wide = files.bits[self._filled].max(initial=0) > 8
        self._blanks = blanks[is_filled].astype(np.uint16 if is_wide else np.uint8)
        # A filled feature's code is its place in `_filled`, and a sparse one's is ~omitted_bin. The table starts and
        # ends with a foreign feature.
        self._origin = int(features[0]) - 1 if len(features) else 0
        self._codes = np.full(int(features.max(initial=0)) - self._origin + 2, _FOREIGN, np.int32)
        self._codes[features - self._origin] = np.where(is_filled, np.cumsum(is_filled) - 1, ~omitted)

    def divide(self, features: np.ndarray, rows: np.ndarray, bins: np.ndarray) -> tuple[Cells, Cells]:
        """Return the entries among these cells, and the cells of filled features in the form that `fill` takes."""
        codes = self._codes.take(features - np.int64(self._origin), mode="clip")
        if len(codes) and codes.min() == _FOREIGN:
            raise ValueError(f"an entry has feature {features[codes.argmin()]}, which is not being written")
        filled = np.flatnonzero(codes >= 0)
        listed = np.flatnonzero((codes < 0) & (~codes != bins))
        entries = (
            (features, rows, bins) if len(listed) == len(codes) else (features[listed], rows[listed], bins[listed])
        )
        others = codes[filled], rows[filled], bins[filled]
        for at in np.flatnonzero(others[2] > np.iinfo(self._blanks.dtype).max)[:1]:
            raise ValueError(f"feature {self._filled[others[0][at]]} has no bin {others[2][at]}")
        return entries, others

    def fill(
        self, row_count: int, places: np.ndarray, rows: np.ndarray, bins: np.ndarray, most_bytes: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the filled features with their bins [features, rows], as many at a time as fit `most_bytes`."""
        cells = places.astype(np.int64) * row_count + rows
        step = max(most_bytes // (row_count * self._blanks.itemsize), 1)
        firsts = np.arange(0, len(self._filled), step)
        bounds = [0, len(cells)]
        if len(firsts) > 1:
            keys = cells << _BIN_BITS | bins
            keys.sort()
            cells, bins = keys >> _BIN_BITS, keys.astype(np.uint16)
            bounds = [*cells.searchsorted(firsts * row_count), len(cells)]
        for first, low, high in zip(firsts.tolist(), bounds, bounds[1:], strict=False):
            columns = np.repeat(self._blanks[first : first + step, None], row_count, axis=1)
            columns.reshape(-1)[cells[low:high] - first * row_count] = bins[low:high]
            yield self._filled[first : first + step], columns
