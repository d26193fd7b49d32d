"""Takes the row columns from a batch, and checks them: labels, weights, initial scores, query ids, kept columns."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.columns.labels import LabelTexts, encode_text_label, read_text_labels
from oocgbm.columns.plink_raw import check_phenotypes, is_plink_phenotype
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.source import BadRow, Batch, ColumnKind, Source, host_columns, is_on_gpu
from oocgbm.readers.typed.matrix import TEXT_KINDS
from oocgbm.readers.values.arrow_columns import as_names, as_one_array, kind_of
from oocgbm.readers.values.strings import PLAIN, Spelling, as_words, read_numbers
from oocgbm_storage.locations import Location

MOST_LISTED_ROWS = 5
_SKIPPING = ", or give missing_label=skip when binning"
_NO_SKIPPING = ". Rows that are binned already cannot be skipped, so give other labels, or the raw data"


@dataclasses.dataclass
class RowValues:
    """One batch's labels, weights, initial scores, query ids and kept columns, and which of its rows were skipped."""

    rows: int
    keep: np.ndarray | None  # marks the rows of the batch that stay; None if all do
    numbers: dict[str, np.ndarray]  # float64: "label" and "weight" [rows], "init_score" [rows, K]
    place: str  # names the batch's first row in messages
    path: Location | None
    label_texts: LabelTexts | None = None  # where the label is read as text
    query_ids: pa.Array | None = None
    kept: dict[str, pa.Array] = dataclasses.field(default_factory=dict)
    bad_rows: Sequence[BadRow] = ()
    unlabelled: Sequence[str] = ()  # the places of the first few rows that `keep` leaves out


class RowColumns:
    """Extracts and checks each batch's row columns, except the roles in `given`, which the caller has as arrays."""

    def __init__(self, source: Source, roles: ColumnRoles, params: Params, given: Collection[str] = ()) -> None:
        wanted: dict[str, Sequence[Any]] = {
            "label": [roles.label],
            "weight": [roles.weight],
            "group": [roles.group],
            "init_score": list(roles.init_scores),
        }
        found = {name: columns for name, columns in wanted.items() if columns and None not in columns}
        self._columns_by_role = {name: columns for name, columns in found.items() if name not in given}
        self._given = frozenset(given)
        missing_values = tuple(source.text_options.get("missing_values", params.missing_values))
        # An id is never missing, whatever it looks like.
        self._missing_by_kept = {name: () if name == roles.id_name else missing_values for name in roles.kept}
        # The caller must ask the source for these columns last, after the features.
        self.columns = np.unique([column for columns in self._columns_by_role.values() for column in columns]).astype(
            np.int64
        )
        self.verbatim = tuple(roles.kept.values())
        self.may_skip = params.missing_label == "skip" and "label" not in given
        self._is_plink_label = "label" in self._columns_by_role and is_plink_phenotype(source.schema, roles.label)

    def take(self, batch: Batch) -> RowValues:
        values = RowValues(batch.rows, None, {}, "", batch.path, bad_rows=batch.bad_rows)
        if batch.rows == 0:
            return values
        values.place = batch.place(0)
        batch, texts = self._with_label_codes(batch)
        numbers, place = self._numbers(batch), batch.place
        if self.may_skip and "label" in numbers and (missing := np.isnan(numbers["label"])).any():
            staying = np.flatnonzero(~missing)
            values.keep, values.rows = ~missing, len(staying)
            values.unlabelled = [batch.place(row) for row in np.flatnonzero(missing)[:MOST_LISTED_ROWS].tolist()]
            numbers = {name: column[staying] for name, column in numbers.items()}
            place = lambda row: batch.place(int(staying[row]))  # noqa: E731
        if values.rows == 0:
            return values

        def staying_rows(array: pa.Array) -> pa.Array:
            return array if values.keep is None else array.filter(values.keep)

        if (codes := numbers.pop("group", None)) is not None:
            values.query_ids = batch.dictionaries[self._index(batch, "group")].take(_checked_codes(codes, place))
        elif batch.query_ids is not None and "group" not in self._given:
            values.query_ids = staying_rows(batch.query_ids)
            if values.query_ids.null_count:
                _checked_codes(np.where(values.query_ids.is_null(), np.nan, 0), place)
        if texts is not None:
            codes = checked_row_column("label", numbers["label"], place)
            numbers["label"], values.label_texts = read_text_labels(texts, codes, place)
        if self._is_plink_label:
            check_phenotypes(numbers["label"], place)
        values.numbers = {name: checked_row_column(name, column, place) for name, column in numbers.items()}
        for (name, missing_values), array in zip(self._missing_by_kept.items(), batch.verbatim, strict=True):
            values.kept[name] = without_missing(staying_rows(array), missing_values)
        return values

    def _with_label_codes(self, batch: Batch) -> tuple[Batch, pa.Array | None]:
        """Returns the batch, with any text labels as indices, and the texts that they index (None for numbers)."""
        if "label" in self._columns_by_role:
            return batch, batch.dictionaries.get(self._index(batch, "label"))
        if batch.label is None or "label" in self._given or batch.label.dtype.kind not in TEXT_KINDS:
            return batch, None
        # A batch in which every label is missing has no type to go by.
        codes, texts = encode_text_label(batch.label) or (_objects_as_numbers(batch), None)
        return dataclasses.replace(batch, label=codes), texts

    def _index(self, batch: Batch, role: str, nth: int = 0) -> int:
        """Returns the index in `batch.positions` of the `nth` column that has this `role`, such as "label"."""
        first = len(batch.positions) - len(self.columns)
        return first + int(np.searchsorted(self.columns, self._columns_by_role[role][nth]))

    def _numbers(self, batch: Batch) -> dict[str, np.ndarray]:
        beside = {"label": batch.label, "weight": batch.weight}
        numbers = {name: _on_host(v) for name, v in beside.items() if v is not None and name not in self._given}
        for name, columns in self._columns_by_role.items():
            if name in numbers:
                raise InputError(f"the {name} is given twice: beside the batch, and as {name}_column")
            indices = [self._index(batch, name, nth) for nth in range(len(columns))]
            matrix = host_columns(batch.values, batch.positions[indices])
            numbers[name] = matrix if name == "init_score" else matrix[:, 0]
        return numbers


