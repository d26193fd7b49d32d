"""Finds a model's features among the columns of a table or a store, by name or else by position."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.columns.names import columns_without, count_kept, find_kept, find_label, match_by_name, own_id
from oocgbm.columns.row_numbers import unnamed_columns
from oocgbm.columns.stored_variants import check_stored_variants
from oocgbm.errors import InputError
from oocgbm.model import Model
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.recorded import recorded_lists
from oocgbm.params.table import KEEPING_PARAMETERS
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.precedent import Precedent, missing_numbers
from oocgbm.readers.source import Part, Schema, Source, has_own_names
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store

_REMEDY = "bin the data with `bin input_model=` this model, or with reference= its training store"


class TrainingLayout(NamedTuple):
    """The positions of the training table's columns that were not features: label, kept columns and row numbers."""

    label: int = 0
    left_out: tuple[int, ...] = ()  # the kept columns and row numbers, numbered without the label

    def label_beside(self, others: int) -> int:
        """Returns the label's position in a table that has just `others` of the `left_out` columns, the first ones."""
        return self.label - max(sum(number < self.label for number in self.left_out) - others, 0)

    def may_be_left_out(self) -> bool:
        """Returns whether the position of a table's only non-feature column is in doubt.

        That column may be the label or one of `left_out`. If their positions differ, so do those of the features.
        """
        return any(number - before != self.label_beside(0) for before, number in enumerate(self.left_out))


class PresentColumns(Mapping[int, int]):
    """Maps the numbers of a model's features to the columns of a table, leaving out the features that it lacks."""

    def __init__(self, found: np.ndarray) -> None:
        """`found` has each feature's column, or ABSENT."""
        self._found, self.features = found, np.flatnonzero(found != ABSENT)
        self.columns = found[self.features]

    def __getitem__(self, feature: int) -> int:
        if not 0 <= feature < len(self._found) or self._found[feature] == ABSENT:
            raise KeyError(feature)
        return int(self._found[feature])

    def __iter__(self) -> Iterator[int]:
        return map(int, self.features)

    def __len__(self) -> int:
        return len(self.features)

    def features_in(self, columns: Collection[int]) -> list[int]:
        """Returns the features that are in any of `columns`, ascending."""
        return self.features[np.isin(self.columns, list(columns))].tolist()


def find_model_columns(
    source: Source, params: Params, names: Sequence[str], used: np.ndarray, layout: TrainingLayout
) -> np.ndarray:
    """Returns the source's column for each feature number in `used`. `names` are all the model's feature names."""
    schema = source.schema
    if schema.names is not None and has_own_names(names):
        return match_by_name(schema.origin, schema.names, names, used, "the model")[used]
    label, spare = _find_spare_columns(source, params, len(names), layout)
    slots = columns_without(schema.width, label, *spare)
    if len(slots) == len(names):
        return slots[used]
    problem = f"{schema.origin} has {schema.width} columns, but the model has {len(names)} features"
    if len(slots) < len(names) and (absent := used[used >= len(slots)]).size:
        problem += f", and uses {quote(names[absent[0]])} (number {absent[0]}, counting from 0)"
    elif source.is_files:
        problem += "; name the columns that are neither the label nor features in id_column or keep_columns"
    raise InputError(problem)


def find_id_column(source: Source, params: Params, features: int, layout: TrainingLayout) -> tuple[str, int] | None:
    """Returns the name and position of the table's id, or None if it has none. `features` counts the model's."""
    if not (params.id_column or own_id(source.schema)):
        return None
    is_named = not params.id_column or params.id_column.startswith(BY_NAME)
    label = None if is_named else _find_spare_columns(source, params, features, layout)[0]
    kept, id_name = find_kept(
        source.schema, params.updated(dict.fromkeys(("keep_columns", *KEEPING_PARAMETERS), "")), label
    )
    assert id_name is not None
    return id_name, kept[id_name]


def find_model_features(model: Model, origin: str, names: Sequence[str], used: np.ndarray) -> np.ndarray:
    """Returns the index in a store's feature `names` of each `used` model feature, or an error that names `origin`."""
    return find_model_columns(_table_of_features(origin, names), Params(), model.feature_names, used, TrainingLayout())


def present_features(model: Model, origin: str, names: Sequence[str]) -> PresentColumns:
    """Maps the model's feature numbers to indices in a store's feature `names`, leaving out any that are absent."""
    return present_columns(_table_of_features(origin, names), Params(), model.feature_names, TrainingLayout())


