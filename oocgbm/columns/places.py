"""Where columns go by position: which of a later table's columns are not the features of a model or a store."""

from typing import NamedTuple

from oocgbm.columns.names import columns_without, count_kept, find_kept, find_label
from oocgbm.columns.row_numbers import unnamed_columns
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.readers.source import Source


class Places(NamedTuple):
    """Of the training table's columns that are no features."""

    label: int = 0
    left_out: tuple[int, ...] = ()  # as in `ColumnRecord`

    def label_beside(self, others: int) -> int:
        """The label's place in a table that has only so many of the columns `left_out`."""
        return self.label - max(sum(number < self.label for number in self.left_out) - others, 0)

    def may_be_left_out(self) -> bool:
        """Whether a single spare column would be in another place if it were not the label."""
        return any(number - before != self.label_beside(0) for before, number in enumerate(self.left_out))


NO_PLACES = Places()


def find_spare_columns(source: Source, params: Params, features: int, places: Places) -> tuple[int | None, list[int]]:
    """The label, and the other columns that are no features. As in LightGBM, a file may still have its label."""
    if source.is_bare_matrix and not source.is_files and source.schema.width == features:
        return None, []
    schema, given = source.schema, count_kept(source.schema, params)
    unnamed = unnamed_columns(schema) if schema.width > features + given else []
    spare = schema.width - features - len(unnamed)
    may_have_label = bool(source.is_files or params.label_column)
    has_no_label = not may_have_label or params.label_column == NO_LABEL
    label, left_out = None, () if schema.starts_with_label else places.left_out
    if may_have_label and spare == given + 1 and not (has_no_label and not given and len(left_out) == 1):
        label = _spare_label(source, params, places, given, unnamed)
    elif left_out and given < spare == len(left_out) + (not has_no_label):
        # The table has the layout of the training data.
        label = None if has_no_label else find_label(schema, params, default=min(places.label, schema.width - 1))
        columns = columns_without(schema.width, label)
        return label, [int(columns[number]) for number in left_out if number < len(columns)]
    return label, [*unnamed, *find_kept(schema, params, label)[0].values()]


def _spare_label(source: Source, params: Params, places: Places, given: int, unnamed: list[int]) -> int | None:
    schema = source.schema
    if params.label_column or schema.starts_with_label:
        return find_label(schema, params, default=None)
    named = columns_without(schema.width, *unnamed)
    place = places.label_beside(given)
    if schema.names is None and (place >= len(named) or (not given and places.may_be_left_out())):
        raise InputError(
            f"{schema.origin} has one column more than there are features, and no names to tell whether it is the "
            "label or an id; give its number as label= or id_column="
        )
    return int(named[min(place, len(named) - 1)])
