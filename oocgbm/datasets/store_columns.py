"""Applies parameters such as `label_column` to a store that is binned already, or finds that they conflict with it."""

import dataclasses
import weakref
from collections.abc import Sequence

import numpy as np

from oocgbm.binning.edges.forced_bins import has_other_forced_bins
from oocgbm.columns.finder import ListedColumns
from oocgbm.columns.names import match_columns
from oocgbm.datasets.kept_columns import KeptNumbers, describe_kept
from oocgbm.errors import ParameterError
from oocgbm.files.name_files import numbers_in_file, recorded_value
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.recorded import recorded_binning, show_history, show_setting
from oocgbm.params.table import COLUMN_PARAMETERS, FORCED_BINS, KEEPING_PARAMETERS, LISTS_OF_COLUMNS
from oocgbm.readers.source import Schema, has_own_names
from oocgbm.runtime.resources import host_budget, scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import ColumnReader
from oocgbm_storage import Names, Store

# The key in a store's `binning` for the features that have bins, but that the Dataset which was saved ignored.
LEFT_OUT = "ignored_features"
# With these a run chooses among the kept columns.
OF_KEPT_COLUMNS = ("label_column", "weight_column", "init_score_column")
_CHOOSERS = ("use_columns", "ignore_column")
# The names of all the columns of each store, since joining and indexing millions of them takes seconds.
_SCHEMAS: "weakref.WeakKeyDictionary[Store, Schema]" = weakref.WeakKeyDictionary()
# The kept columns that have been parsed, for each store, so that a tuning loop parses each of them once.
_PARSED: "weakref.WeakKeyDictionary[Store, dict[object, KeptNumbers]]" = weakref.WeakKeyDictionary()
# A run of many labels parses many, and `host_memory` does not count them.
_MOST_PARSED_BYTES_IN_MEMORY = 48 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnChoice:
    """The label, the weight and the ignored features that a run has chosen from a store, without binning again."""

    label_index: int = 0
    kept: dict[str, str] = dataclasses.field(default_factory=dict)  # the columns by role, such as "label"
    ignored: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # feature numbers
    training_classes: list[str] = dataclasses.field(default_factory=list)  # for a validation set's label
    params: Params = dataclasses.field(default_factory=Params)
    init_scores: Sequence[str] = ()  # the kept columns of initial scores, of which `kept` has the first

    @classmethod
    def of(cls, store: Store, params: Params, training: Store | None) -> "ColumnChoice":
        """Return the label, weight and ignored features that `params` name. For a validation set, give `training`."""
        is_given = any(getattr(params, name) for name in (*OF_KEPT_COLUMNS, *_CHOOSERS))
        if not (is_given or LEFT_OUT in store.binning):
            return cls(store.binning.get("label_index", 0))
        columns = StoreColumns(store)
        kept = {
            parameter.removesuffix("_column"): name
            for parameter in OF_KEPT_COLUMNS
            if (name := columns.kept_name(params, parameter))
        }
        scores = columns.kept_names(params, "init_score_column")
        if training is None:
            return cls(columns.label(params) or 0, kept, columns.ignored(params), [], params, scores)
        classes = cls.of(training, params, None).label_classes(training) if "label" in kept else []
        return cls(columns.label(params) or 0, kept, training_classes=classes, params=params, init_scores=scores)

    def numbers(self, store: Store, role: str) -> KeptNumbers:
        """Return the kept column that was chosen for `role`, "label" or "weight", parsed to numbers and cached."""
        known = self.training_classes if role == "label" else ()
        return parsed_column(store, self.kept[role], role, self.params, known)

    def reader(self, store: Store, role: str, rows: RowSelection) -> ColumnReader:
        """Return a reader of the kept columns that were chosen for `role`, whose values are checked in `rows`."""
        if role != "init_score":
            return self.numbers(store, role).checked_reader(rows)
        lines = [parsed_column(store, name, role, self.params).checked_reader(rows) for name in self.init_scores]
        return lambda start, stop: np.column_stack([read(start, stop) for read in lines])

    def label_classes(self, store: Store) -> list[str]:
        return self.numbers(store, "label").classes if "label" in self.kept else store.binning.get("label_classes", [])


