"""What a run sees of a Dataset: its store, opened or binned when first needed, and the columns of its rows."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.arguments import (
    column_names,
    fitted_array,
    read_array,
    read_text_label,
    scores_by_row,
)
from oocgbm.datasets.frame_columns import FrameColumns
from oocgbm.datasets.kept_columns import KeptNumbers
from oocgbm.datasets.label_column import is_idle
from oocgbm.datasets.store_columns import ColumnChoice, StoreColumns
from oocgbm.datasets.stores import bin_on_the_way, store_conflict, with_bins_of
from oocgbm.errors import ParameterError
from oocgbm.files.locations import names_a_store, open_store
from oocgbm.params import Params
from oocgbm.runtime import progress
from oocgbm.runtime.watchdog import watching
from oocgbm.selection import RowRange, RowSelection
from oocgbm_storage import Store
from oocgbm_storage.scratch_stores import Lease

# Kept outside the Datasets, which a lock would make impossible to copy.
_OPENING_LOCKS: "weakref.WeakKeyDictionary[DatasetBase, threading.Lock]" = weakref.WeakKeyDictionary()
# The whole columns that were asked for, each with its `_sources`. Kept outside too, so that no pickle carries them.
_WHOLE_COLUMNS: "weakref.WeakKeyDictionary[DatasetBase, dict[str, tuple[list[Any], np.ndarray]]]" = (
    weakref.WeakKeyDictionary()
)
# Runs on one Dataset are often compared with and without these, so those of one run must not pass to the next.
_CHOICES_OF_A_RUN = ("ignore_column", "weight_column", "init_score_column", "categorical_feature")


class DatasetBase:
    """The row columns are "label", "weight", "init_score" and "query_sizes"."""

    # These have their defaults in the class, since a pickle may lack them.
    _binned_choices: Mapping[str, str] = {}  # those of `_CHOICES_OF_A_RUN` that a run, not the Dataset, binned with
    _idle_label_column: str | None = None  # a value of the parameter that has no effect, as the labels came apart
    _is_joined = False  # whether `add_features_from` made the store, which `data` alone cannot make again

    def __init__(self, data: Any, reference: Any, params: Mapping[str, Any] | None, free_raw_data: bool) -> None:
        self.data = data
        self.reference = reference
        self.params = dict(params or {})
        self.free_raw_data = free_raw_data
        self._declared: Any = "auto"  # the argument `categorical_feature`
        self._frame: FrameColumns | None = None
        self._feature_names: list[str] | None = None
        self._renamed_columns: list[str] = []  # the data's own names, where `_feature_names` replace them
        self._store: Store | None = None
        self._scratch: Lease | None = None
        self._choice = ColumnChoice()
        self._overrides: dict[str, np.ndarray] = {}
        # Those that went into the store. They count the rows of `data`, of which binning may have skipped some.
        self._binned_arrays: dict[str, np.ndarray] = {}
        self._classes_of_array: list[str] | None = None  # None unless the labels came as an array
        self._dropped: set[str] = set()
        self._edits = 0
        # Owned by the trainer, which keeps its tiles here so that the next run starts warm.
        self._cache: Any = None

    def _open(self, params: Params, reference: Store | None = None) -> Store:
        """The store of these rows, checked against the run's parameters. `reference` is the training store."""
        if reference is None and self.reference is not None:
            reference = self.reference._open(params)
        own = self._own_params().updated(params.settings)
        training = reference
        if reference is None and own.reference is not None:
            reference = open_store(own.reference, own)
        # A second thread's binning would remove the store that the first is training on.
        with _OPENING_LOCKS.setdefault(self, threading.Lock()), progress.verbosity(own.verbosity):
            if self._store is None:
                self._frame = FrameColumns.of(self.data)
                if "label" in self._overrides and is_idle(
                    own.label_column, self.data, self._overrides["label"], reference
                ):
                    self._idle_label_column = own.label_column
            if own.label_column == self._idle_label_column:
                own = own.updated({"label_column": ""})
            if self._frame is not None and reference is None:
                argument = "" if self._declared == "auto" else self._own_params().categorical_feature
                own = self._frame.settle(own, self._declared, argument)
            earlier, store = self._store, self._open_or_bin(own, reference)
            if store is not earlier and self._scratch is not None and reference is None:
                self._binned_choices = self._choices_of_run(params, own)
            # A subset that validates its own parent's other rows must not undo the parent's `ignore_column`.
            self._choice = ColumnChoice.of(store, own, None if training is store else training)
        return store

    def _choices_of_run(self, run: Params, used: Params) -> dict[str, str]:
        own = self._own_params()
        values = {name: getattr(run, name) for name in _CHOICES_OF_A_RUN}
        return {
            name: value for name, value in values.items() if "" != value == getattr(used, name) != getattr(own, name)
        }

    def _undo_earlier_run(self, params: Params) -> None:
        """Has the data binned again, or refuses, if it was binned with a choice that this run does not make."""
        if self._store is None or not self._binned_choices:
            return
        own, columns = self._own_params().updated(params.settings), StoreColumns(self._store)
        for name in [name for name, value in self._binned_choices.items() if not columns.repeats(own, name, value)][:1]:
            if not self._can_bin_again():
                raise ParameterError(
                    f"an earlier run binned this Dataset with {name}={self._binned_choices[name]}, which cannot be "
                    "undone: give that again, or make a new Dataset; one with free_raw_data=False can be binned again"
                )
            self._store, self._binned_choices = None, {}

    def _can_bin_again(self) -> bool:
        return self._scratch is not None and self.data is not None and not self._is_joined

    def _open_to_predict(self, params: Params) -> Store:
        """What the model was trained with, such as its label, matters only to data that has yet to be binned."""
        reaching = {name: params.settings.get(name) for name in ("storage_options", "cache_dir", "cache_size")}
        if self._store is None and names_a_store(self.data, self._own_params().updated(reaching)):
            return self._open(Params.parse(reaching))
        return self._store or self._open(params)

    def _open_or_bin(self, params: Params, reference: Store | None) -> Store:
        if self._store is not None or names_a_store(self.data, params):
            store, is_own = self._store or open_store(self.data, params), self._scratch is not None
            can_bin = self._can_bin_again()
            if reference is not None and not is_own and (renumbered := with_bins_of(reference, store, params)):
                store, self._cache = renumbered, None
            names = None if is_own else self._feature_names
            conflict = store_conflict(store, params, reference, names, is_own=is_own, can_bin_again=can_bin)
            if conflict is None:
                if self._store is None:
                    self._fit_arrays(InputRows.of(store))
                self._store = store
                return store
            if not can_bin:
                raise conflict
        arrays = self._binned_arrays | self._overrides
        with watching(params):
            self._store, self._scratch = bin_on_the_way(self.data, params, reference, self._names_to_bin(), arrays)
        self._cache, self._overrides, self._binned_arrays = None, {}, arrays
        if self.free_raw_data:
            self.data, self._binned_arrays = None, {}
        return self._store

    def _names_to_bin(self) -> list[str] | None:
        """Columns that the reference has renamed get the same names here."""
        names = column_names(self.data)
        if self._feature_names is None and self.reference is not None and names == self.reference._renamed_columns:
            return self.reference._feature_names if names else None
        return self._feature_names

    def _move_into(self, store: Store, lease: Lease) -> None:
        """`store` is a copy of this Dataset's, with the row columns as they are now."""
        self._store, self._scratch, self._cache = store, lease, None
        self._choice = ColumnChoice(self._choice.label_index, ignored=self._choice.ignored)

    def _selection(self) -> RowSelection | None:
        """Which of the store's rows these are; None for all."""
        return None

    def _rows_in_store(self) -> RowSelection:
        """As `_selection`, also where they are all of them."""
        return self._selection() or RowRange(0, self._constructed().rows)

    def _count_rows(self) -> int:
        return self._rows_in_store().count

    def _input_rows(self) -> InputRows:
        """The rows that these were left of when they were binned."""
        return InputRows.of(self._constructed(), "the data" if self._scratch else None)

    def _fit_arrays(self, rows: InputRows) -> None:
        self._overrides = {name: fitted_array(name, values, rows) for name, values in self._overrides.items()}

    def _is_as_stored(self, name: str) -> bool:
        return not (name in self._overrides or name in self._dropped or name in self._choice.kept)

    def _has_column(self, name: str) -> bool:
        if name in self._dropped:
            return False
        return name in self._overrides or name in self._constructed().columns or name in self._choice.kept

    def _column_reader(self, name: str, rows: RowSelection | None = None) -> Callable[[int, int], np.ndarray]:
        """Reads rows [start, stop) of the store, selected or not, as the column is now, whatever is set later.

        A kept column is checked in `rows` alone, by default this Dataset's: the others need not have a label.
        """
        if name in self._overrides:
            values = self._overrides[name]
            if name == "init_score":
                values = scores_by_row(values, self._count_rows())
            return lambda start, stop: values[start:stop]
        store = self._constructed()
        if name in self._choice.kept:
            return self._choice.numbers(store, name).checked_reader(rows or RowRange(0, store.rows))
        return functools.partial(store.read_column, name)

    def _label_classes(self) -> list[str]:
        """The texts that were read as the labels 0, 1, ..., if any were."""
        if self._classes_of_array is not None:
            return self._classes_of_array
        return self._choice.label_classes(self._constructed())

    def _kept_label(self) -> KeptNumbers | None:
        """The kept column that serves as the label, if one does."""
        is_kept = "label" in self._choice.kept and "label" not in self._overrides
        return self._choice.numbers(self._constructed(), "label") if is_kept else None

    def _label_index(self) -> int:
        return self._choice.label_index

    def _ignored_features(self) -> np.ndarray:
        """The features that `ignore_column` leaves out, though the store has their bins."""
        return self._choice.ignored

    def _constructed(self) -> Store:
        return self._open(Params.parse()) if self._store is None else self._store

    def _whole_column(self, name: str) -> np.ndarray | None:
        """A new array. A custom objective or metric asks every round, so what had to be read is kept."""
        if name in self._overrides and (name != "init_score" or self._store is None):
            return self._overrides[name].copy()
        if not self._has_column(name):
            return None
        held, sources = _WHOLE_COLUMNS.setdefault(self, {}), self._sources(name)
        if name not in held or any(old is not new for old, new in zip(held[name][0], sources, strict=True)):
            held[name] = sources, self._stored_query_sizes() if name == "query_sizes" else self._read_whole(name)
        return held[name][1].copy()

    def _count_edits(self) -> int:
        """Grows whenever a row column is set."""
        return self._edits

    def _sources(self, name: str) -> list[Any]:
        """While these are the same objects, the column has the same values."""
        return [self._store, self._choice, self._overrides.get(name)]

    def _read_whole(self, name: str) -> np.ndarray:
        return self._column_reader(name)(0, self._count_rows())

    def _stored_query_sizes(self) -> np.ndarray:
        return self._constructed().read_column("query_sizes")

    def _own_params(self) -> Params:
        return Params.parse(self._inherited_settings())

    def _inherited_settings(self) -> dict[str, Any]:
        inherited = {} if self.reference is None else self.reference._inherited_settings()
        return inherited | dict(Params.parse(self.params).settings)

    def _override(self, name: str, values: Any) -> None:
        classes: list[str] = []
        if name == "label":
            known = None if self.reference is None else self.reference._classes_of_array or []
            values, classes = read_text_label(values, known)
        column = read_array(name, values)
        if self._store is not None:
            column = fitted_array(name, column, self._input_rows())
        self._overrides[name] = column
        if name == "label":
            self._classes_of_array = classes
        self._dropped.discard(name)
        self._edits += 1

    def _set_or_drop(self, name: str, values: Any) -> Self:
        if values is None:
            self._overrides.pop(name, None)
            self._binned_arrays.pop(name, None)
            self._dropped.add(name)
            self._edits += 1
        else:
            self._override(name, values)
        return self
