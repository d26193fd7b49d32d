"""`Dataset`, with LightGBM's interface, and its subsets. The data is a store, or anything that can be binned."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm.datasets import raw_data, saving
from oocgbm.datasets.arguments import (
    column_names,
    declared_columns,
    read_names,
)
from oocgbm.datasets.fields import DatasetFields
from oocgbm.datasets.kept_columns import kept_values
from oocgbm.datasets.row_choice import choose_indices, length_if_mask, stored_rows
from oocgbm.datasets.stores import data_parameters
from oocgbm.datasets.subset_base import SubsetBase
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.params.kinds import COLUMNS
from oocgbm.params.recorded import recorded_lists
from oocgbm.params.spellings import completed_by, overridden, without
from oocgbm.readers.source import Schema
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowSelection

_Auto = Literal["auto"] | None


class Dataset(DatasetFields):
    """Rows to train or validate on.

    `data` is the path of a store, or anything that `build_store` takes. All but a store are binned when first needed,
    into a temporary store under `scratch_dir` that lasts as long as the Dataset, or for files into `cache_dir`. Arrays
    given as `label`, `weight`, `group`, `init_score` and `position` replace the data's own. A validation set takes the
    bin edges of `reference`, or else of the data that it is trained beside.

    With `free_raw_data=False` the Dataset keeps `data`, and bins it again if the binning parameters change.
    """

    reference: "Dataset | None"

    def __init__(
        self,
        data: Any,
        label: ArrayLike | None = None,
        reference: "Dataset | None" = None,
        weight: ArrayLike | None = None,
        group: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        feature_name: Iterable[str] | _Auto = "auto",
        categorical_feature: Iterable[str | int] | _Auto = "auto",
        params: Mapping[str, Any] | None = None,
        free_raw_data: bool = True,
        position: ArrayLike | None = None,
    ) -> None:
        if data is None:
            raise InputError("Dataset needs data: a store, files, an array or a function that yields batches")
        super().__init__(data, None if reference is None else _checked(reference, "reference"), params, free_raw_data)
        given = {"label": label, "weight": weight, "query_sizes": group, "init_score": init_score, "position": position}
        for name, values in given.items():
            if values is not None:
                self._set_or_drop(name, values)
        self.set_feature_name(feature_name).set_categorical_feature(categorical_feature)

    @property
    def feature_name(self) -> Any:
        """The features' names, or "auto" if none were given and the data has not been read yet."""
        return self.get_feature_name() if self._store is not None else self._feature_names or "auto"

    @feature_name.setter
    def feature_name(self, feature_name: Any) -> None:
        self.set_feature_name(feature_name)

    @property
    def categorical_feature(self) -> Any:
        """The categorical columns as they were declared, or "auto"."""
        return self._declared

    @categorical_feature.setter
    def categorical_feature(self, categorical_feature: Any) -> None:
        self.set_categorical_feature(categorical_feature)

    @property
    def pandas_categorical(self) -> list[list[Any]] | None:
        """After binning, the values of each `category` column of the frame, in the order of their codes, or None."""
        lists = {} if self._store is None else recorded_lists(self._store)
        return [lists[feature] for feature in sorted(lists)] or None

    @property
    def used_indices(self) -> list[int] | None:
        """For a subset, the positions of its rows in its parent, ascending. For any other Dataset, None."""
        return None

    def construct(self) -> Self:
        """Open the store, or bin the data, now instead of when training starts."""
        self._rows_in_store()
        return self

    def create_valid(
        self,
        data: Any,
        label: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        group: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        params: Mapping[str, Any] | None = None,
        position: ArrayLike | None = None,
    ) -> "Dataset":
        """Return a validation set that is binned with this Dataset's bin edges."""
        return Dataset(data, label, self, weight, group, init_score, None, None, params, self.free_raw_data, position)

    def subset(self, used_indices: ArrayLike | range | slice, params: Mapping[str, Any] | None = None) -> "Dataset":
        """Return a Dataset of some of this Dataset's rows, in their original order. No bins are copied.

        `used_indices` may be row numbers, a boolean mask, a range or a slice. If binning skipped rows, the parameter
        `row_numbers` must say whether the numbers count them. The subset follows this Dataset's labels and weights
        until it is given its own.
        """
        choice = choose_indices(used_indices, "used_indices")
        mask_length = length_if_mask(used_indices)
        row_numbers = Params.parse(overridden(self.params, params or {})).row_numbers

        def choose() -> RowSelection:
            rows = self._input_rows()
            counted = rows.counted_as(rows.numbering_of(mask_length) or row_numbers, "subset's used_indices")
            return self._rows_in_store().take(stored_rows(counted, choice(counted.count), "used_indices"))

        subset = Subset(self, choose, params)
        if self._store is not None:
            subset._rows_in_store()  # Report a row out of range at once, since that takes no binning.
        return subset

    def save_binary(self, filename: Any) -> Self:
        """Write this Dataset, with its current labels, weights and so on, as a store that `Dataset(filename)` opens.

        If `filename` holds a store of other data, that is an error, unless this Dataset has the parameter `overwrite`.
        """
        saving.save(self, filename)
        return self

    def add_features_from(self, other: "Dataset") -> Self:
        """Append the features of `other`, which has the same rows. The bins of both are copied to a temporary store."""
        other_rows = _checked(other, "other")._input_rows()
        beside = self._input_rows().rows_beside(other_rows, self._own_params().row_numbers)
        if beside is None:
            raise InputError(
                f"add_features_from was given {other.num_data():,} rows, but this Dataset has {self.num_data():,}"
            )
        names = saving.joined_names(self._constructed(), other._constructed())
        rows = other._rows_in_store().take(beside)
        self._move_into(*saving.copy_to_scratch([self, Subset(other, lambda: rows)], names))
        try:
            self.data = raw_data.side_by_side(self.data, other.get_data())
        except InputError:  # The other Dataset has no raw data.
            self.data = None
        self._feature_names, self._renamed_columns, self._frame, self._is_joined = list(names), [], None, True
        by_feature = ("categorical_feature", "use_columns", "max_bin_by_feature")
        self.params, self._binned_params = without(self.params, *by_feature), without(self._binned_params, *by_feature)
        return self

    def num_data(self) -> int:
        return self._rows_in_store().count

    def num_feature(self) -> int:
        return len(self._constructed().features)

    def feature_num_bin(self, feature: int | str) -> int:
        """Return how many bins a feature has, given its number or name. As in LightGBM, a constant feature has 0."""
        table = self._constructed().features
        if feature not in (table.names if isinstance(feature, str) else range(len(table))):
            raise InputError(f"{quote(str(feature))} is not among the {len(table):,} features")
        number = table.names.index(feature) if isinstance(feature, str) else feature
        is_filtered = self._own_params().feature_pre_filter and table.split_support[number] == 0
        return 0 if is_filtered or table.num_bins[number] == 1 else int(table.num_bins[number])

    def get_feature_name(self) -> list[str]:
        return list(self._constructed().features.names)

    def set_feature_name(self, feature_name: Iterable[str] | _Auto) -> Self:
        """Name the features. Once binned, a rename copies the store, and is refused for a store opened by its path."""
        if (names := read_names(feature_name)) is None:
            return self
        if self._store is not None and names != self.get_feature_name():
            if len(names) != self.num_feature():
                raise InputError(f"feature_name has {len(names)} names, but the data has {self.num_feature()} features")
            if self._scratch is None:
                raise InputError(f"the store {self._store.path} keeps its feature names; bin it again to change them")
            self._move_into(*saving.copy_to_scratch([self], Schema.named("feature_name", names).names or names))
        self._feature_names, self._renamed_columns = names, column_names(self.data) or self._renamed_columns
        return self

    def set_categorical_feature(self, categorical_feature: Iterable[str | int] | _Auto) -> Self:
        """Declare columns of numbers to be categorical, by name or number. Columns of text are always categorical."""
        if categorical_feature is None or (isinstance(categorical_feature, str) and categorical_feature == "auto"):
            return self
        if isinstance(categorical_feature, os.PathLike):
            categorical_feature = COLUMNS.read(categorical_feature)
        columns = categorical_feature if isinstance(categorical_feature, str) else list(categorical_feature)
        declared = declared_columns(columns, self._feature_names, self.data)
        before = self.params, self._declared
        self.params, self._declared = overridden(self.params, {"categorical_feature": declared}), columns
        if self._store is not None and self.data is None:
            try:
                self._open(Params.parse())  # This refuses a change, since the data cannot be binned again.
            except InputError:
                self.params, self._declared = before
                raise
        return self

    def get_column(self, name: str, *, as_text: bool = False) -> np.ndarray:
        """Return a kept column (`keep_columns`, `id_column` or `event_column`), with a value for each row.

        Text that is all numbers comes as float64, with NaN where missing. The ids stay text, and so do codes such as
        007 and any text with `as_text`.
        """
        return kept_values(self._constructed(), name, self._rows_in_store(), self._own_params().missing_values, as_text)

    def get_data(self) -> Any:
        """Return the `data` that was given. After binning, this is an error unless `free_raw_data=False` was set."""
        if self.data is None and self._is_joined:
            raise InputError(
                "after add_features_from there is raw data only if both Datasets had a matrix or a pandas frame, "
                "with free_raw_data=False"
            )
        if self.data is None:
            raise InputError("this Dataset has let go of its raw data; free_raw_data=False keeps it")
        return self.data

    def get_params(self) -> dict[str, Any]:
        """Return the entries of `params` for reading and binning, and once binned, those of its run or `reference`."""
        own = data_parameters(self.params)
        if self._declared != "auto" or "categorical_column" in self._binned_params:
            own = without(own, "categorical_feature")
        if self._store is None:
            return own
        return completed_by(own, self._binned_params if self.reference is None else self.reference.get_params())

    def get_ref_chain(self, ref_limit: int = 100) -> set["Dataset"]:
        """Return this Dataset, its reference or parent, the reference or parent of that, and so on."""
        chain: set[Dataset] = set()
        link: Dataset | None = self
        while link is not None and link not in chain and len(chain) < ref_limit:
            chain.add(link)
            link = link.reference or (link.data if isinstance(link.data, Dataset) else None)
        return chain

    def set_reference(self, reference: "Dataset") -> Self:
        """Use the bin edges of `reference`. Binning again, if the edges differ, needs `free_raw_data=False`."""
        if self.get_ref_chain().isdisjoint(_checked(reference, "reference").get_ref_chain()):
            if self._store is not None:
                self._open(Params.parse(), reference._constructed())
            self.reference = reference
        return self


