"""The columns that a condition can test: a store's kept columns, its label and its weight, or any column of text."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import is_listed
from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.kept_columns import KeptReader, kept_missing_values, kept_reader
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.values.arrow_columns import as_names, as_numbers
from oocgbm.runtime.user_text import quote
from oocgbm.training_data.targets import ColumnReader

_EXACT_INTEGERS = 2.0**53


@dataclasses.dataclass(frozen=True)
class TestedColumn:
    """A column in which missing values read as null. `missing` has the further texts that mean missing there."""

    read: KeptReader
    missing: Sequence[str] = ()

    def matcher(self, values: Sequence[str]) -> ColumnReader:
        """Return a reader of the mask of rows that hold one of `values`, as text or number, or that lack a value."""
        texts = pa.array(values, pa.string())
        codes, names = as_names(texts.filter(~is_listed(texts, self.missing)))
        takes_missing, numbers = len(codes) < len(values) or np.isnan(codes).any(), as_numbers(names)[0]
        # Longer ids that differ can round to the same double.
        wanted, numbers = set(names.to_pylist()), numbers[abs(numbers) < _EXACT_INTEGERS]

        def matches(start: int, stop: int) -> np.ndarray:
            codes, texts = as_names(self.read(start, stop))
            by_code = np.array([text in wanted for text in texts.to_pylist()], bool)
            if len(numbers):
                by_code |= np.isin(as_numbers(texts)[0], numbers)
            return np.append(by_code, takes_missing)[np.nan_to_num(codes, nan=-1).astype(np.int64)]

        return matches

    def distinct(self, start: int, stop: int, most: int) -> list[str]:
        return as_names(self.read(start, stop))[1][:most].to_pylist()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NumberColumn(TestedColumn):
    """Labels or weights. Labels that were text are the `numbers` of their `classes`."""

    numbers: ColumnReader
    classes: Sequence[str]

    @classmethod
    def of(cls, numbers: ColumnReader, classes: Sequence[str]) -> TestedColumn:
        def read(start: int, stop: int) -> pa.Array:
            values = pa.array(numbers(start, stop), from_pandas=True)
            return pa.array(classes).take(values.cast(pa.int64())) if classes else values

        return cls(read, numbers=numbers, classes=classes)

    def matcher(self, values: Sequence[str]) -> ColumnReader:
        classes, takes_missing = self.classes, any(map(spells_missing, values))
        wanted = [classes.index(text.lower()) if text.lower() in classes else _number(text) for text in values]

        def matches(start: int, stop: int) -> np.ndarray:
            numbers = self.numbers(start, stop)
            return np.isin(numbers, np.array(wanted, numbers.dtype)) | (np.isnan(numbers) & takes_missing)

        return matches

    def distinct(self, start: int, stop: int, most: int) -> list[str]:
        return list(self.classes) or [f"{number:g}" for number in np.unique(self.numbers(start, stop))[:most]]


@dataclasses.dataclass(frozen=True)
class TestedTable:
    """By name, a function that opens each column. `explain` gives the error for any other name."""

    rows: int
    columns: Mapping[str, Callable[[], TestedColumn]]
    missing: Sequence[str]
    explain: Callable[[str], str]
    date_order: str | None  # of the columns that are text

    @classmethod
    def of_dataset(cls, data: DatasetBase, params: Params) -> "TestedTable":
        """Return all the rows of the store of `data`. `params` are the run's."""
        store, missing_values = data._constructed(), params.missing_values

        def of_role(role: str) -> TestedColumn:
            if role == "label" and (kept := data._kept_label()):  # Its missing labels must read as NaN.
                return _NumberColumn.of(kept.read, kept.classes)
            return _NumberColumn.of(data._column_reader(role), data._label_classes() if role == "label" else [])

        def of_kept(name: str) -> TestedColumn:
            arguments = store, name, missing_values
            return TestedColumn(kept_reader(*arguments), kept_missing_values(*arguments))

        def explain(name: str) -> str:
            found = "is a feature, which is binned" if name in store.features.names else "is not a column of the data"
            return f"{found}; rows can be chosen by {', '.join(list(columns)[:20]) or 'number only'} (see keep_columns)"

        columns = {role: partial(of_role, role) for role in ("label", "weight") if data._has_column(role)}
        if "label" in store.columns and "label_name" in store.binning:
            stored = partial(store.read_column, "label"), store.binning.get("label_classes", [])
            columns.setdefault(store.binning["label_name"], partial(_NumberColumn.of, *stored))
        columns |= {name: partial(of_kept, name) for name in store.kept_names}
        missing = [*missing_values, *ColumnRecord.of_store(store).missing_values]
        date_order = params.date_order or store.binning.get("text", {}).get("date_order")
        return cls(store.rows, columns, missing, explain, date_order)

    def column(self, name: str, subject: str) -> TestedColumn:
        """Open the column `name`, which may be spelt a little differently, as in the other parameters."""
        if (index := int(match_names([name], names := list(self.columns))[0])) == ABSENT:
            raise InputError(f"{subject}: {quote(name)} {self.explain(name)}")
        return self.columns[names[index]]()


def spells_missing(value: str) -> bool:
    return not len(as_names(pa.array([value]))[1])


def _number(text: str) -> float:
    return float(as_numbers(pa.array([text]))[0][0])
