"""A Dataset that is some of another's rows, over the same store."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from oocgbm import progress
from oocgbm.datasets.arguments import check_array, raw_rows, read_names
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.kept_columns import equals, kept_equals
from oocgbm.datasets.row_choice import Condition, choose_indices, parse_condition, parse_rows
from oocgbm.errors import InputError
from oocgbm.params import Params, canonical_names
from oocgbm.selection import RowRange, RowRule, RowSelection
from oocgbm.user_text import quote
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
        subset = cls(parent, lambda: parent._rows_in_store().take(choice(parent.num_data())), params)
        if parent._store is not None:
            subset._selection()  # a row out of range is an error now, where that costs no binning
        return subset

    @classmethod
    def of_text(cls, parent: Dataset, text: str, params: Params) -> "Subset":
        parent._open(params)
        is_validation = text == params.valid_rows
        rows = _named_rows(parent, text, "valid_rows" if is_validation else "rows", params)
        if is_validation:
            _warn_of_overlap(parent, rows, params)
        return (cls if is_validation else PassingSubset)(parent, lambda: rows)

    @property
    def used_indices(self) -> list[int]:
        return list(self._places_in_parent().tolist())

    def get_data(self) -> Any:
        """These rows of the parent's raw data."""
        return raw_rows(self._parent.get_data(), self._places_in_parent(), self._parent.num_data())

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
        self._store, self._scratch = self._parent._constructed(), self._parent._scratch
        return self._store

    def _selection(self) -> RowSelection:
        if (choose := self._choose) is not None:
            self._constructed()
            rows = choose()
            for name, values in self._overrides.items():
                check_array(name, values, rows.count)
            self._rows, self._choose = rows, None
        return self._rows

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


def _named_rows(data: Dataset, text: str, parameter: str, params: Params) -> RowSelection:
    """Row numbers count the rows of `data`, as those of `subset` do."""
    subject, store = f"{parameter}={text}", data._constructed()
    condition = parse_condition(text)
    if condition is None:
        return data._rows_in_store().take(parse_rows(text, data.num_data(), subject, params))
    matches = _matcher(data, condition, subject)
    rows = RowRule(lambda start, stop: matches(start, stop) != condition.is_negated, 0, store.rows).compact()
    if (own := data._selection()) is not None:
        rows &= own
    if not rows.count:
        raise InputError(f"{subject} selects no rows")
    return rows


def _matcher(data: Dataset, condition: Condition, subject: str) -> Callable[[int, int], np.ndarray]:
    store, name = data._constructed(), condition.column
    if name in store.kept_names:
        return kept_equals(store, name, condition.value)
    roles = {role: role for role in ("label", "weight") if data._has_column(role)}
    if "label" in store.columns and "label_name" in store.binning:
        roles.setdefault(store.binning["label_name"], "stored")
    if name not in roles:
        found = "is a feature, which is binned" if name in store.features.names else "is not a column of the data"
        choices = ", ".join([*roles, *store.kept_names][:20]) or "number only"
        raise InputError(f"{subject}: {quote(name)} {found}; rows can be chosen by {choices} (see keep_columns)")
    if roles[name] == "stored":
        return equals(partial(store.read_column, "label"), condition.value, store.binning.get("label_classes", []))
    return equals(data._column_reader(name), condition.value, data._label_classes() if name == "label" else [])


def _warn_of_overlap(data: Dataset, validation: RowSelection, params: Params) -> None:
    shared = validation if params.rows is None else validation & _named_rows(data, params.rows, "rows", params)
    if shared.count:
        with progress.verbosity(params.verbosity):
            progress.log.warning(
                "%s of valid_rows=%s are trained on too, so its metrics will flatter the model; rows= leaves them out",
                "all" if shared.count == validation.count else f"{shared.count:,}",
                params.valid_rows,
            )
