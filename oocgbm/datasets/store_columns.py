"""Applies parameters such as `label_column` to a store that is binned already, or finds that they conflict with it."""

import dataclasses
import weakref

import numpy as np

from oocgbm.columns.names import find_columns
from oocgbm.columns.roles import COLUMN_PARAMETERS
from oocgbm.datasets.kept_columns import KeptNumbers
from oocgbm.errors import ParameterError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.recorded import recorded_binning, show_history
from oocgbm.readers.source import Schema
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store

# The key in a store's `binning` for the features that have bins, but that the Dataset which was saved ignored.
LEFT_OUT = "ignored_features"
_ROW_NUMBERS, _LABEL = -2, -1
# The kept columns that have been parsed, for each store, so that a tuning loop parses each of them once.
_PARSED: "weakref.WeakKeyDictionary[Store, dict[object, KeptNumbers]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnChoice:
    """The label, the weight and the ignored features that a run has chosen from a store, without binning again."""

    label_index: int = 0
    kept: dict[str, str] = dataclasses.field(default_factory=dict)  # the columns that serve as "label" and "weight"
    ignored: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # feature numbers
    training_classes: list[str] = dataclasses.field(default_factory=list)  # for a validation set's label
    params: Params = dataclasses.field(default_factory=Params)

    @classmethod
    def of(cls, store: Store, params: Params, training: Store | None) -> "ColumnChoice":
        """Return the label, weight and ignored features that `params` name. For a validation set, give `training`."""
        if not (params.label_column or params.weight_column or params.ignore_column or LEFT_OUT in store.binning):
            return cls(store.binning.get("label_index", 0))
        columns = StoreColumns(store)
        kept = {role: name for role in ("label", "weight") if (name := columns.kept_name(params, f"{role}_column"))}
        if training is None:
            return cls(columns.label(params) or 0, kept, columns.ignored(params), [], params)
        classes = cls.of(training, params, None).label_classes(training) if "label" in kept else []
        return cls(columns.label(params) or 0, kept, training_classes=classes, params=params)

    def numbers(self, store: Store, role: str) -> KeptNumbers:
        """Return the kept column that was chosen for `role`, "label" or "weight", parsed to numbers and cached."""
        known = self.training_classes if role == "label" else []
        name, missing = self.kept[role], self.params.missing_values
        parsed, key = _PARSED.setdefault(store, {}), (name, role, tuple(known), tuple(missing))
        if key not in parsed:
            parsed[key] = KeptNumbers(store, name, role, known, scratch_folder(self.params), missing)
        return parsed[key]

    def label_classes(self, store: Store) -> list[str]:
        return self.numbers(store, "label").classes if "label" in self.kept else store.binning.get("label_classes", [])


