"""Checks the data that `fit` and `predict` are given, and makes Datasets of it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.sequence import Sequence
from oocgbm.datasets.subset import PassingSubset
from oocgbm.errors import InputError
from oocgbm.readers.objects.batched import is_dask, is_lazy
from oocgbm.readers.objects.dask_order import check_row_order
from oocgbm.readers.objects.tables import is_instance
from oocgbm.readers.source import is_on_gpu
from oocgbm.sklearn._store_rows import StoreRows, as_dataset, store_order

ARRAY_RULES: dict[str, Any] = {"accept_sparse": ("csr", "csc"), "ensure_all_finite": False}


def is_out_of_core(X: Any) -> bool:
    """Return whether `X` is read in batches, like a store, a file or a dask collection. Such an `X` may hold labels."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    return (
        isinstance(first, str | os.PathLike | Sequence)
        or isinstance(X, Dataset | StoreRows)
        or is_instance(X, "zarr", "Array")
        or is_dask(first)
        or is_lazy(X)
        or callable(X)
    )


def is_plain_array(X: Any) -> bool:
    """Return whether scikit-learn should validate `X`: true for plain arrays, sparse matrices and lists in RAM."""
    return not (
        is_out_of_core(X)
        or is_on_gpu(X)
        or is_instance(X, "pyarrow", "Table", "RecordBatch")
        or any(is_instance(X, library, "DataFrame") for library in ("pandas", "polars"))
        or (isinstance(X, np.ndarray) and (bool(X.dtype.names) or np.ma.is_masked(X)))
    )


def count_columns(X: Any) -> int | None:
    """Return the number of columns in `X`, or None if it is not a table of values with a known shape."""
    if isinstance(X, StoreRows):
        return None
    is_list_of_rows = isinstance(X, list | tuple) and not is_out_of_core(X)
    shape = np.shape(X[:1]) if is_list_of_rows else getattr(X, "shape", [])
    return shape[1] if len(shape) == 2 else None


@dataclasses.dataclass
class FitData:
    """The arguments of `fit` that describe one set of rows: the training data, or a validation set."""

    X: Any
    y: Any
    weight: Any = None
    init_score: Any = None
    group: Any = None
    class_weight: Any = None

    def repeats(self, training: "FitData") -> bool:
        """Return whether this validation set is `training` again: same `X` and `y`, and no differing weights etc."""
        names = ("weight", "init_score", "group", "class_weight")
        pairs = [(getattr(self, name), getattr(training, name)) for name in names]
        same_columns = all(mine is None or np.array_equal(mine, other) for mine, other in pairs)
        return self.X is training.X and self.y is training.y and same_columns

    def dataset(
        self,
        has_classes: bool,
        reference: Dataset | None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
    ) -> tuple[Dataset, np.ndarray | None]:
        """Return this data as a Dataset, and the distinct values of `y`, which are None unless `has_classes`.

        With `has_classes`, the Dataset's labels are indices into those values. `reference` supplies a validation set's
        bin edges. A Dataset that is given as `X` is not changed.
        """
        X, label, names = self.X, _as_label(self.y, has_classes), None
        if has_classes and label is not None:
            check_classification_targets(label)
            names, label = np.unique(label, return_inverse=True)
        columns = {"label": label, "weight": self.weight, "init_score": self.init_score, "group": self.group}
        if isinstance(self.weight, int | float) and hasattr(X, "shape"):
            columns["weight"] = np.full(X.shape[0], self.weight)
        if isinstance(self.weight, np.ndarray) and self.weight.size and not self.weight.any():
            raise InputError("every sample weight is zero")
        if not isinstance(X, Dataset | StoreRows):
            X = check_array(X, input_name="X", **ARRAY_RULES) if is_plain_array(X) else X
            features = {"feature_name": feature_name, "categorical_feature": categorical_feature}
            return Dataset(X, reference=reference, **columns, **features), names
        if not (feature_name is None or isinstance(feature_name, str)):
            raise InputError("feature_name cannot rename the features of a Dataset; give it to the Dataset")
        given = {name: values for name, values in columns.items() if values is not None}
        if isinstance(X, StoreRows):
            data, given = as_dataset(X), _reordered(given, store_order(X))
        else:
            data = PassingSubset(X) if given or not isinstance(categorical_feature, str) else X
        for name, values in given.items():
            getattr(data, f"set_{name}")(values)
        return data.set_categorical_feature(categorical_feature), names


def validation_sets(arguments: Mapping[str, Any]) -> list[FitData]:
    """Return a `FitData` for each validation set, from `eval_set` and the other `eval_` keys of `fit`'s `arguments`."""
    sets = [FitData(X, y) for X, y in _pairs(arguments["eval_set"], arguments["eval_X"], arguments["eval_y"])]
    for name in ("weight", "init_score", "group", "class_weight"):
        argument = "eval_sample_weight" if name == "weight" else f"eval_{name}"
        entries = arguments.get(argument)
        if entries is not None and not isinstance(entries, list | tuple | Mapping):
            raise TypeError(f"{argument} must be a list with an entry for each validation set, or a dictionary")
        for index, entry in entries.items() if isinstance(entries, Mapping) else enumerate(entries or ()):
            if index not in range(len(sets)):
                raise InputError(f"{argument} has an entry {index!r}, but there are {len(sets)} validation sets")
            setattr(sets[index], name, entry)
    return sets


def _pairs(eval_set: Any, eval_X: Any, eval_y: Any) -> list[tuple[Any, Any]]:
    if eval_set is not None:
        if eval_X is not None or eval_y is not None:
            raise InputError("give eval_set, or eval_X and eval_y, but not both")
        entries = eval_set if isinstance(eval_set, list) else [eval_set]
        pairs = [entry if isinstance(entry, list | tuple) else (entry, None) for entry in entries]
        if any(len(pair) != 2 for pair in pairs):
            raise InputError("eval_set must be a list of (X, y) pairs")
        return [(X, y) for X, y in pairs]
    if eval_X is None:
        if eval_y is not None:
            raise InputError("eval_y needs eval_X")
        return []
    if not isinstance(eval_X, tuple):
        return [(eval_X, eval_y)]
    if eval_y is not None and not (isinstance(eval_y, tuple) and len(eval_y) == len(eval_X)):
        raise InputError(f"eval_X is a tuple of {len(eval_X)} sets, so eval_y must be one too")
    return list(zip(eval_X, eval_y or (None,) * len(eval_X), strict=True))


def _as_label(y: Any, has_classes: bool) -> np.ndarray | None:
    if y is None:
        return None
    if is_dask(y):
        check_row_order(y, "y")
    label = column_or_1d(np.asarray(y.get() if is_on_gpu(y) else y), warn=True)
    return label.astype(np.float64) if label.dtype == object and not has_classes else label


def _reordered(columns: dict[str, Any], order: np.ndarray | None) -> dict[str, Any]:
    if order is None:
        return columns
    if "group" in columns:
        raise InputError("group needs the rows of a StoreRows in ascending order")
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    for name, values in arrays.items():
        if len(values) != len(order):
            raise InputError(f"{name} has {len(values):,} values, but the data has {len(order):,} rows")
    return {name: values[order] for name, values in arrays.items()}
