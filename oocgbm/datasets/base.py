"""The private state of a Dataset: its store, opened or binned when first needed, and its labels, weights and so on."""

import functools
import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.arguments import (
    as_in_lightgbm,
    column_names,
    fitted_array,
    read_array,
    read_text_label,
    scores_by_row,
)
from oocgbm.datasets.frame_columns import FrameColumns
from oocgbm.datasets.kept_columns import KeptNumbers
from oocgbm.datasets.label_column import is_idle
from oocgbm.datasets.old_pickles import register_moved_classes
from oocgbm.datasets.store_columns import ColumnChoice, StoreColumns
from oocgbm.datasets.stores import bin_on_the_way, check_given_store, data_parameters, store_conflict, with_bins_of
from oocgbm.errors import ParameterError
from oocgbm.files.locations import names_a_store, open_store
from oocgbm.files.name_files import recorded_value
from oocgbm.params import Params
from oocgbm.params.recorded import show_setting
from oocgbm.runtime import progress
from oocgbm.runtime.watchdog import watching
from oocgbm.selection import RowRange, RowSelection
from oocgbm.training_data.targets import ColumnReader
from oocgbm_storage import Store
from oocgbm_storage.scratch_stores import Lease

# Users compare runs on one Dataset with and without these parameters, so one run's values must not reach the next.
_CHOICES_OF_A_RUN = ("ignore_column", "use_columns", "weight_column", "init_score_column", "categorical_feature")

register_moved_classes()