def present_columns(source: Source, params: Params, names: Sequence[str], layout: TrainingLayout) -> PresentColumns:
    """Maps the numbers of a model's features, called `names`, to the source's columns, leaving out absent ones."""
    with contextlib.suppress(InputError):
        return PresentColumns(find_model_columns(source, params, names, np.arange(len(names)), layout))
    return PresentColumns(match_names(names, source.schema.names or ()))


def check_same_meaning(model: Model, store: Store, store_name: str, params: Params) -> None:
    """Refuses a store whose features differ from the model's in being dates, in missing values or in alleles."""
    table, trained, stored = store.outline(), Precedent.of_model(model).record, ColumnRecord.of_store(store)
    used = np.unique(model.join_trees("split_feature", np.int64))
    columns = find_model_features(model, store_name, table.names, used)
    check_stored_variants(trained.variants, model.column_names or model.feature_names, used, store, columns, params)

    def refuse(failing: np.ndarray, cause: str) -> None:
        for feature in used[failing][:1].tolist():
            raise misfit_error(model, store_name, feature, cause)

    is_typed = ~np.isin(used, trained.untyped) & ~np.isin(columns, stored.untyped)
    is_typed &= trained.has_kinds and stored.has_kinds
    wants_dates, has_dates = np.isin(used, trained.dates), np.isin(columns, stored.dates)
    refuse(is_typed & wants_dates & ~has_dates, "it takes dates or times, but the store has plain numbers")
    refuse(is_typed & ~wants_dates & has_dates, "it takes plain numbers, but the store has dates or times")
    model_lists, model_which = trained.missing_values_of(used)
    stored_lists, stored_which = stored.missing_values_of(columns)
    has_numbers = ~table.categorical[columns] & ~has_dates & ~np.isin(columns, list(recorded_lists(store)))
    for index, values in enumerate(model_lists):
        for number in missing_numbers(values).tolist():
            is_applied = np.array([number in missing_numbers(some) for some in stored_lists])[stored_which]
            is_in_range = (table.minimum[columns] <= number) & (number <= table.maximum[columns])
            cause = f"it has missing_values={number:g}, but the store was binned without that"
            refuse((model_which == index) & has_numbers & is_in_range & ~is_applied, cause)


def misfit_error(model: Model, store_name: str, feature: int, cause: str) -> InputError:
    """Returns the error that the model cannot be applied to a store, because of `cause` in the model's `feature`."""
    name = quote(model.feature_names[feature])
    return InputError(f"the model does not fit {store_name}: on feature {name}, {cause}; {_REMEDY}")


def _table_of_features(origin: str, names: Sequence[str]) -> Source:
    """Returns an empty table whose columns are a store's feature `names`, so that `find_model_columns` can be used."""
    parts: list[Part] = []
    return Source(Schema(origin, len(names), names if has_own_names(names) else None), lambda: (part for part in parts))


def _find_spare_columns(
    source: Source, params: Params, features: int, layout: TrainingLayout
) -> tuple[int | None, list[int]]:
    """Returns the label's column (or None) and the other non-feature columns. The model has `features` features."""
    if source.is_bare_matrix and not source.is_files and source.schema.width == features:
        return None, []
    schema, given = source.schema, count_kept(source.schema, params)
    unnamed = unnamed_columns(schema) if schema.width > features + given else []
    spare = schema.width - features - len(unnamed)
    may_have_label = bool(source.is_files or params.label_column)
    has_no_label = not may_have_label or params.label_column == NO_LABEL
    label, left_out = None, () if schema.starts_with_label else layout.left_out
    if may_have_label and spare == given + 1 and not (has_no_label and not given and len(left_out) == 1):
        label = _spare_label(source, params, layout, given, unnamed)
    elif left_out and given < spare == len(left_out) + (not has_no_label):
        # The table has the layout of the training data.
        label = None if has_no_label else find_label(schema, params, default=min(layout.label, schema.width - 1))
        columns = columns_without(schema.width, label)
        return label, [int(columns[number]) for number in left_out if number < len(columns)]
    return label, [*unnamed, *find_kept(schema, params, label)[0].values()]


def _spare_label(source: Source, params: Params, layout: TrainingLayout, given: int, unnamed: list[int]) -> int | None:
    schema = source.schema
    if params.label_column or schema.starts_with_label:
        return find_label(schema, params, default=None)
    named = columns_without(schema.width, *unnamed)
    place = layout.label_beside(given)
    if schema.names is None and (place >= len(named) or (not given and layout.may_be_left_out())):
        raise InputError(
            f"{schema.origin} has one column more than there are features, and no names to tell whether it is the "
            "label or an id; give its number as label= or id_column="
        )
    return int(named[min(place, len(named) - 1)])
