"""A Dataset that is some of another's rows, over the same store."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.arguments import raw_rows, read_names
from oocgbm.datasets.conditions import matching_rows, parse_condition
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.kept_columns import KeptNumbers
from oocgbm.datasets.row_choice import choose_indices, is_mask, parse_rows, stored_rows
from oocgbm.errors import InputError
from oocgbm.params import Params, canonical_names
from oocgbm.selection import RowRange, RowSelection
from oocgbm_storage import Store


class Subset(Dataset):
    """`choose` gives the rows, in the store's numbers. It is called once the parent's data is binned."""

    def __init__(
        self, parent: Dataset, choose: Callable[[], RowSelection], params: Mapping[str, Any] | None = None
    ) -> None:
        params = canonical_names(parent.params) | canonical_names(params or {})
        super().__init__(parent, params=params, free_raw_data=parent.free_raw_data)
        self._parent = parent
        self._choose: Callable[[], RowSelection] | None = choose
        self._rows: RowSelection = RowRange(0, 0)

    @classmethod
    def of_indices(cls, parent: Dataset, indices: Any, params: Mapping[str, Any] | None) -> "Subset":
        choice = choose_indices(indices, "used_indices")
        mask_length = len(indices) if is_mask(indices) else None
        row_numbers = Params.parse(canonical_names(parent.params) | canonical_names(params or {})).row_numbers

        def choose() -> RowSelection:
            rows = parent._input_rows()
            counted = rows.counted_as(rows.numbering_of(mask_length) or row_numbers, "subset's used_indices")
            return parent._rows_in_store().take(stored_rows(counted, choice(counted.count), "used_indices"))

        subset = cls(parent, choose, params)
        if parent._store is not None:
            subset._selection()  # a row out of range is an error now, where that costs no binning
        return subset

    @classmethod
    def of_text(cls, parent: Dataset, text: str, params: Params) -> "Subset":
        parent._open(params)
        is_validation = text == params.valid_rows
        rows = _named_rows(parent, text, "valid_rows" if is_validation else "rows", params)
        return (cls if is_validation else PassingSubset)(parent, lambda: rows)

    @property
    def used_indices(self) -> list[int]:
        return list(self._places_in_parent().tolist())

    def get_data(self) -> Any:
        """These rows of the parent's raw data."""
        parent, places = self._parent, self._places_in_parent()
        if isinstance(parent, Subset):
            return raw_rows(parent.get_data(), places, parent.num_data())
        rows = parent._input_rows()
        return raw_rows(parent.get_data(), rows.staying.gather(np.arange)[places], rows.count)

    def set_feature_name(self, feature_name: Any) -> Self:
        if (names := read_names(feature_name)) is not None and names != self.get_feature_name():
            raise InputError("a subset has the feature names of its parent: call set_feature_name on that")
        return self

    def set_reference(self, reference: Dataset) -> Self:
        self._constructed()  # so that the parent's edges are checked now
        return super().set_reference(reference)

    def add_features_from(self, other: Dataset) -> Self:
        raise InputError("a subset has the features of its parent: call add_features_from on that, or on a saved copy")

    def _open(self, params: Params, reference: Store | None = None) -> Store:
        self._parent._open(Params.parse(self.params).updated(params.settings), reference)
        self._selection()
        return self._constructed()

    def _open_to_predict(self, params: Params) -> Store:
        self._parent._open_to_predict(params)
        return self._constructed()

    def _constructed(self) -> Store:
        if self._parent._store is None:
            self._parent._open(Params.parse(self.params))
        store, earlier = self._parent._constructed(), self._store
        is_chosen_in_earlier = earlier is not store and self._choose is None
        if earlier and is_chosen_in_earlier and not InputRows.of(earlier).has_same_gaps(InputRows.of(store)):
            raise InputError("the parent of this subset was binned again and skipped other rows: make the subset anew")
        self._store, self._scratch = store, self._parent._scratch
        return store

    def _selection(self) -> RowSelection:
        if (choose := self._choose) is not None:
            self._constructed()
            rows = choose()
            self._fit_arrays(self._input_of(rows))
            self._rows, self._choose = rows, None
        return self._rows

    def _input_rows(self) -> InputRows:
        return self._input_of(self._selection())

    def _input_of(self, rows: RowSelection) -> InputRows:
        """A subset's rows are numbered afresh, so none of them was skipped."""
        return InputRows("the subset", rows.count, rows.count)

    def _undo_earlier_run(self, params: Params) -> None:
        self._parent._undo_earlier_run(Params.parse(self.params).updated(params.settings))

    def _has_column(self, name: str) -> bool:
        self._constructed()
        if name in self._dropped:
            return False
        return name in self._overrides or self._parent._has_column(name)

    def _column_reader(self, name: str, rows: RowSelection | None = None) -> Callable[[int, int], np.ndarray]:
        if name not in self._overrides:
            return self._parent._column_reader(name, rows or self._selection())
        return partial(self._selection().spread, super()._column_reader(name))

    def _whole_column(self, name: str) -> np.ndarray | None:
        self._selection()  # which checks the arrays that were set
        return super()._whole_column(name)

    def _count_edits(self) -> int:
        return self._edits + self._parent._count_edits()

    def _sources(self, name: str) -> list[Any]:
        return [*super()._sources(name), *self._parent._sources(name)]

    def _is_as_stored(self, name: str) -> bool:
        return super()._is_as_stored(name) and self._parent._is_as_stored(name)

    def _read_whole(self, name: str) -> np.ndarray:
        return self._selection().gather(self._column_reader(name))

    def _stored_query_sizes(self) -> np.ndarray:
        """What is left of the parent's queries."""
        sizes = self._parent.get_group()
        assert sizes is not None
        queries = np.cumsum(sizes).searchsorted(self._places_in_parent(), "right")
        return np.unique(queries, return_counts=True)[1]

    def _places_in_parent(self) -> np.ndarray:
        return self._selection().gather(partial(self._parent._rows_in_store().spread, np.arange))

    def _label_classes(self) -> list[str]:
        return self._parent._label_classes() if self._classes_of_array is None else self._classes_of_array

    def _kept_label(self) -> KeptNumbers | None:
        return None if "label" in self._overrides else self._parent._kept_label()

    def _label_index(self) -> int:
        return self._parent._label_index()

    def _ignored_features(self) -> np.ndarray:
        return self._parent._ignored_features()

    def _inherited_settings(self) -> dict[str, Any]:
        return self._parent._inherited_settings() | super()._inherited_settings()


