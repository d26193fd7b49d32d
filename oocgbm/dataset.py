"""Training data: a store, or anything that can be binned into one on the way."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm import progress
from oocgbm.datasets.arguments import check_array, declared_columns, read_array, read_text_label, scores_by_row
from oocgbm.datasets.store_columns import ColumnChoice
from oocgbm.datasets.stores import bin_on_the_way, store_conflict
from oocgbm.errors import InputError
from oocgbm.ingest.source import quote
from oocgbm.locations import names_a_store, open_store
from oocgbm.params import Params, canonical_names
from oocgbm.selection import RowRange, RowSelection
from oocgbm.watchdog import watching
from oocgbm_storage import Store
from oocgbm_storage.scratch_stores import Lease

# Kept outside the Datasets, which a lock would make impossible to copy.
_OPENING_LOCKS: "weakref.WeakKeyDictionary[Dataset, threading.Lock]" = weakref.WeakKeyDictionary()


class Dataset:
    """Rows to train or validate on.

    `data` is the path of a store, or anything that `build_store` takes. All but a store are binned when first needed,
    into a temporary store under `scratch_dir` that lasts as long as the Dataset, or for files into `cache_dir`. Arrays
    given as `label`, `weight`, `group` and `init_score` replace the data's own. A validation set takes the bin edges of
    `reference`, or else of the data that it is trained beside.

    With `free_raw_data=False` the Dataset keeps `data`, and bins it again if the binning parameters change.
    """

    def __init__(
        self,
        data: Any,
        label: ArrayLike | None = None,
        reference: "Dataset | None" = None,
        weight: ArrayLike | None = None,
        group: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        feature_name: Sequence[str] | Literal["auto"] = "auto",
        categorical_feature: Sequence[str | int] | Literal["auto"] = "auto",
        params: Mapping[str, Any] | None = None,
        free_raw_data: bool = True,
    ) -> None:
        if data is None:
            raise InputError("Dataset needs data: a store, files, an array or a function that yields batches")
        if reference is not None and not isinstance(reference, Dataset):
            raise TypeError(f"reference must be a Dataset, not {type(reference).__name__}")
        if isinstance(feature_name, str) and feature_name != "auto":
            raise InputError(f"feature_name must be a list of names or 'auto', not {feature_name!r}")
        self.data = data
        self.reference = reference
        self.params = dict(params or {})
        self.free_raw_data = free_raw_data
        self._feature_names = None if isinstance(feature_name, str) else [str(name) for name in feature_name]
        self._store: Store | None = None
        self._scratch: Lease | None = None
        self._choice = ColumnChoice()
        self._overrides: dict[str, np.ndarray] = {}
        # Those that went into the store. They count the rows of `data`, of which binning may have skipped some.
        self._binned_arrays: dict[str, np.ndarray] = {}
        self._classes_of_array: list[str] | None = None  # None unless the labels came as an array
        self._dropped: set[str] = set()
        # Owned by the trainer, which keeps its tiles here so that the next run starts warm.
        self._cache: Any = None
        for name, values in (("label", label), ("weight", weight), ("query_sizes", group), ("init_score", init_score)):
            if values is not None:
                self._override(name, values)
        self.set_categorical_feature(categorical_feature)

    def construct(self) -> Self:
        """Open the store, or bin the data, now instead of when training starts."""
        self._constructed()
        return self

    def create_valid(
        self,
        data: Any,
        label: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        group: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """A validation set with this Dataset's bin edges."""
        return Dataset(data, label, self, weight, group, init_score, params=params, free_raw_data=self.free_raw_data)

    def subset(self, used_indices: ArrayLike | range | slice, params: Mapping[str, Any] | None = None) -> "Dataset":
        """Some of these rows, in their order here: row numbers, a boolean mask, a range or a slice. No bins are copied.

        It follows this Dataset's labels and weights until it is given its own.
        """
        from oocgbm.datasets.subset import Subset

        return Subset.of_indices(self, used_indices, params)

    def num_data(self) -> int:
        selection = self._selection()
        return self._constructed().rows if selection is None else selection.count

    def num_feature(self) -> int:
        return len(self._constructed().features)

    def get_feature_name(self) -> list[str]:
        return list(self._constructed().features.names)

    def get_label(self) -> np.ndarray | None:
        """All the labels, in memory, or None if there are none."""
        return self._whole_column("label")

    def get_weight(self) -> np.ndarray | None:
        """All the weights, in memory, or None if the rows are not weighted."""
        return self._whole_column("weight")

    def get_init_score(self) -> np.ndarray | None:
        """The scores that training starts from: [rows], or [rows, classes]. None if there are none."""
        scores = self._whole_column("init_score")
        return scores if scores is None or scores.shape[1] > 1 else scores[:, 0]

    def get_group(self) -> np.ndarray | None:
        """The number of rows in each query, or None if there are no queries."""
        if "query_sizes" in self._overrides:
            return self._overrides["query_sizes"].copy()
        return self._stored_query_sizes() if self._has_column("query_sizes") else None

    def set_label(self, label: ArrayLike) -> Self:
        """Use these labels from now on. The store is not changed."""
        self._override("label", label)
        return self

    def set_weight(self, weight: ArrayLike | None) -> Self:
        """Use these weights from now on, or none at all. The store is not changed."""
        return self._set_or_drop("weight", weight)

    def set_init_score(self, init_score: ArrayLike | None) -> Self:
        """Start from these scores, or from none: [rows], [rows, classes], or flat with one class after another."""
        return self._set_or_drop("init_score", init_score)

    def set_group(self, group: ArrayLike | None) -> Self:
        """Use queries of these sizes from now on, or none at all."""
        return self._set_or_drop("query_sizes", group)

    def set_categorical_feature(self, categorical_feature: Sequence[str | int] | Literal["auto"]) -> Self:
        """Declare columns of numbers to be categories, by name or number. Columns of text always are."""
        if not (isinstance(categorical_feature, str) and categorical_feature == "auto"):
            declared = declared_columns(categorical_feature, self._feature_names, self.data)
            self.params = canonical_names(self.params) | {"categorical_feature": declared}
        return self

    def _open(self, params: Params, reference: Store | None = None) -> Store:
        """The store of these rows, checked against the run's parameters. `reference` is the training store."""
        if reference is None and self.reference is not None:
            reference = self.reference._open(params)
        own = Params.parse(self._inherited_settings()).updated(params.settings)
        training = reference
        if reference is None and own.reference is not None:
            reference = open_store(own.reference, own)
        # A second thread's binning would remove the store that the first is training on.
        with _OPENING_LOCKS.setdefault(self, threading.Lock()), progress.verbosity(own.verbosity):
            store = self._open_or_bin(own, reference)
            self._choice = ColumnChoice.of(store, own, training)
        return store

    def _open_to_predict(self, params: Params) -> Store:
        """What the model was trained with, such as its label, matters only to data that has yet to be binned."""
        reaching = {name: params.settings.get(name) for name in ("storage_options", "cache_dir", "cache_size")}
        if self._store is None and names_a_store(self.data, Params.parse(self._inherited_settings()).updated(reaching)):
            return self._open(Params.parse(reaching))
        return self._store or self._open(params)

    def _open_or_bin(self, params: Params, reference: Store | None) -> Store:
        if self._store is not None or names_a_store(self.data, params):
            store, is_own = self._store or open_store(self.data, params), self._scratch is not None
            can_bin = is_own and self.data is not None
            names = None if is_own else self._feature_names
            conflict = store_conflict(store, params, reference, names, is_own=is_own, can_bin_again=can_bin)
            if conflict is None:
                if self._store is None:
                    for name, values in self._overrides.items():
                        check_array(name, values, store.rows)
                self._store = store
                return store
            if not can_bin:
                raise conflict
        arrays = self._binned_arrays | self._overrides
        with watching(params):
            self._store, self._scratch = bin_on_the_way(self.data, params, reference, self._feature_names, arrays)
        self._cache, self._overrides, self._binned_arrays = None, {}, arrays
        if self.free_raw_data:
            self.data, self._binned_arrays = None, {}
        return self._store

    def _selection(self) -> RowSelection | None:
        """Which of the store's rows these are; None for all."""
        return None

    def _restricted(self, text: str, params: Params) -> "Dataset":
        """The subset that `text`, the value of `rows` or `valid_rows` in `params`, names."""
        from oocgbm.datasets.subset import Subset

        return Subset.of_text(self, text, params)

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
                values = scores_by_row(values, self.num_data())
            return lambda start, stop: values[start:stop]
        store = self._constructed()
        if name in self._choice.kept:
            return self._choice.numbers(store, name).checked_reader(rows or RowRange(0, store.rows))
        return functools.partial(store.read_column, name)

    def _label_classes(self) -> list[str]:
        """The texts that were read as the labels 0 and 1, if any were."""
        if self._classes_of_array is not None:
            return self._classes_of_array
        return self._choice.label_classes(self._constructed())

    def _label_index(self) -> int:
        return self._choice.label_index

    def _ignored_features(self) -> np.ndarray:
        """The features that `ignore_column` leaves out, though the store has their bins."""
        return self._choice.ignored

    def _check_classes(self, training: list[str]) -> None:
        if training and (own := self._label_classes()) not in ([], training):
            raise InputError(
                f"the labels of the validation data are {' and '.join(map(quote, own))}, "
                f"but those of the training data are {' and '.join(map(quote, training))}"
            )

    def _constructed(self) -> Store:
        return self._open(Params.parse()) if self._store is None else self._store

    def _whole_column(self, name: str) -> np.ndarray | None:
        if name in self._overrides and name != "init_score":
            return self._overrides[name].copy()
        return self._column_reader(name)(0, self.num_data()).copy() if self._has_column(name) else None

    def _stored_query_sizes(self) -> np.ndarray | None:
        return self._constructed().read_query_sizes()

    def _inherited_settings(self) -> dict[str, Any]:
        inherited = {} if self.reference is None else self.reference._inherited_settings()
        return inherited | dict(Params.parse(self.params).settings)

    def _override(self, name: str, values: Any) -> None:
        classes: list[str] = []
        if name == "label":
            values, classes = read_text_label(values, self.reference._classes_of_array if self.reference else None)
        column = read_array(name, values)
        if self._store is not None:
            check_array(name, column, self.num_data())
        self._overrides[name] = column
        if name == "label":
            self._classes_of_array = classes
        self._dropped.discard(name)

    def _set_or_drop(self, name: str, values: Any) -> Self:
        if values is None:
            self._overrides.pop(name, None)
            self._binned_arrays.pop(name, None)
            self._dropped.add(name)
        else:
            self._override(name, values)
        return self
