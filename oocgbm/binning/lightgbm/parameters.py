"""Checks a run's parameters against a binary Dataset of LightGBM, whose bins, labels and weights are settled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.binning.edges.forced_bins import read_forced_bounds, record_forced_bins
from oocgbm.columns.names import match_columns, spread_names
from oocgbm.columns.roles import recorded_columns
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.recorded import COLUMN_NAMES, recorded_binning, show_history, show_setting, to_record
from oocgbm.params.table import FORCED_BINS, KEEPING_PARAMETERS
from oocgbm.readers.lightgbm.binary_file import BinaryFile
from oocgbm.readers.source import Schema, has_own_names
from oocgbm.runtime.user_text import quote
from oocgbm_storage import FeatureTable, Names, Store

_NEEDING_VALUES = ("id_column", "keep_columns", *KEEPING_PARAMETERS, "init_score_column", "missing_values")


class Choices:
    """What the parameters, `feature_names` and a `reference` make of a `file`.

    Attributes:
        names: The features' names in the store.
        is_wanted: Whether each feature is copied, if it has bins.
    """

    def __init__(
        self, file: BinaryFile, params: Params, feature_names: Sequence[str] | None, reference: Store | None
    ) -> None:
        self._file, self._params, self._reference = file, params, reference
        names = file.header.names
        self._schema = Schema(str(file.path), len(names), names if has_own_names(names) else None)
        self._aliases = spread_names(self._schema, np.arange(len(names)), feature_names)
        self.names = Names.of(self._aliases or names)
        needing_values = [name for name in _NEEDING_VALUES if getattr(params, name) != NO_LABEL]
        params.refuse(needing_values, f"{file.path}, a binary Dataset of LightGBM, which holds no raw values")
        if reference is not None:
            self._check_names(reference)
            self.is_wanted = reference.features.num_bins > 1
            return
        self._check_binning()
        self._check_roles()
        self._forced = read_forced_bounds(params, self.names, str(file.path))
        self.is_wanted = np.full(len(names), not params.use_columns)
        self.is_wanted[self._listed("use_columns")] = True
        self.is_wanted[self._listed("ignore_column")] = False
        if not self.is_wanted.any():
            raise InputError(f"{file.path} has no column that is left to be a feature")

    def check_bins(self, table: FeatureTable) -> None:
        """Refuses the file's bins if they are not the reference's, or lack the given categories or forced bounds."""
        path, reference = self._file.path, self._reference
        if reference is not None and not table.same_bins(reference.features):
            raise InputError(
                f"{path} is binned already, with other bins than those of the data that it goes with; give its raw "
                "data instead, or have LightGBM save it with the training Dataset as its reference"
            )
        if reference is not None:
            return
        for feature, bounds in self._forced.items():
            is_numerical = table.num_bins[feature] > 1 and not table.categorical[feature]
            if is_numerical and set(bounds) != set(self._file.header.forced.get(feature, ())):
                raise self._settled(FORCED_BINS, f"was binned without those bounds for {quote(table.names[feature])}")
        if self._params.categorical_feature:
            is_declared = np.isin(np.arange(len(table)), self._listed("categorical_feature"))
            for feature in np.flatnonzero((is_declared != table.categorical) & (table.num_bins > 1))[:1]:
                kind = "numbers" if is_declared[feature] else "categories"
                raise self._settled("categorical_feature", f"has binned {quote(table.names[feature])} as {kind}")

    def describe_binning(self) -> dict[str, Any]:
        """Returns `Store.binning`. Parameters that the file does not record keep the values of this run."""
        header, params, reference = self._file.header, self._params, self._reference
        binning = params.for_binning() | header.binning if reference is None else recorded_binning(reference)
        record = to_record(binning) | recorded_columns(params) | {"label_index": header.label_index}
        record |= {"bad_rows": params.bad_rows, "missing_label": params.missing_label}
        record |= record_forced_bins(params, reference)
        del record["id_column"]
        if reference is not None:
            return record | {"sample_rows": reference.binning.get("sample_rows", 0)}
        if params.label_column.startswith(BY_NAME) and params.label_column != NO_LABEL:
            record["label_name"] = params.label_column.removeprefix(BY_NAME)
        if self._schema.names is not None and self.names != header.names:
            record[COLUMN_NAMES] = list(header.names)
        return record | {"sample_rows": min(binning["bin_construct_sample_cnt"], header.rows)}

    def _listed(self, parameter: str) -> np.ndarray:
        slots = np.arange(self._schema.width)
        return match_columns(self._schema, self._params, parameter, None, aliases=self._aliases, slots=slots).columns

    def _check_binning(self) -> None:
        for name, value in self._file.header.binning.items():
            if name in self._params.given and getattr(self._params, name) != value:
                raise self._settled(name, f"was binned {show_history(name, value)}")

    def _check_roles(self) -> None:
        """Accepts the columns that a config names for the original text file, unless this file contradicts them."""
        file, params, label = self._file, self._params, self._params.label_column
        if label.removeprefix(BY_NAME) in self.names or (label.isdecimal() and int(label) != file.header.label_index):
            raise self._settled("label_column", "has its own labels, and only the bins of that column")
        if params.weight_column not in ("", NO_LABEL) and not file.has_weights:
            raise self._settled("weight_column", "was saved without weights")
        if params.group_column and not file.has_queries:
            raise self._settled("group_column", "was saved without queries")

    def _check_names(self, reference: Store) -> None:
        path, names, known = self._file.path, self.names, reference.features.names
        if len(names) != len(known):
            raise InputError(f"{path} has {len(names):,} features, but the reference has {len(known):,}")
        are_named = has_own_names(names) and has_own_names(known)
        if are_named and names not in (known, reference.binning.get(COLUMN_NAMES)):
            # LightGBM puts an underscore in place of each space.
            for own, wanted in zip(names, known, strict=True):
                if own not in (wanted, wanted.replace(" ", "_")):
                    raise InputError(f"{path} has the feature {quote(own)} where the reference has {quote(wanted)}")

    def _settled(self, name: str, fact: str) -> ParameterError:
        given = show_setting(name, getattr(self._params, name))
        return ParameterError(f"{given} was given, but {self._file.path} {fact}: leave it out, or give the raw data")