class Subset(SubsetBase, Dataset):
    """Some of a parent Dataset's rows, over the same store.

    `choose` returns the rows, as row numbers of the store. It is called once, after the parent's data is binned.
    """

    _parent: Dataset

    def __init__(
        self, parent: Dataset, choose: Callable[[], RowSelection], params: Mapping[str, Any] | None = None
    ) -> None:
        params = overridden(parent.params, params or {})
        super().__init__(parent, params=params, free_raw_data=parent.free_raw_data)
        self._parent, self._declared = parent, parent._declared
        self._choose, self._rows = choose, RowRange(0, 0)

    @property
    def used_indices(self) -> list[int]:
        return list(self._places_in_parent().tolist())

    @property
    def pandas_categorical(self) -> list[list[Any]] | None:
        return self._parent.pandas_categorical

    def get_params(self) -> dict[str, Any]:
        return completed_by(without(data_parameters(self.params), "categorical_feature"), self._parent.get_params())

    def get_data(self) -> Any:
        """Return this subset's rows of the parent's raw data."""
        parent, places = self._parent, self._places_in_parent()
        if isinstance(parent, Subset):
            return raw_data.take_rows(parent.get_data(), places, parent.num_data())
        rows = parent._input_rows()
        return raw_data.take_rows(parent.get_data(), rows.staying.gather(np.arange)[places], rows.count)

    def set_feature_name(self, feature_name: Any) -> Self:
        if (names := read_names(feature_name)) is not None and names != self.get_feature_name():
            raise InputError("a subset has the feature names of its parent: call set_feature_name on that")
        return self

    def set_reference(self, reference: Dataset) -> Self:
        self._constructed()  # The parent must be binned for its edges to be checked.
        return super().set_reference(reference)

    def add_features_from(self, other: Dataset) -> Self:
        raise InputError("a subset has the features of its parent: call add_features_from on that, or on a saved copy")


def _checked(other: Any, argument: str) -> Dataset:
    if not isinstance(other, Dataset):
        raise TypeError(f"{argument} must be a Dataset, not {type(other).__name__}")
    return other