class DatasetBase:
    """The private half of `Dataset`. A *row column* has a value for each row or query, and no bins.

    These are "label", "weight", "init_score", "position" and "query_sizes". Each comes from an array that the user set,
    else from a kept column (`keep_columns`) that the run's parameter for it names, else from the store's own column.
    """

    # These attributes have their defaults in the class, since an older pickle lacks them.
    _binned_choices: Mapping[str, str] = {}  # the `_CHOICES_OF_A_RUN` that binning took from a run
    _binned_params: Mapping[str, Any] = {}  # what `get_params` adds to the Dataset's own, once it is binned
    _given: Mapping[str, Any] = {}  # the user's own objects for the row columns, until the store is open
    _idle_label_column: str | None = None  # a `label_column` to ignore, since the labels came as an array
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
        self._scratch: Lease | None = None  # None unless this Dataset made the store
        self._choice = ColumnChoice()
        self._overrides: dict[str, np.ndarray] = {}  # the arrays that replace the store's row columns
        # The arrays that were binned with `data`. They have a value for each of its rows, even a skipped one.
        self._binned_arrays: dict[str, np.ndarray] = {}
        self._classes_of_array: list[str] | None = None  # None unless the labels came as an array
        self._dropped: set[str] = set()  # the row columns that were set to None
        self._edits = 0
        self._clear_local_state()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_cache", "_whole_columns", "_opening")) | {"_given": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._clear_local_state()

    def _clear_local_state(self) -> None:
        """Reset the caches and the lock, which are left out when a Dataset is copied or pickled."""
        self._cache: Any = None  # The trainer leaves its cached bins here, for the next run.
        self._whole_columns: dict[str, tuple[object, np.ndarray]] = {}  # by name: the state when read, and values
        self._opening = threading.Lock()

    def _open(self, params: Params, reference: Store | None = None) -> Store:
        """Open or bin the store, and check it against a run's `params`. `reference` is the training data's store."""
        if reference is None and self.reference is not None:
            reference = self.reference._open(params)
        params, run_params = self._own_params().updated(params.settings), params
        training = reference
        if reference is None and params.reference is not None:
            reference = open_store(params.reference, params)
        # A second thread's binning would remove the store that the first is training on.
        with self._opening, progress.verbosity(params.verbosity):
            if self._store is None:
                self._frame = FrameColumns.of(self.data)
                labels = self._overrides.get("label")
                if labels is not None and is_idle(params.label_column, self.data, labels, reference):
                    self._idle_label_column = params.label_column
            if params.label_column == self._idle_label_column:
                params = params.updated({"label_column": ""})
            if self._frame is not None and reference is None:
                argument = "" if self._declared == "auto" else self._own_params().categorical_feature
                params = self._frame.settle(params, self._declared, argument)
            earlier, store = self._store, self._open_or_bin(params, reference)
            if store is not earlier and self._scratch is not None and reference is None:
                self._binned_choices = self._choices_of_run(run_params, params)
                self._binned_params = data_parameters(run_params.settings) | self._categorical_column(params)
            self._given = {}
            # A validation subset of the training Dataset opens that Dataset too, and must not undo its `ignore_column`.
            self._choice = ColumnChoice.of(store, params, None if training is store else training)
        return store

    def _categorical_column(self, used: Params) -> dict[str, Any]:
        """Return the entry by which LightGBM's `get_params` shows the columns that the argument or the frame chose."""
        if not used.categorical_feature or (self._declared == "auto" and not (self._frame and self._frame.unordered)):
            return {}
        words = used.categorical_feature.split(",")
        is_numbered = all(map(str.isdecimal, words))
        return {"categorical_column": sorted(map(int, words)) if is_numbered else used.categorical_feature}

    def _choices_of_run(self, run: Params, used: Params) -> dict[str, str]:
        """Return the settings, such as `ignore_column`, that binning took from a run and not from the Dataset itself.

        `run` holds the run's parameters, and `used` those that binning used. Only `_CHOICES_OF_A_RUN` are compared.
        """
        own = self._own_params()
        given = {name: value for name in _CHOICES_OF_A_RUN if (value := getattr(run, name))}
        chosen = [name for name, value in given.items() if getattr(used, name) == value != getattr(own, name)]
        return {name: recorded_value(run, name) for name in chosen}

    def _undo_earlier_run(self, params: Params) -> None:
        """Drop the store if an earlier run binned it with a parameter, such as `ignore_column`, that `params` lack.

        The data is then binned again when it is opened. If it cannot be, raise ParameterError.
        """
        if self._store is None or not self._binned_choices:
            return
        params, columns = self._own_params().updated(params.settings), StoreColumns(self._store)
        for name, value in self._binned_choices.items():
            if columns.repeats(params, name, value):
                continue
            if not self._can_bin_again():
                raise ParameterError(
                    f"an earlier run binned this Dataset with {show_setting(name, value)}, which cannot be undone: "
                    "give that again, or make a new Dataset; one with free_raw_data=False can be binned again"
                )
            self._store, self._binned_choices = None, {}
            return

    def _can_bin_again(self) -> bool:
        return self._scratch is not None and self.data is not None and not self._is_joined

    def _open_to_predict(self, params: Params) -> Store:
        """Return the store for prediction. The model's `params` apply only to data that has yet to be binned."""
        access = {name: params.settings.get(name) for name in ("storage_options", "cache_dir", "cache_size")}
        if self._store is None and names_a_store(self.data, self._own_params().updated(access)):
            return self._open(Params.parse(access))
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
                    check_given_store(store, params, reference)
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
        """Return the user's feature names, else those that `reference` gave to the same column names, else None."""
        names = column_names(self.data)
        if self._feature_names is None and self.reference is not None and names == self.reference._renamed_columns:
            return self.reference._feature_names if names else None
        return self._feature_names

    def _move_into(self, store: Store, lease: Lease) -> None:
        """Switch to the temporary `store`, a copy with the current labels and weights. `lease` keeps it on disk."""
        self._store, self._scratch, self._cache = store, lease, None
        self._choice = ColumnChoice(self._choice.label_index, ignored=self._choice.ignored)

    def _rows_in_store(self) -> RowSelection:
        """Return the rows of the store that this Dataset holds."""
        return RowRange(0, self._constructed().rows)

    def _input_rows(self) -> InputRows:
        """Return which of the input's rows were stored and which binning skipped, to convert users' row numbers."""
        return InputRows.of(self._constructed(), "the data" if self._scratch else None)

    def _fit_arrays(self, rows: InputRows) -> None:
        self._overrides = {name: fitted_array(name, values, rows) for name, values in self._overrides.items()}

    def _is_as_stored(self, name: str) -> bool:
        return not (name in self._overrides or name in self._dropped or name in self._choice.kept)

    def _has_column(self, name: str) -> bool:
        if name in self._dropped:
            return False
        return name in self._overrides or name in self._constructed().columns or name in self._choice.kept

    def _column_reader(self, name: str, rows: RowSelection | None = None) -> ColumnReader:
        """Return a function that reads the column `name`, such as "label", from a start to a stop row of the store.

        Later setters do not change what it reads. If a kept column supplies the values, only `rows` (by default this
        Dataset's) are checked, since other rows need not have a label.
        """
        if name in self._overrides:
            values = self._overrides[name]
            if name == "init_score":
                values = scores_by_row(values, self._rows_in_store().count)
            return lambda start, stop: values[start:stop]
        store = self._constructed()
        if name in self._choice.kept:
            return self._choice.reader(store, name, rows or RowRange(0, store.rows))
        return functools.partial(store.read_column, name)

    def _label_classes(self) -> list[str]:
        """Return the texts that were read as the labels 0, 1, ..., or an empty list if the labels are numbers."""
        if self._classes_of_array is not None:
            return self._classes_of_array
        return self._choice.label_classes(self._constructed())

    def _kept_label(self) -> KeptNumbers | None:
        """Return the labels if they come from a kept column (`keep_columns`) that `label_column` names, else None."""
        is_kept = "label" in self._choice.kept and "label" not in self._overrides
        return self._choice.numbers(self._constructed(), "label") if is_kept else None

    def _column_choice(self) -> ColumnChoice:
        """Return the label, the weight and the ignored features that the latest run chose from the store."""
        return self._choice

    def _constructed(self) -> Store:
        """Return the store, opening or binning it first if that has not been done."""
        return self._open(Params.parse()) if self._store is None else self._store

    def _whole_column(self, name: str) -> np.ndarray | None:
        """Return the row column `name`, uncopied, or None if absent. It is cached, as custom objectives ask often."""
        if name in self._overrides and (name != "init_score" or self._store is None):
            return self._overrides[name]
        if not self._has_column(name):
            return None
        cached, state = self._whole_columns, (self._store, self._column_choice(), self._count_edits())
        if name not in cached or cached[name][0] != state:
            cached[name] = state, self._read_whole(name)
        return cached[name][1]

    def _shown_column(self, name: str) -> Any:
        """Return the row column `name` as LightGBM does: the user's own object until binning, and then an array."""
        if self._store is None and name in self._given:
            return self._given[name]
        return None if (values := self._whole_column(name)) is None else as_in_lightgbm(name, values)

    def _count_edits(self) -> int:
        return self._edits

    def _read_whole(self, name: str) -> np.ndarray:
        store = self._constructed()
        return store.read_column(name) if name == "query_sizes" else self._column_reader(name)(0, store.rows)

    def _own_params(self) -> Params:
        return Params.parse(self._inherited_settings())

    def _inherited_settings(self) -> dict[str, Any]:
        inherited = {} if self.reference is None else self.reference._inherited_settings()
        return inherited | dict(Params.parse(self.params).settings)

    def _set_or_drop(self, name: str, values: Any) -> Self:
        """Replace the column `name`, such as "label" or "weight", with `values`, or drop it if `values` is None."""
        given = {other: each for other, each in self._given.items() if other != name}
        if values is None:
            self._overrides.pop(name, None)
            self._binned_arrays.pop(name, None)
            self._dropped.add(name)
        else:
            given |= {name: values} if self._store is None else {}
            known = None if self.reference is None else self.reference._classes_of_array or []
            values, classes = read_text_label(values, known) if name == "label" else (values, self._classes_of_array)
            column = read_array(name, values)
            self._overrides[name] = column if self._store is None else fitted_array(name, column, self._input_rows())
            self._classes_of_array = classes
            self._dropped.discard(name)
        self._given, self._edits = given, self._edits + 1
        return self
