"""Training data: a store, or anything that can be binned into one on the way."""

import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm import progress
from oocgbm.dataset_arguments import check_length, checked_array, declared_columns, scores_by_row
from oocgbm.errors import InputError, ParameterError
from oocgbm.ingest import bin_source
from oocgbm.params import Params, canonical_names
from oocgbm.resources import scratch_folder
from oocgbm.selection import RowSelection
from oocgbm_storage import Store, is_store

# Kept outside the Datasets, which a lock would make impossible to copy.
_OPENING_LOCKS: "weakref.WeakKeyDictionary[Dataset, threading.Lock]" = weakref.WeakKeyDictionary()


class Dataset:
    """Rows to train or validate on.

    `data` is the path of a store; or files, a folder or a glob; or an array; or a function that returns a fresh
    iterator of `(X, y)` batches. All but a store are binned when first needed, into a temporary store under
    `scratch_dir` that lasts as long as the Dataset. Arrays given as `label` and `weight` replace the data's own.
    A validation set takes the bin edges of `reference`, or else of the data that it is trained beside.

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
        self._scratch: _ScratchFolder | None = None
        self._overrides: dict[str, np.ndarray] = {}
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
        from oocgbm.subset import Subset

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
        if not self._has_column("init_score"):
            return None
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
        params = Params.parse(self._inherited_settings()).updated(params.settings)
        if reference is None and params.reference is not None:
            reference = Store.open(params.reference)
        # A second thread's binning would remove the store that the first is training on.
        with _OPENING_LOCKS.setdefault(self, threading.Lock()):
            return self._open_or_bin(params, reference)

    def _open_or_bin(self, params: Params, reference: Store | None) -> Store:
        if self._store is not None:
            conflict = self._conflict(self._store, params, reference)
            if conflict is None:
                return self._store
            if self._scratch is None or self.data is None:
                raise conflict
        if isinstance(self.data, str | os.PathLike) and is_store(self.data):
            store = Store.open(self.data)
            if conflict := self._conflict(store, params, reference):
                raise conflict
            for name, values in self._overrides.items():
                check_length(name, values, store.rows)
            self._store = store
            return store
        return self._bin(params, reference)

    def _selection(self) -> RowSelection | None:
        """Which of the store's rows these are; None for all."""
        return None

    def _restricted(self, text: str, params: Params) -> "Dataset":
        """The subset that `text`, the value of `rows` or `valid_rows` in `params`, names."""
        from oocgbm.subset import Subset

        return Subset.of_text(self, text, params)

    def _has_column(self, name: str) -> bool:
        if name in self._dropped:
            return False
        return name in self._overrides or name in self._constructed().columns

    def _row_column(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows [start, stop) of the store, selected or not."""
        return self._column_reader(name)(start, stop)

    def _column_reader(self, name: str) -> Callable[[int, int], np.ndarray]:
        """Reads the column as it is now, whatever is set later."""
        if name in self._overrides:
            values = self._overrides[name]
            if name == "init_score":
                values = scores_by_row(values, self.num_data())
            return lambda start, stop: values[start:stop]
        return functools.partial(self._constructed().read_column, name)

    def _constructed(self) -> Store:
        return self._open(Params.parse()) if self._store is None else self._store

    def _whole_column(self, name: str) -> np.ndarray | None:
        if name in self._overrides and name != "init_score":
            return self._overrides[name].copy()
        return self._row_column(name, 0, self.num_data()).copy() if self._has_column(name) else None

    def _stored_query_sizes(self) -> np.ndarray | None:
        return self._constructed().read_column("query_sizes")

    def _ignored_features(self) -> np.ndarray:
        """The features that `ignore_column` leaves out, though the store has their bins."""
        return np.empty(0, np.int64)

    def _inherited_settings(self) -> dict[str, Any]:
        inherited = {} if self.reference is None else self.reference._inherited_settings()
        return inherited | dict(Params.parse(self.params).settings)

    def _override(self, name: str, values: Any) -> None:
        column = checked_array(name, values)
        if self._store is not None:
            check_length(name, column, self.num_data())
        self._overrides[name] = column
        self._dropped.discard(name)

    def _set_or_drop(self, name: str, values: Any) -> Self:
        if values is None:
            self._overrides.pop(name, None)
            self._dropped.add(name)
        else:
            self._override(name, values)
        return self

    def _bin(self, params: Params, reference: Store | None) -> Store:
        scratch = _ScratchFolder(scratch_folder(params))
        try:
            with progress.verbosity(params.verbosity):
                store = bin_source(
                    self.data,
                    scratch.path / "store.zarr",
                    params,
                    label=self._overrides.get("label"),
                    weight=self._overrides.get("weight"),
                    feature_names=self._feature_names,
                    reference=reference,
                )
            unstored = {name: values for name, values in self._overrides.items() if name not in ("label", "weight")}
            for name, values in unstored.items():
                check_length(name, values, store.rows)
        except BaseException:
            scratch.remove()
            raise
        self._store, self._scratch, self._cache = store, scratch, None
        if self.free_raw_data:
            self.data, self._overrides = None, unstored
        return store

    def _conflict(self, store: Store, params: Params, reference: Store | None) -> InputError | None:
        """Why `store` is not what binning the data with these parameters would give, if it is not."""
        if self._scratch is None:
            subject, remedy, edges = f"the store {store.path}", "bin it again", reference.path if reference else ""
        else:
            subject, remedy, edges = "this Dataset", "make a new Dataset", "the training Dataset"
        if reference is not None and not _same_features(store, reference):
            return InputError(
                f"{subject} does not have the features and bin edges of the training data: "
                f"{remedy} with reference={edges}"
            )
        if self._feature_names is not None and self._scratch is None and self._feature_names != store.features.names:
            return InputError(f"feature_name differs from the names in {subject}: leave it out, or {remedy}")
        names = ["label_column", "weight_column"]
        if reference is None:  # or else the reference has settled the features and their edges
            names += ["ignore_column", *params.for_binning()]
        for name in names:
            if name in params.given and getattr(params, name) not in _recorded_values(store, name):
                actual = store.binning.get(name, "")
                history = f"without {name}" if actual == "" else f"with {name}={actual}"
                return ParameterError(
                    f"{name}={getattr(params, name)} was given, but {subject} was binned {history}: "
                    f"leave it out, or {remedy}"
                )
        return None


class _ScratchFolder:
    """A folder that is removed with the last reference to it, or when Python exits."""

    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="oocgbm-", dir=parent))
        self.remove = weakref.finalize(self, _remove_folder, self.path, os.getpid())


def _remove_folder(path: Path, owner: int) -> None:
    # A forked child inherits the finalizer, but not the folder.
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _same_features(store: Store, reference: Store) -> bool:
    # Columns of one kind, such as genotypes, share their edges: only the names show that they were reordered.
    return store.features.same_bins(reference.features) and list(store.features.names) == list(reference.features.names)


def _recorded_values(store: Store, name: str) -> list[Any]:
    """Every way to write the value of a parameter that the store was binned with."""
    values = [store.binning.get(name, "")]
    if name == "label_column" and "label" in store.columns:
        values.append(str(store.binning.get("label_index", 0)))
        if "label_name" in store.binning:
            values.append(f"name:{store.binning['label_name']}")
    return values