def checked_row_column(
    name: str, vector: np.ndarray, place: Callable[[int], str], *, can_skip: bool = True
) -> np.ndarray:
    """Returns labels, weights or another row column as float64, or refuses a bad one. `place(row)` names its row.

    `can_skip` says whether `missing_label=skip` could leave rows out of this input.
    """
    values = _on_host(vector)
    allowed = np.isfinite(values) & (values >= 0) if name == "weight" else np.isfinite(values)
    if name == "position":
        allowed &= (values == np.floor(values)) & (np.abs(values) < 2**53)
    if not allowed.all():
        cell = int(allowed.argmin())
        value = values.flat[cell]
        found = "missing" if np.isnan(value) else f"{value:g}"
        expected = {"weight": "a finite number >= 0", "position": "a whole number"}.get(name, "a finite number")
        remedy = _SKIPPING if can_skip else _NO_SKIPPING
        remedy = remedy if name == "label" and np.isnan(value) else ""
        row = cell // (values.size // len(values))
        raise InputError(f"{place(row)}: the {name} is {found}; expected {expected}{remedy}")
    return values


def _objects_as_numbers(batch: Batch) -> np.ndarray:
    try:
        return np.asarray(pa.array(batch.label, from_pandas=True).cast(pa.float64()))
    except (pa.ArrowException, TypeError, OverflowError):
        raise InputError(f"{batch.place(0)}: from here on, the labels are neither all numbers nor all text") from None


def _on_host(vector: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(vector.get() if is_on_gpu(vector) else vector, np.float64)  # type: ignore[attr-defined]


def _checked_codes(codes: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    for row in np.flatnonzero(np.isnan(codes))[:1].tolist():
        raise InputError(f"{place(row)}: the query id is missing")
    return codes.astype(np.int64)


def is_listed(texts: pa.Array, missing_values: Sequence[str]) -> np.ndarray:
    """Returns a mask of the texts that are among `missing_values`, as words or as numbers: -9 also matches -9.0."""
    words, spelling = as_words(texts), Spelling(missing=tuple(missing_values))
    is_word = np.asarray(pc.is_in(words, pa.array(spelling.missing, words.type)))
    return is_word | np.isin(read_numbers(words, PLAIN), spelling.missing_numbers)


def without_missing(column: pa.Array | pa.ChunkedArray, missing_values: Sequence[str]) -> pa.Array | pa.ChunkedArray:
    """Returns a kept column of any type with nulls where it holds one of `missing_values`."""
    if not missing_values or kind_of(column.type) not in (ColumnKind.NUMBER, ColumnKind.TEXT):
        return column
    try:
        codes, texts = as_names(column)
    except pa.ArrowInvalid:  # bytes that are not text
        return column
    is_missing = np.isin(codes, np.flatnonzero(is_listed(texts, missing_values)))
    if not is_missing.any():
        return column
    column = as_one_array(column)
    if column.type in (pa.string_view(), pa.binary_view()):
        column = column.cast(pa.string())
    return column.take(pa.array(np.arange(len(column)), mask=is_missing))
