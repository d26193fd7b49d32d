"""Refuses a run whose data would silently give a wrong model or a wrong metric."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import is_listed
from oocgbm.datasets.base import DatasetBase
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params.kinds import NO_LABEL
from oocgbm.readers.precedent import missing_numbers
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowSelection
from oocgbm_storage import Store


def check_missing_values(
    store: Store, name: str, given: Sequence[str], stored_columns: Sequence[str], rows: RowSelection
) -> None:
    """Refuse `missing_values` that the store was binned without, if its binned data may hold one of them.

    That data is the features, and the `stored_columns` (such as the label) in `rows`. Only kept columns can take new
    missing values. `name` is what the message calls the store.
    """
    if not given:
        return
    is_recorded = is_listed(pa.array(given), ColumnRecord.of_store(store).missing_values)
    for value in np.array(given)[~is_recorded].tolist():
        for holder in _holders(store, value, stored_columns, rows):
            raise ParameterError(
                f"missing_values={','.join(given)} was given, but {name} was binned with {quote(value)} as an "
                f"ordinary value, and {holder} it: bin the data again with missing_values, or leave it out and "
                f"choose rows with rows=COLUMN!={value}"
            )


def check_validation_columns(training: DatasetBase, validation: DatasetBase, name: str) -> None:
    """Refuse a validation set, called `name`, that lacks the training data's weights or initial scores."""
    for column, words in (("weight", "weights"), ("init_score", "initial scores")):
        # Weights in an array or a side file often only balance the training rows, and are left out on purpose.
        is_needed = training._has_column(column) and (column == "init_score" or _is_from_table(training, column))
        if is_needed and not validation._has_column(column) and not _was_declined(validation, column):
            raise InputError(
                f"{name} has no {words}, but the training data has{_describe_origin(training, column)}; give it "
                f"{words} too, or to validate without them bin it with reference= and {column}_column=none"
            )


def _was_declined(data: DatasetBase, column: str) -> bool:
    """Return whether the user has said that `data` is to have no such column."""
    parameter = f"{column}_column"
    said = (data._constructed().binning.get(parameter), getattr(data._own_params(), parameter))
    return column in data._dropped or NO_LABEL in said


def _is_from_table(data: DatasetBase, column: str) -> bool:
    binning, parameter = data._constructed().binning, f"{column}_column"
    is_named = binning.get(parameter, "") not in ("", NO_LABEL) or parameter in binning.get("role_features", {})
    return is_named and data._is_as_stored(column)


def _describe_origin(data: DatasetBase, column: str) -> str:
    given = data._constructed().binning.get(f"{column}_column")
    return f" {column}_column={given}" if given and _is_from_table(data, column) else ""


def _holders(store: Store, value: str, stored_columns: Sequence[str], rows: RowSelection) -> Iterator[str]:
    """Yield the words for each column or feature that holds `value`, or may hold it."""
    table, number = store.features, missing_numbers([value])[0]
    for column in stored_columns:
        classes = store.binning.get("label_classes", []) if column == "label" else []
        wanted = classes.index(value) if value in classes else np.nan if classes else number
        matches = (rows.mask(*bounds) & (store.read_column(column, *bounds) == wanted) for bounds in rows.row_ranges())
        if any(map(np.any, matches)):
            yield f"its {column} holds"
    for feature in np.flatnonzero(~table.categorical & (table.minimum <= number) & (number <= table.maximum))[:1]:
        yield f"the feature {quote(table.names[feature])} may hold"
    categories = [str(category) for values in table.categories.values() for category in values]
    owners = np.repeat(list(table.categories), [len(values) for values in table.categories.values()])
    for feature in owners[is_listed(pa.array(categories, pa.string()), [value])][:1]:
        yield f"the feature {quote(table.names[feature])} holds"
