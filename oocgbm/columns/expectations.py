"""Makes every batch of binning and prediction use the training data's missing values, spellings and alleles."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.readers.packed_genotypes import CODE_VALUES, FLIPPED, MISSING, PackedGenotypes
from oocgbm.readers.precedent import missing_numbers, shared_missing_values
from oocgbm.readers.source import Batch, ColumnKind, Part, ReadLimits, ReadRules, Source, host_columns, is_on_gpu
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.values.category_names import respell

_NUMBER_KINDS = (ColumnKind.NUMBER, ColumnKind.BOOLEAN)
_UNSETTLED_KINDS = (ColumnKind.EMPTY, ColumnKind.TEXT)


class Categories(NamedTuple):
    """The known categories of a text column, and whether a value matches them regardless of letter case."""

    names: pa.Array
    ignores_case: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Expectations:
    """The missing values, kinds (number or date) and categories to read a source's columns with, by column number."""

    missing_words: tuple[str, ...] = ()  # the `missing_values` that all columns share
    # Numbers that stand for a missing value, each list with a mask of the columns in which they do.
    missing_numbers: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    # For each column that has dates but should have numbers, or the reverse: the error for any value in it.
    misfits: Mapping[int, str] = dataclasses.field(default_factory=dict)
    kinds: Mapping[int, ColumnKind] = dataclasses.field(default_factory=dict)  # as `ReadRules.expected`
    categories: Mapping[int, Categories] = dataclasses.field(default_factory=dict)
    is_flipped: np.ndarray | None = None  # marks the columns of `Source.flipped`, if there are any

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
        """Returns how to read `source` like the training data in `record`. Feature `features[i]` is in `columns[i]`.

        `is_numerical` marks the features that were numbers or dates. `names` has the categories of each text feature.
        The features in `coded` come as pandas category codes, which are never taken for missing values.
        """
        categories = known_categories(record, features, columns, names)
        is_coded = np.isin(features, coded)
        is_typed = is_numerical & ~is_coded & ~np.isin(features, list(names)) & ~np.isin(features, record.untyped)
        # A matrix without types can only hold a date as its seconds.
        is_typed &= record.has_kinds and not source.holds_codes
        misfits, kinds = _expect_kinds(source, columns[is_typed], np.isin(features[is_typed], record.dates))
        numbers = _expect_missing(source, record, features, columns, columns[is_coded])
        is_flipped = np.isin(np.arange(source.schema.width), source.flipped) if len(source.flipped) else None
        return cls(shared_missing_values(record), numbers, misfits, kinds, categories, is_flipped)

    def batches(self, part: Part, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        """Yields a part's batches, with missing values as NaN and categories spelt as in training.

        Dates in a column that had numbers in training are an error, and so is the reverse.
        """
        rules = dataclasses.replace(
            rules, missing=self.missing_words, expected=self.kinds, will_be_copied=bool(self.missing_numbers)
        )
        is_number = ~np.isin(columns, list(rules.as_text))
        masks = [(numbers, np.flatnonzero(applies[columns] & is_number)) for numbers, applies in self.missing_numbers]
        misfits = np.flatnonzero(np.isin(columns, list(self.misfits)) & is_number)
        marks: list[np.ndarray] = []  # for sparse batches: the columns of the values that each of `masks` applies to
        flipped = np.flatnonzero(self.is_flipped is not None and self.is_flipped[columns] & is_number)
        for batch in part.batches(columns, limits, rules):
            batch = _with_other_alleles(batch, np.unique(batch.positions[flipped])) if len(flipped) else batch
            for number, (numbers, indices) in enumerate(masks):
                if isinstance(batch.values, PackedGenotypes):
                    codes = np.where(np.isin(CODE_VALUES, numbers), MISSING, np.arange(len(CODE_VALUES)))
                    batch.values.recode(batch.positions[indices], codes)
                    continue
                if not isinstance(batch.values, SparseRows):
                    batch = _without_numbers(batch, numbers, batch.positions[indices])
                    continue
                if number == len(marks):
                    marks.append(np.bincount(batch.positions[indices], minlength=batch.values.width) > 0)
                batch = dataclasses.replace(batch, values=_without_entries(batch.values, numbers, marks[number]))
            if len(misfits) and isinstance(batch.values, PackedGenotypes):
                raise InputError(f"{batch.place(0)}, {self.misfits[columns[misfits[0]]]}")
            if len(misfits):
                rows, indices = np.nonzero(~np.isnan(host_columns(batch.values, batch.positions[misfits])))
                if len(rows):
                    raise InputError(f"{batch.place(int(rows[0]))}, {self.misfits[columns[misfits[indices[0]]]]}")
            yield self._respelt(batch, columns) if self.categories else batch
            del batch  # the next one may need its memory

    def _respelt(self, batch: Batch, columns: np.ndarray) -> Batch:
        dictionaries = {
            index: respell(names, *self.categories[columns[index]]) if columns[index] in self.categories else names
            for index, names in batch.dictionaries.items()
        }
        return dataclasses.replace(batch, dictionaries=dictionaries)


def known_categories(
    record: ColumnRecord, features: np.ndarray, columns: np.ndarray, names: Mapping[int, Sequence[str]]
) -> dict[int, Categories]:
    """Returns the `Categories` of each text feature in `names`, keyed by column: `features[i]` is in `columns[i]`."""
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
) -> list[tuple[np.ndarray, np.ndarray]]:
    # The readers of text files have applied the values that all columns share.
    if not record.other_missing_values and (source.text_bytes is not None or not record.missing_values):
        return []
    lists, which = record.missing_values_of(features)
    by_column = np.zeros(source.schema.width, np.int64)
    by_column[columns] = which
    by_column[np.isin(source.schema.all_kinds(), (ColumnKind.DATE, ColumnKind.BOOLEAN))] = -1
    by_column[exempt] = -1
    found = [(missing_numbers(values), by_column == index) for index, values in enumerate(lists)]
    return [(some[~np.isnan(some)], applies) for some, applies in found if not np.isnan(some).all()]


