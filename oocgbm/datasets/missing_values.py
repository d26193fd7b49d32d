"""What a run's `missing_values` mean on a store that was binned without them: only its kept columns can follow."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.missing_cells import is_listed
from oocgbm.errors import ParameterError
from oocgbm.model.column_record import ColumnRecord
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
        if any((rows.mask(*piece) & (store.read_column(column, *piece) == wanted)).any() for piece in rows.pieces()):
            yield f"its {column} holds"
    for feature in np.flatnonzero(~table.categorical & (table.minimum <= number) & (number <= table.maximum))[:1]:
        yield f"the feature {quote(table.names[feature])} may hold"
    categories = [str(category) for values in table.categories.values() for category in values]
    owners = np.repeat(list(table.categories), [len(values) for values in table.categories.values()])
    for feature in owners[is_listed(pa.array(categories, pa.string()), [value])][:1]:
        yield f"the feature {quote(table.names[feature])} holds"
