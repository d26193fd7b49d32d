"""What a store and its models record of their table's columns, beside the features' names and categories."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from oocgbm.errors import InputError
from oocgbm_storage import Store

_FEATURE_SETS = ("dates", "untyped", "caseless")
_PLACES = ("left_out", "row_numbers")


class MissingValues(NamedTuple):
    """The `missing_values` of the features from `start` up to `stop`."""

    start: int
    stop: int
    values: tuple[str, ...]


def _no_features() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnRecord:
    """Only the exceptions are listed, so that the record of a wide table of numbers is a few bytes."""

    has_kinds: bool = False  # whether the next three were recorded; all other numerical features are then numbers
    dates: np.ndarray = dataclasses.field(default_factory=_no_features)
    untyped: np.ndarray = dataclasses.field(default_factory=_no_features)  # these may be dates or numbers
    # The features of text in which no two values differed only in letter case.
    caseless: np.ndarray = dataclasses.field(default_factory=_no_features)
    missing_values: tuple[str, ...] = ()
    other_missing_values: tuple[MissingValues, ...] = ()  # of features that came from another table
    # The columns without a place among the features, numbered as in parameters, which do not count the label.
    left_out: tuple[int, ...] = ()
    row_numbers: tuple[int, ...] = ()  # those of `left_out` that are not kept

    @classmethod
    def of_store(cls, store: Store) -> Self:
        """A store without a record still tells its missing values and the places of its kept columns."""
        fields = {
            "missing_values": store.binning.get("text", {}).get("missing_values", ()),
            "left_out": sorted(store.binning.get("kept_numbers", {}).values()),
            **store.column_record,
        }
        # A view of some features has the record of the whole store.
        first, whole = fields.get("view", (0, len(store.features)))
        return cls.parse(fields, whole).of_features(first, first + len(store.features), whole)

    @classmethod
    def parse(cls, fields: Mapping[str, Any], features: int) -> Self:
        try:
            others = [(start, stop, _texts(values)) for start, stop, values in fields.get("other_missing_values", ())]
            _places([bound for start, stop, _ in others for bound in (start, stop)])
            return cls(
                "dates" in fields,
                _parse_runs(fields.get("dates", ""), features),
                _parse_runs(fields.get("untyped", ""), features),
                _parse_runs(fields.get("caseless", ""), features),
                _texts(fields.get("missing_values", ())),
                tuple(itertools.starmap(MissingValues, others)),
                *(_places(fields.get(name, ())) for name in _PLACES),
            )
        except (ValueError, TypeError, AttributeError):
            raise InputError("column_record does not describe the columns") from None

    def to_json(self) -> dict[str, Any]:
        """docs/store-format.md lists the keys."""
        fields: dict[str, Any] = {name: _show_runs(getattr(self, name)) for name in _FEATURE_SETS}
        fields["other_missing_values"] = [[start, stop, list(some)] for start, stop, some in self.other_missing_values]
        fields |= {name: list(getattr(self, name)) for name in ("missing_values", *_PLACES)}
        return {name: value for name, value in fields.items() if value or (name == "dates" and self.has_kinds)}

    def of_features(self, start: int, stop: int, features: int) -> Self:
        """The record of some of its `features`, as a table of their own. They all came from one table."""
        if (start, stop) == (0, features):
            return self
        sets = {name: getattr(self, name) for name in _FEATURE_SETS}
        own = (other.values for other in self.other_missing_values if other.start <= start < other.stop)
        return type(self)(
            self.has_kinds,
            missing_values=next(own, self.missing_values),
            **{name: some[(some >= start) & (some < stop)] - start for name, some in sets.items()},
        )

    def only_for(self, is_used: np.ndarray) -> Self:
        """The record without what it says of the features that no tree can use."""
        sets = {name: getattr(self, name) for name in _FEATURE_SETS}
        return dataclasses.replace(self, **{name: some[is_used[some]] for name, some in sets.items()})


NOT_RECORDED = ColumnRecord()


def join_records(stores: Sequence[Store]) -> dict[str, Any]:
    """The `column_record` of a store with the features of these side by side, and the first one's other columns."""
    records = [ColumnRecord.of_store(store) for store in stores]
    sets: dict[str, list[np.ndarray]] = {name: [] for name in _FEATURE_SETS}
    others, first = [], 0
    for store, record in zip(stores, records, strict=True):
        count = len(store.features)
        for name, found in sets.items():
            found.append(
                first + (np.arange(count) if name == "untyped" and not record.has_kinds else getattr(record, name))
            )
        if record.missing_values != records[0].missing_values:
            others.append(MissingValues(first, first + count, record.missing_values))
        # A later entry overrules an earlier one.
        others += [MissingValues(first + start, first + stop, own) for start, stop, own in record.other_missing_values]
        first += count
    joined: dict[str, Any] = {name: np.concatenate(found) for name, found in sets.items()}
    has_kinds = any(record.has_kinds for record in records)
    joined["untyped"] = joined["untyped"] if has_kinds else _no_features()
    return dataclasses.replace(records[0], has_kinds=has_kinds, other_missing_values=tuple(others), **joined).to_json()


def _show_runs(features: np.ndarray) -> str:
    """Ascending numbers as text such as "3,7-9"."""
    if not len(features):
        return ""
    breaks = np.flatnonzero(np.diff(features) != 1)
    runs = zip(features[np.append(0, breaks + 1)].tolist(), features[np.append(breaks, -1)].tolist(), strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _parse_runs(text: str, features: int) -> np.ndarray:
    is_listed = np.zeros(features if text else 0, bool)
    for run in text.split(",") if text else ():
        first, _, last = run.partition("-")
        if not 0 <= int(first) <= int(last or first) < features:
            raise ValueError
        is_listed[int(first) : int(last or first) + 1] = True
    return np.flatnonzero(is_listed)


def _texts(values: Any) -> tuple[str, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise ValueError
    "".join(values).encode()  # a lone surrogate is in no input
    return tuple(values)


def _places(numbers: Any) -> tuple[int, ...]:
    if not all(type(number) is int and 0 <= number < 2**31 for number in numbers):
        raise ValueError
    return tuple(numbers)