def parsed_column(store: Store, name: str, role: str, params: Params, classes: Sequence[str] = ()) -> KeptNumbers:
    """Return the kept column `name` as numbers for `role`. A validation set's label takes the training `classes`."""
    parsed, key = _PARSED.setdefault(store, {}), (name, role, tuple(classes), tuple(params.missing_values))
    if key not in parsed:
        room = scratch_folder(params), host_budget(params)
        parsed[key] = KeptNumbers(store, name, role, list(classes), params.missing_values, *room)
        if 8 * store.rows * len(parsed) > _MOST_PARSED_BYTES_IN_MEMORY:
            parsed[key].move_to_disk()
    return parsed[key]


class StoreColumns:
    """A store's columns in their input order, which resolves the names and numbers in parameters such as `label`."""

    def __init__(self, store: Store) -> None:
        self._store, binning = store, store.binning
        numbers = binning.get("kept_numbers", {})
        kept = [name for name in store.kept_names if name != binning.get("label_name")]
        others: list[tuple[float, str | None]] = [(numbers.get(name, np.inf), name) for name in kept]
        others += [(number, None) for number in ColumnRecord.of_store(store).row_numbers]
        # By position, each column that is not a feature: its name if it is a kept column, or else None.
        self._others: dict[int, str | None] = {}
        self._width = len(store.outline())
        for number, name in sorted(others, key=lambda other: other[0]):
            self._insert(number, name)
        self._label = self._insert(binning.get("label_index", 0), None) if "label" in store.columns else None

    def _insert(self, number: float, name: str | None) -> int:
        place = int(min(number, self._width))
        if self._others and place <= next(reversed(self._others)):
            moved = {other + (other >= place): name for other, name in self._others.items()}
            self._others = dict(sorted((moved | {place: name}).items()))
        self._others[place] = name
        self._width += 1
        return place

    @property
    def _schema(self) -> Schema:
        store, names = self._store, self._store.outline().names
        if store not in _SCHEMAS:
            parts: list[Sequence[str]] = []
            start = 0
            for count, (place, name) in enumerate(self._others.items()):
                label_name = store.binning.get("label_name", "") if place == self._label else ""
                parts += [names[start : place - count], [name or label_name]]
                start = place - count
            _SCHEMAS[store] = Schema("the store", self._width, Names.join([*parts, names[start:]]) if parts else names)
        return _SCHEMAS[store]

    def ignored(self, params: Params) -> np.ndarray:
        """Return the features that `use_columns` and `ignore_column` leave out, or that `save_binary` recorded."""
        ignored = np.array(self._store.binning.get(LEFT_OUT, []), np.int64)
        listed = self._left_out_by(params, "ignore_column")
        ignored = np.append(ignored, listed[~np.isin(listed, ignored)])
        if params.use_columns:
            is_ignored = np.zeros(len(self._store.outline()), bool)
            is_ignored[ignored] = is_ignored[self._left_out_by(params, "use_columns")] = True
            ignored = np.flatnonzero(is_ignored)
        if len(ignored) == len(self._store.outline()):
            given = [show_setting(name, getattr(params, name)) for name in _CHOOSERS if getattr(params, name)]
            raise ParameterError(f"{' with '.join(given)} leaves no feature to train on")
        return ignored

    def label(self, params: Params) -> int | None:
        """Return the position of the column that `label_column` names, else of the stored label, else None."""
        if self._label is not None and params.label_column == BY_NAME + self._store.binning.get("label_name", ""):
            return self._label
        named = self._find(params, "label_column", None)
        return named[0] if named else self._label

    def labels(self, params: Params) -> list[str]:
        """Return the names of the columns that `labels` lists. Each must be kept, or be the store's own label."""
        store, names = self._store, []
        for column in self._match(params, "labels", None).distinct.tolist():
            name = store.binning.get("label_name") if column == self._label else self._others.get(column)
            if not name:
                listed = self._schema.names[column] if self._schema.names else str(column)
                raise ParameterError(
                    f"labels lists {quote(listed)}, which is no kept column: {store.path} {describe_kept(store)}"
                )
            names.append(name)
        return names

    def kept_name(self, params: Params, parameter: str) -> str | None:
        """Return the name of the kept column that `parameter`, such as "label_column", names in `params`, or None."""
        return next(iter(self.kept_names(params, parameter)), None)

    def kept_names(self, params: Params, parameter: str) -> list[str]:
        """Return the names of the columns that `parameter` names in `params`, or none unless all of them are kept."""
        if not any(self._others.values()):
            return []
        columns = self._find(params, parameter, None if parameter == "label_column" else self.label(params)) or []
        names = [name for column in columns if (name := self._others.get(column))]
        return names if len(names) == len(columns) else []

    def differs(self, params: Params, parameter: str) -> bool:
        """Return whether the value in `params` of `parameter`, such as "weight_column", needs the data binned again."""
        given, recorded = recorded_value(params, parameter), self._store.binning.get(parameter, "")
        if given == recorded or parameter == "ignore_column":
            return False
        if parameter == "use_columns":
            return self.find_unread(params) is not None
        if parameter in OF_KEPT_COLUMNS and self.kept_name(params, parameter):
            return False
        if parameter == "label_column":
            return bool(given) and self._find(params, parameter, None) != ([] if self._label is None else [self._label])
        columns = self._find(params, parameter, self.label(params))
        if columns is None:
            return True
        if parameter in ("id_column", "keep_columns", *KEEPING_PARAMETERS):
            return bool(len(self._features(columns)))
        if parameter == "categorical_feature":
            return self._has_other_categories(self._features(columns))
        inherited = self._store.binning.get("role_features", {}).get(parameter)
        earlier = self._find(Params.parse({parameter: recorded}), parameter, self._label)
        return columns != earlier and self._features(columns).tolist() != inherited

    def find_unread(self, params: Params) -> str | None:
        """Return an item of `use_columns` that asks for a feature which binning left out, quoted, or else None.

        Under the store's own `ignore_column`, a pattern asks only for the features that have bins, if any has.
        """
        if not params.use_columns or not (is_unread := self._is_unread(params)).any():
            return None
        columns, items, describe = self._match(params, "use_columns", self.label(params))
        is_feature = ~np.isin(columns, list(self._others))
        items, lacks = items[is_feature], is_unread[self._features(columns)]
        if not self._store.binning.get("use_columns"):
            lacks &= ~np.isin(items, items[~lacks])
        return describe(int(items[lacks][0])) if lacks.any() else None

    def repeats(self, params: Params, parameter: str, earlier: str) -> bool:
        """Return whether `params` still set `parameter`, whose recorded value was `earlier` when the store was binned.

        `ignore_column` must include the earlier columns. For other parameters any value will do: `differs` checks it.
        """
        given = recorded_value(params, parameter)
        if parameter != "ignore_column" or given in ("", earlier):
            return bool(given)
        new = self._find(params, parameter, self.label(params))
        if (old := self._find(Params.parse({parameter: earlier}), parameter, self._label)) is None:
            # The earlier list was a file, so only the store knows its columns.
            return new is not None and not self._is_unread(params).any()
        return new is None or set(old) <= set(new)

    def _left_out_by(self, params: Params, parameter: str) -> np.ndarray:
        """Return the features that `ignore_column` lists, or that `use_columns` does not."""
        table, label = self._store.outline(), self.label(params)
        # A list that the store was binned with may give names that it lacks, and adds only features that have bins.
        is_applied = recorded_value(params, parameter) in ("", self._store.binning.get(parameter))
        columns = self._find(params, parameter, label) if is_applied else self._match(params, parameter, label).distinct
        if columns is None or not len(columns):
            return np.empty(0, np.int64)
        features = self._features(columns)
        if parameter == "use_columns":
            features = np.delete(np.arange(len(table)), features)
        return features[table.num_bins[features] > 1] if is_applied else features

    def _is_unread(self, params: Params) -> np.ndarray:
        """Return, for each feature, whether binning left it out, though it has no role and `params` allow it."""
        is_unread, unread = np.zeros(len(self._store.outline()), bool), ColumnRecord.of_store(self._store).unread
        if unread is not None and len(unread):
            is_unread[unread] = True
            is_unread[self._features(self._find(params, "ignore_column", self.label(params)) or [])] = False
            for features in self._store.binning.get("role_features", {}).values():
                is_unread[features] = False
        return is_unread

    def _has_other_categories(self, declared: np.ndarray) -> bool:
        """Return whether the store's categorical features differ from `declared`, text and constant features aside."""
        features = self._store.outline()
        is_text = [bool(values) and isinstance(values[0], str) for values in features.categories.values()]
        either_way = features.num_bins <= 1
        either_way[list(features.categories)] |= np.array(is_text, bool)
        return bool((~either_way & (np.isin(np.arange(len(features)), declared) != features.categorical)).any())

    def _match(self, params: Params, parameter: str, label: int | None) -> ListedColumns:
        if not has_own_names(self._store.outline().names) and parameter in LISTS_OF_COLUMNS:
            params = params.updated({parameter: numbers_in_file(getattr(params, parameter), params)})
        is_named = getattr(params, parameter).startswith(BY_NAME)
        return match_columns(
            self._schema if is_named else Schema("the store", self._width, None), params, parameter, label
        )

    def _find(self, params: Params, parameter: str, label: int | None) -> list[int] | None:
        """Return the positions of the columns that `parameter` names in `params`, or None if one is absent."""
        if not (text := getattr(params, parameter)) or (parameter == "label_column" and text == NO_LABEL):
            return []
        try:
            return self._match(params, parameter, label).distinct.tolist()
        except ParameterError:
            return None

    def _features(self, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the feature number of each of `columns` that is a feature."""
        others, columns = np.array(list(self._others), np.int64), np.asarray(columns, np.int64)
        columns = columns[~np.isin(columns, others)]
        return columns - others.searchsorted(columns)


def used_features(store: Store, params: Params) -> np.ndarray:
    """Return the features of `store` that `use_columns` and `ignore_column` leave to a run, in ascending order."""
    return np.delete(np.arange(len(store.outline())), StoreColumns(store).ignored(params))


def find_conflict(store: Store, params: Params, *, has_reference: bool, can_bin_again: bool) -> tuple[str, str] | None:
    """Return a parameter that conflicts with `store`, and its binned value as text ("with max_bin=15"), or None."""
    names = [name for name in COLUMN_PARAMETERS if name in params.given]
    if has_reference:  # The reference fixes the features and edges, so only the label and weight can conflict.
        names = [name for name in names if name in ("label_column", "weight_column")]
    columns = StoreColumns(store) if names else None
    conflicts = [name for name in names if columns and columns.differs(params, name)]
    binning = {} if has_reference else recorded_binning(store)
    conflicts += [name for name in binning if name in params.given and binning[name] != getattr(params, name)]
    if not has_reference and has_other_forced_bins(store, params):
        conflicts.append(FORCED_BINS)
    # A run can leave out more features, but only binning again brings back those that binning left out.
    ignores_others = store.binning.get("ignore_column", "") not in ("", recorded_value(params, "ignore_column"))
    if can_bin_again and ignores_others and "ignore_column" in names:
        conflicts.append("ignore_column")
    for name in conflicts:
        history = show_history(name, (store.binning | binning).get(name, ""))
        if name in (*OF_KEPT_COLUMNS, *KEEPING_PARAMETERS):
            history += f", and {describe_kept(store)}"
        if name == "use_columns" and columns:
            history = f"without the values of {columns.find_unread(params)}"
        return name, history
    return None


def find_id_name(store: Store, params: Params) -> str | None:
    """Return the name of the store's id column, which is written beside the predictions, or None if there is none."""
    if not params.id_column:
        return store.binning.get("id_column") or None
    if params.id_column in [BY_NAME + name for name in store.kept_names]:  # It may be the label too.
        return params.id_column.removeprefix(BY_NAME)
    if name := StoreColumns(store).kept_name(params, "id_column"):
        return name
    raise ParameterError(f"id_column={params.id_column} was given, but the store {store.path} {describe_kept(store)}")