class StoreColumns:
    """A store's columns in their input order, which resolves the names and numbers in parameters such as `label`."""

    def __init__(self, store: Store) -> None:
        self._store, binning = store, store.binning
        names = list(store.features.names)
        numbers = binning.get("kept_numbers", {})
        places: list[int | str] = list(range(len(names)))
        kept = [name for name in store.kept_names if name != binning.get("label_name")]
        others: list[tuple[float, int | str]] = [(numbers.get(name, np.inf), name) for name in kept]
        others += [(number, _ROW_NUMBERS) for number in ColumnRecord.of_store(store).row_numbers]
        for number, place in sorted(others, key=lambda other: other[0]):
            places.insert(int(min(number, len(places))), place)
        self._label = min(int(binning.get("label_index", 0)), len(places)) if "label" in store.columns else None
        if self._label is not None:
            places.insert(self._label, _LABEL)
        self._places = places  # for each column: a feature's number, a kept column's name, _LABEL or _ROW_NUMBERS
        names += ["", binning.get("label_name", "")]
        self._schema = Schema("the store", len(places), [p if isinstance(p, str) else names[p] for p in places])

    def ignored(self, params: Params) -> np.ndarray:
        """Return the features that `ignore_column` excludes: that of `params`, or one that `save_binary` recorded."""
        ignored: list[int] = self._store.binning.get(LEFT_OUT, [])
        if params.ignore_column not in ("", self._store.binning.get("ignore_column")):
            columns = find_columns(self._schema, "ignore_column", params.ignore_column, self.label(params))
            ignored = list(dict.fromkeys([*ignored, *self._features(columns)]))
            if len(ignored) == len(self._store.features):
                raise ParameterError(f"ignore_column={params.ignore_column} leaves no feature to train on")
        return np.array(ignored, np.int64)

    def label(self, params: Params) -> int | None:
        """Return the position of the column that `label_column` names, else of the stored label, else None."""
        named = self._find("label_column", params.label_column, None)
        return named[0] if named else self._label

    def kept_name(self, params: Params, parameter: str) -> str | None:
        """Return the name of the kept column that `parameter`, such as "label_column", names in `params`, or None."""
        label = None if parameter == "label_column" else self.label(params)
        places = [self._places[column] for column in self._find(parameter, getattr(params, parameter), label) or ()]
        return places[0] if places and isinstance(places[0], str) else None

    def differs(self, params: Params, parameter: str) -> bool:
        """Return whether the value in `params` of `parameter`, such as "weight_column", needs the data binned again."""
        given, recorded = getattr(params, parameter), self._store.binning.get(parameter, "")
        if given == recorded or parameter == "ignore_column":
            return False
        if parameter in ("label_column", "weight_column") and self.kept_name(params, parameter):
            return False
        if parameter == "label_column":
            return bool(given) and self._find(parameter, given, None) != ([] if self._label is None else [self._label])
        columns = self._find(parameter, given, self.label(params))
        if columns is None:
            return True
        if parameter in ("id_column", "keep_columns"):
            return bool(self._features(columns))
        if parameter == "categorical_feature":
            return self._has_other_categories(self._features(columns))
        inherited = self._store.binning.get("role_features", {}).get(parameter)
        return columns != self._find(parameter, recorded, self._label) and self._features(columns) != inherited

    def repeats(self, params: Params, parameter: str, earlier: str) -> bool:
        """Return whether `params` still set `parameter`, whose value was `earlier` when the store was binned.

        `ignore_column` must include the earlier columns. For other parameters any value will do: `differs` checks it.
        """
        given = getattr(params, parameter)
        if parameter != "ignore_column" or given in ("", earlier):
            return bool(given)
        old, new = self._find(parameter, earlier, self._label), self._find(parameter, given, self.label(params))
        return old is not None and (new is None or set(old) <= set(new))

    def _has_other_categories(self, declared: list[int]) -> bool:
        """Return whether the store's categorical features differ from `declared`, text and constant features aside."""
        features = self._store.features
        is_text = [bool(values) and isinstance(values[0], str) for values in features.categories.values()]
        either_way = features.num_bins <= 1
        either_way[list(features.categories)] |= np.array(is_text, bool)
        return bool((~either_way & (np.isin(np.arange(len(features)), declared) != features.categorical)).any())

    def _find(self, parameter: str, text: str, label: int | None) -> list[int] | None:
        """Return the positions of the columns that `text`, a value of `parameter`, names, or None if one is absent."""
        if not text or (parameter == "label_column" and text == NO_LABEL):
            return []
        try:
            return find_columns(self._schema, parameter, text, label)
        except ParameterError:
            return None

    def _features(self, columns: list[int]) -> list[int]:
        return [
            place for place in (self._places[column] for column in columns) if isinstance(place, int) and place >= 0
        ]


def find_conflict(store: Store, params: Params, *, has_reference: bool, can_bin_again: bool) -> tuple[str, str] | None:
    """Return a parameter that conflicts with `store`, and its binned value as text ("with max_bin=15"), or None."""
    names = [name for name in COLUMN_PARAMETERS if name in params.given]
    if has_reference:  # The reference fixes the features and edges, so only the label and weight can conflict.
        names = [name for name in names if name in ("label_column", "weight_column")]
    columns = StoreColumns(store) if names else None
    conflicts = [name for name in names if columns and columns.differs(params, name)]
    binning = {} if has_reference else recorded_binning(store)
    conflicts += [name for name in binning if name in params.given and binning[name] != getattr(params, name)]
    # A run can leave out more features, but only binning again brings back those that binning left out.
    ignores_others = store.binning.get("ignore_column", "") not in ("", params.ignore_column)
    if can_bin_again and ignores_others and "ignore_column" in names:
        conflicts.append("ignore_column")
    for name in conflicts:
        history = show_history(name, (store.binning | binning).get(name, ""))
        if name in ("label_column", "weight_column"):
            history += f", and {_describe_kept(store)}"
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
    raise ParameterError(f"id_column={params.id_column} was given, but the store {store.path} {_describe_kept(store)}")


def _describe_kept(store: Store) -> str:
    names = ", ".join(map(quote, store.kept_names[:10])) + ", ..." * (len(store.kept_names) > 10)
    return f"keeps only {names}" if names else "keeps no columns (keep_columns)"
