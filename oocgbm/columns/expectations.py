"""Holds a table to what a store or a model records of its columns. Binning and prediction read every block here."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.readers.precedent import missing_numbers, shared_missing_values
from oocgbm.readers.source import Batch, ColumnKind, Part, ReadLimits, ReadRules, Source, host_columns, is_on_gpu

_NUMBER_KINDS = (ColumnKind.NUMBER, ColumnKind.BOOLEAN)
_UNSETTLED_KINDS = (ColumnKind.EMPTY, ColumnKind.TEXT)


class Categories(NamedTuple):
    names: pa.Array
    ignores_case: bool


class _MissingNumbers(NamedTuple):
    numbers: np.ndarray
    applies: np.ndarray  # bool, by the source's column


@dataclasses.dataclass(frozen=True, eq=False)
class Expectations:
    """The keys are the source's column numbers. It pickles, and by default expects nothing."""

    missing_words: tuple[str, ...] = ()
    missing_numbers: Sequence[_MissingNumbers] = ()
    # The columns of dates that should have numbers, or the reverse, with the error for any value in them.
    misfits: Mapping[int, str] = dataclasses.field(default_factory=dict)
    kinds: Mapping[int, ColumnKind] = dataclasses.field(default_factory=dict)  # as `ReadRules.expected`
    categories: Mapping[int, Categories] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        source: Source,
        record: ColumnRecord,
        features: np.ndarray,
        columns: np.ndarray,
        *,
        is_numerical: np.ndarray,
        names: Mapping[int, Sequence[str]],
        coded: Sequence[int] = (),
    ) -> Self:
        """The record's `features` are in the source's `columns`.

        `is_numerical` marks those of them that were numbers or dates. `names` has the categories by feature, and the
        features `coded` come as the codes of a frame's categories, which are never taken for missing values.
        """
        categories = known_categories(record, features, columns, names)
        is_coded = np.isin(features, coded)
        is_typed = (
            is_numerical
            & ~np.isin(features, list(names))
            & ~is_coded
            & ~np.isin(features, record.untyped)
            & record.has_kinds
        )
        # A matrix without types can only hold a date as its seconds.
        is_typed &= not source.holds_codes
        misfits, kinds = _expect_kinds(source, columns[is_typed], np.isin(features[is_typed], record.dates))
        numbers = _expect_missing(source, record, features, columns, columns[is_coded])
        return cls(shared_missing_values(record), numbers, misfits, kinds, categories)

    def batches(self, part: Part, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        """As `Part.blocks`."""
        rules = dataclasses.replace(
            rules, missing=self.missing_words, expected=self.kinds, will_be_copied=bool(self.missing_numbers)
        )
        is_number = ~np.isin(columns, list(rules.as_text))
        masks = [(numbers, np.flatnonzero(applies[columns] & is_number)) for numbers, applies in self.missing_numbers]
        misfits = np.flatnonzero(np.isin(columns, list(self.misfits)) & is_number)
        for block in part.batches(columns, limits, rules):
            for numbers, indices in masks:
                block = _without_numbers(block, numbers, block.positions[indices])
            if len(misfits):
                rows, indices = np.nonzero(~np.isnan(host_columns(block.values, block.positions[misfits])))
                if len(rows):
                    raise InputError(f"{block.place(int(rows[0]))}, {self.misfits[columns[misfits[indices[0]]]]}")
            yield self._respelt(block, columns) if self.categories else block
            del block  # the next one may need its memory

    def _respelt(self, block: Batch, columns: np.ndarray) -> Batch:
        from oocgbm.readers.values.category_names import respell

        dictionaries = {
            index: respell(names, *self.categories[columns[index]]) if columns[index] in self.categories else names
            for index, names in block.dictionaries.items()
        }
        return dataclasses.replace(block, dictionaries=dictionaries)


NO_EXPECTATIONS = Expectations()


def known_categories(
    record: ColumnRecord, features: np.ndarray, columns: np.ndarray, names: Mapping[int, Sequence[str]]
) -> dict[int, Categories]:
    """The `names` of those `features` that have any, by their `columns`."""
    has_names, caseless = np.isin(features, list(names)), set(record.caseless.tolist())
    return {
        column: Categories(pa.array(names[feature], pa.large_string()), feature in caseless)
        for feature, column in zip(features[has_names].tolist(), columns[has_names].tolist(), strict=True)
    }


def _expect_kinds(
    source: Source, columns: np.ndarray, is_date: np.ndarray
) -> tuple[dict[int, str], dict[int, ColumnKind]]:
    found = source.schema.all_kinds()[columns]
    is_misfit = np.where(is_date, np.isin(found, _NUMBER_KINDS), found == ColumnKind.DATE)
    problems = (
        "it holds dates or times, but the training data had plain numbers there; write them as those numbers",
        "it holds plain numbers, but the training data had dates or times there; write them as such, as in 2024-01-31",
    )
    misfits = {
        column: f"{source.schema.describe(column)}: {problems[date]}"
        for column, date in zip(columns[is_misfit].tolist(), is_date[is_misfit].tolist(), strict=True)
    }
    is_open = np.isin(found, _UNSETTLED_KINDS)
    pairs = zip(columns[is_open].tolist(), is_date[is_open].tolist(), strict=True)
    return misfits, {column: ColumnKind.DATE if date else ColumnKind.NUMBER for column, date in pairs}


def _expect_missing(
    source: Source, record: ColumnRecord, features: np.ndarray, columns: np.ndarray, exempt: np.ndarray
) -> list[_MissingNumbers]:
    # The readers of text files have applied the values that all columns share.
    if not record.other_missing_values and (source.text_bytes is not None or not record.missing_values):
        return []
    lists, which = record.missing_values_of(features)
    by_column = np.zeros(source.schema.width, np.int64)
    by_column[columns] = which
    by_column[np.isin(source.schema.all_kinds(), (ColumnKind.DATE, ColumnKind.BOOLEAN))] = -1
    by_column[exempt] = -1
    found = [(missing_numbers(values), by_column == index) for index, values in enumerate(lists)]
    return [_MissingNumbers(some[~np.isnan(some)], applies) for some, applies in found if not np.isnan(some).all()]


def _without_numbers(block: Batch, numbers: np.ndarray, positions: np.ndarray) -> Batch:
    """The block's values may be the user's own array, so they are copied."""
    values = block.values
    with np.errstate(over="ignore"), values.device if is_on_gpu(values) else contextlib.nullcontext():
        # A column of float32 holds -999.9 rounded, even once it has been widened.
        rounded = numbers[numbers != np.floor(numbers)].astype(np.float32)
        chosen, is_changed = values[:, positions], False
        for number in np.union1d(numbers, rounded).astype(values.dtype):
            if (is_missing := chosen == number).any():
                chosen[is_missing], is_changed = np.nan, True
        if not is_changed:
            return block
        values = values.copy()
        values[:, positions] = chosen
    return dataclasses.replace(block, values=values)