class PassingSubset(Subset):
    """Made anew for each run, so it keeps its tiles with `keeper`, where the next run finds them."""

    def __init__(self, parent: Dataset, choose: Callable[[], RowSelection], keeper: Dataset | None = None) -> None:
        super().__init__(parent, choose)
        self._keeper = parent if keeper is None else keeper

    @property
    def _cache(self) -> Any:
        return self._keeper._cache

    @_cache.setter
    def _cache(self, cache: Any) -> None:
        if cache is not None:
            self._keeper._cache = cache

    def _input_of(self, rows: RowSelection) -> InputRows:
        """With all of the parent's rows, it stands in for the parent."""
        return self._parent._input_rows() if rows.count == self._parent._count_rows() else super()._input_of(rows)


def _named_rows(data: Dataset, text: str, parameter: str, params: Params) -> RowSelection:
    """Row numbers count the rows of the input, or those of `data` if it is a subset."""
    subject = f"{parameter}={text}"
    if (condition := parse_condition(text)) is None:
        counted = data._input_rows().counted_as(params.row_numbers or "input", subject)
        return data._rows_in_store().take(
            stored_rows(counted, parse_rows(text, counted.count, subject, params), subject)
        )
    if not (rows := matching_rows(data, condition, subject, params.missing_values)).count:
        raise InputError(f"{subject} selects no rows")
    return rows