def _with_other_alleles(batch: Batch, positions: np.ndarray) -> Batch:
    """Returns the batch with the copies of the other allele in the columns `positions`, which hold genotypes."""
    if isinstance(batch.values, PackedGenotypes):
        batch.values.recode(positions, FLIPPED)
        return batch
    values = batch.values.copy("K")
    values[:, positions] = 2 - values[:, positions]
    return dataclasses.replace(batch, values=values)


def _as_stored(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns the values that stand for `numbers` in an array. Float32 holds -999.9 rounded, even once widened."""
    with np.errstate(over="ignore"):
        return np.union1d(numbers, numbers[numbers != np.floor(numbers)].astype(np.float32)).astype(dtype)


def _without_entries(rows: SparseRows, numbers: np.ndarray, applies: np.ndarray) -> SparseRows:
    """Returns sparse `rows` with NaN for `numbers`, in the columns that `applies` marks. An absent cell counts as 0."""
    stored, nan_fill = _as_stored(numbers, rows.values.dtype), rows.nan_fill
    if 0 in stored:
        nan_fill = applies if nan_fill is None else applies | nan_fill
    values = np.where(np.isin(rows.values, stored) & applies[rows.columns], np.nan, rows.values)
    return dataclasses.replace(rows, values=values, nan_fill=nan_fill)


def _without_numbers(batch: Batch, numbers: np.ndarray, positions: np.ndarray) -> Batch:
    """Returns the batch with NaN for `numbers` in the columns `positions`. The user's array is copied, not changed."""
    values = batch.values
    with values.device if is_on_gpu(values) else contextlib.nullcontext():
        chosen, is_changed = values[:, positions], False
        for number in _as_stored(numbers, values.dtype):
            if (is_missing := chosen == number).any():
                chosen[is_missing], is_changed = np.nan, True
        if not is_changed:
            return batch
        values = values.copy()
        values[:, positions] = chosen
    return dataclasses.replace(batch, values=values)
