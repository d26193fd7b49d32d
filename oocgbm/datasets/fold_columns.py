"""Reads the folds of `cv` from a kept column: `fold_column` names each row's fold, and `fold_group` its group."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.dealing import OUTSIDE, deal_groups
from oocgbm.datasets.kept_columns import describe_kept
from oocgbm.datasets.store_columns import StoreColumns, parsed_column
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import ColumnReader


class IdColumn:
    """The kept column that `parameter` names, as the number of each row's value. Every row of `data` must have one."""

    def __init__(self, data: Dataset, params: Params, parameter: str) -> None:
        store, self._rows = data._constructed(), data._rows_in_store()
        if (name := StoreColumns(store).kept_name(params, parameter)) is None:
            raise ParameterError(
                f"{parameter}={getattr(params, parameter)} was given, but the data {describe_kept(store)}"
            )
        column = parsed_column(store, name, "group" if parameter == "fold_group" else "fold", params)
        self.subject, self._values, self._read = f"{parameter}={name}", column.names, column.checked_reader(self._rows)
        self._sizes, appearing = np.zeros(len(self._values), np.int64), []
        for numbers in self._rows.values(self.numbers):
            distinct, first_rows, counts = np.unique(numbers, return_index=True, return_counts=True)
            is_new = self._sizes[distinct] == 0
            appearing.append(distinct[is_new][first_rows[is_new].argsort()])
            self._sizes[distinct] += counts
        self._present = np.concatenate(appearing)

    def numbers(self, start: int, stop: int) -> np.ndarray:
        return self._read(start, stop).astype(np.int64)

    @property
    def values(self) -> Sequence[str]:
        """The values that the rows have, in the order of their first rows."""
        return self._values.take(self._present)

    def reader_of(self, folds: np.ndarray) -> ColumnReader:
        """Return a reader of each row's fold, or of `OUTSIDE`, given the fold of each of `values`."""
        by_number = np.full(len(self._values), OUTSIDE, np.int16)
        by_number[self._present] = folds
        return partial(_read_folds, self._read, by_number, self._rows)

    def dealt(self, nfold: int, seed: int | None) -> ColumnReader:
        """Deal the values to `nfold` folds of about equal rows, and return a reader of each row's fold."""
        if len(sizes := self._sizes[self._present]) < nfold:
            raise InputError(f"nfold={nfold} is more than the {len(sizes):,} groups of {self.subject}")
        if sizes.max() * nfold > 1.5 * self._rows.count:
            largest = quote(self.values[int(sizes.argmax())]), f"{sizes.max():,}", f"{self._rows.count:,}"
            log.warning("%s: the group %s has %s of the %s rows, so the folds are uneven", self.subject, *largest)
        return self.reader_of(deal_groups(sizes, nfold, seed))


def _read_folds(read: ColumnReader, by_number: np.ndarray, rows: RowSelection, start: int, stop: int) -> np.ndarray:
    return np.where(rows.mask(start, stop), by_number[read(start, stop).astype(np.int64)], OUTSIDE)
