"""The private state of a subset: its rows, and the store and row columns that it takes from its parent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.kept_columns import KeptNumbers
from oocgbm.datasets.store_columns import ColumnChoice
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import ColumnReader
from oocgbm_storage import Store


class SubsetBase(DatasetBase):
    """The private half of `Subset`. `_choose` returns the rows, and is None once they are in `_rows`."""

    _parent: DatasetBase
    _choose: Callable[[], RowSelection] | None
    _rows: RowSelection

    def _open(self, params: Params, reference: Store | None = None) -> Store:
        self._parent._open(Params.parse(self.params).updated(params.settings), reference)
        self._rows_in_store()
        return self._constructed()

    def _open_to_predict(self, params: Params) -> Store:
        self._parent._open_to_predict(params)
        return self._constructed()

    def _constructed(self) -> Store:
        if self._parent._store is None:
            self._parent._open(Params.parse(self.params))
        store, earlier = self._parent._constructed(), self._store
        rows_predate_store = earlier is not store and self._choose is None
        if earlier and rows_predate_store and not InputRows.of(earlier).has_same_gaps(InputRows.of(store)):
            raise InputError("the parent of this subset was binned again and skipped other rows: make the subset anew")
        self._store, self._scratch, self._given = store, self._parent._scratch, {}
        return store

    def _rows_in_store(self) -> RowSelection:
        if (choose := self._choose) is not None:
            self._constructed()
            rows = choose()
            self._fit_arrays(self._input_of(rows))
            self._rows, self._choose = rows, None
        return self._rows

    def _input_rows(self) -> InputRows:
        return self._input_of(self._rows_in_store())

    def _input_of(self, rows: RowSelection) -> InputRows:
        """Return how users number the rows of a subset made of `rows`: from 0, with no gaps for skipped rows."""
        return InputRows("the subset", rows.count, rows.count)

    def _undo_earlier_run(self, params: Params) -> None:
        self._parent._undo_earlier_run(Params.parse(self.params).updated(params.settings))

    def _has_column(self, name: str) -> bool:
        self._constructed()
        if name in self._dropped:
            return False
        return name in self._overrides or self._parent._has_column(name)

    def _column_reader(self, name: str, rows: RowSelection | None = None) -> ColumnReader:
        if name not in self._overrides:
            return self._parent._column_reader(name, rows or self._rows_in_store())
        return partial(self._rows_in_store().spread, super()._column_reader(name))

    def _whole_column(self, name: str) -> np.ndarray | None:
        self._rows_in_store()  # Choosing the rows also checks the arrays that were set.
        return super()._whole_column(name)

    def _count_edits(self) -> int:
        return self._edits + self._parent._count_edits()

    def _is_as_stored(self, name: str) -> bool:
        return super()._is_as_stored(name) and self._parent._is_as_stored(name)

    def _read_whole(self, name: str) -> np.ndarray:
        """Return this subset's values of the column `name`, such as "label". Queries with no row in it are dropped."""
        rows = self._rows_in_store()
        if name == "query_sizes" and (sizes := self._parent._whole_column("query_sizes")) is not None:
            return self._parent._rows_in_store().positions_of(rows).count_in_runs(sizes)
        return rows.gather(self._column_reader(name))

    def _places_in_parent(self) -> np.ndarray:
        return self._rows_in_store().gather(partial(self._parent._rows_in_store().spread, np.arange))

    def _label_classes(self) -> list[str]:
        return self._parent._label_classes() if self._classes_of_array is None else self._classes_of_array

    def _kept_label(self) -> KeptNumbers | None:
        return None if "label" in self._overrides else self._parent._kept_label()

    def _column_choice(self) -> ColumnChoice:
        return self._parent._column_choice()

    def _inherited_settings(self) -> dict[str, Any]:
        return self._parent._inherited_settings() | super()._inherited_settings()
