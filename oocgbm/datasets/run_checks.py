"""What a run's `missing_values` mean on a store that was binned without them: only its kept columns can follow."""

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
    """Refuses a value that a feature may hold, or that one of `stored_columns`, such as the label, holds in `rows`."""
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


def _holders(store: Store, value: str, stored_columns: Sequence[str], rows: RowSelection) -> Iterator[str]:
    table, number = store.features, missing_numbers([value])[0]
    for column in stored_columns:
        classes = store.binning.get("label_classes", []) if column == "label" else []
        wanted = classes.index(value) if value in classes else np.nan if classes else number
        if any(
            (rows.mask(*piece) & (store.read_column(column, *piece) == wanted)).any() for piece in rows.row_ranges()
        ):
            yield f"its {column} holds"
    for feature in np.flatnonzero(~table.categorical & (table.minimum <= number) & (number <= table.maximum))[:1]:
        yield f"the feature {quote(table.names[feature])} may hold"
    categories = [str(category) for values in table.categories.values() for category in values]
    owners = np.repeat(list(table.categories), [len(values) for values in table.categories.values()])
    for feature in owners[is_listed(pa.array(categories, pa.string()), [value])][:1]:
        yield f"the feature {quote(table.names[feature])} holds"


_WORDS = {"weight": "weights", "init_score": "initial scores"}


def check_validation_columns(training: DatasetBase, validation: DatasetBase, name: str) -> None:
    """`name` is what messages call the validation set."""
    for column, words in _WORDS.items():
        # Weights in an array or a side file often only balance the training rows, and are left out on purpose.
        is_needed = training._has_column(column) and (column == "init_score" or _is_from_table(training, column))
        if is_needed and not validation._has_column(column) and not _has_none(validation, column):
            raise InputError(
                f"{name} has no {words}, but the training data has{_describe_origin(training, column)}; give it "
                f"{words} too, or to validate without them bin it with reference= and {column}_column=none"
            )


def _has_none(data: DatasetBase, column: str) -> bool:
    """Whether the user has said so."""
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
