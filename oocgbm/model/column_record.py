"""Records, in a store and its models, how the input's columns were read, so that later inputs are read alike."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.variant_record import VariantRecord
from oocgbm_storage import Store

_FEATURE_SETS = ("dates", "untyped", "caseless")


class MissingValues(NamedTuple):
    """The `missing_values` that apply to the features from `start` up to `stop`."""

    start: int
    stop: int
    values: tuple[str, ...]


def _no_features() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnRecord:
    """How a table's columns were read: which held dates, which were left out, and which values meant missing.

    It lists only the exceptions, so that the record of a wide table of numbers is a few bytes. Only `variants` has
    something for every feature.
    """

    has_kinds: bool = False  # whether `dates`, `untyped` and `caseless` were recorded
    dates: np.ndarray = dataclasses.field(default_factory=_no_features)  # the features that hold dates or times
    untyped: np.ndarray = dataclasses.field(default_factory=_no_features)  # the features that may be dates or numbers
    # The text features in which no two values differed only in letter case.
    caseless: np.ndarray = dataclasses.field(default_factory=_no_features)
    unread: np.ndarray | None = None  # the features that were ignored or had another role, if that was recorded
    missing_values: tuple[str, ...] = ()
    other_missing_values: tuple[MissingValues, ...] = ()  # for features from other tables; the last entry wins
    # The input columns that are not features. They are numbered as in parameters, which do not count the label.
    left_out: tuple[int, ...] = ()
    row_numbers: tuple[int, ...] = ()  # the columns of `left_out` that only numbered the rows, and are not kept
    lacks_thousands: bool = False  # whether its text had a recorded decimal mark and no thousands separators
    variants: VariantRecord | None = None

    @classmethod
    def of_store(cls, store: Store) -> Self:
        """Return the record of `store`. For an older store without one, build a partial record from its `binning`."""
        fields = {
            "missing_values": store.binning.get("text", {}).get("missing_values", ()),
            "left_out": sorted(store.binning.get("kept_numbers", {}).values()),
            **store.column_record,
        }
        # A view of some features has the record of the whole store.
        first, whole = fields.get("view", (0, len(store.outline())))
        record, features = cls.parse(fields, whole), np.arange(len(store.outline()))
        if whole == len(features):
            return record
        lists, which = record.missing_values_of(np.array([first]))
        return record.renumbered(first + features, features).with_missing_values(lists[which[0]])

    @classmethod
    def of_run(cls, store: Store, kept_label: int | None) -> Self:
        """Return the record for a model trained on `store`.

        If the run chose a kept column as its label, `kept_label` is that column's position in the input.
        """
        record, label = cls.of_store(store), store.binning.get("label_index", 0) if "label" in store.columns else None
        if kept_label is None or kept_label == label:
            return record
        places = {number + (label is not None and label <= number) for number in record.left_out} | {label}
        others = sorted(place for place in places if place is not None and place != kept_label)
        return dataclasses.replace(record, left_out=tuple(place - (kept_label < place) for place in others))

    @classmethod
    def parse(cls, fields: Mapping[str, Any], features: int) -> Self:
        try:
            listed = fields.get("other_missing_values", ())
            others = [MissingValues(start, stop, tuple(checked_texts(values))) for start, stop, values in listed]
            _checked_numbers([bound for start, stop, _ in others for bound in (start, stop)])
            return cls(
                "dates" in fields,
                _parse_runs(fields.get("dates", ""), features),
                _parse_runs(fields.get("untyped", ""), features),
                _parse_runs(fields.get("caseless", ""), features),
                _parse_runs(fields["unread"], features) if "unread" in fields else None,
                tuple(checked_texts(fields.get("missing_values", ()))),
                tuple(others),
                _checked_numbers(fields.get("left_out", ())),
                _checked_numbers(fields.get("row_numbers", ())),
                lacks_thousands=fields.get("lacks_thousands") is True,
                variants=_parse_variants(fields["variants"], features) if "variants" in fields else None,
            )
        except (ValueError, TypeError, AttributeError, KeyError):
            raise InputError("column_record does not describe the columns") from None

    def to_json(self) -> dict[str, Any]:
        """Return the record as a store or a model saves it. docs/formats.md lists the keys."""
        fields: dict[str, Any] = {name: _show_runs(getattr(self, name)) for name in _FEATURE_SETS}
        fields["other_missing_values"] = [[start, stop, list(some)] for start, stop, some in self.other_missing_values]
        fields |= {name: list(getattr(self, name)) for name in ("missing_values", "left_out", "row_numbers")}
        fields["lacks_thousands"] = self.lacks_thousands
        fields["variants"] = self.variants and {
            "features": _show_runs(self.variants.features),
            **self.variants.to_json(),
        }
        fields = {name: value for name, value in fields.items() if value or (name == "dates" and self.has_kinds)}
        return fields if self.unread is None else fields | {"unread": _show_runs(self.unread)}

    def missing_values_of(self, features: np.ndarray) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """Return the distinct `missing_values` lists, the table's main one first, and each feature's index in them."""
        lists, which = {self.missing_values: 0}, np.zeros(len(features), np.int64)
        for start, stop, values in self.other_missing_values:
            which[(features >= start) & (features < stop)] = lists.setdefault(values, len(lists))
        return list(lists), which

    def with_missing_values(self, values: tuple[str, ...] | None) -> Self:
        """Return the record with `values` in place of its missing values. None leaves them as they are."""
        if values is None or values == self.missing_values:
            return self
        return dataclasses.replace(self, missing_values=values, other_missing_values=())

    def renumbered(self, old: np.ndarray, new: np.ndarray) -> Self:
        """Return a record of only the features numbered `old`, in which feature `old[i]` has the number `new[i]`."""
        sets: dict[str, Any] = {name: np.sort(new[np.isin(old, getattr(self, name))]) for name in _FEATURE_SETS}
        lists, which = self.missing_values_of(old)
        others = [
            MissingValues(first, last + 1, lists[index])
            for index in range(1, len(lists))
            for first, last in _runs(np.sort(new[which == index]))
        ]
        unread = None if self.unread is None else np.sort(new[np.isin(old, self.unread)])
        sets["variants"] = self.variants and self.variants.renumbered(old, new)
        return dataclasses.replace(
            self, **sets, unread=unread, other_missing_values=tuple(others), left_out=(), row_numbers=()
        )

    def only_for(self, is_used: np.ndarray) -> Self:
        """Return the record for a model, which notes dates and the like only for features in the mask `is_used`."""
        sets = {name: getattr(self, name)[is_used[getattr(self, name)]] for name in _FEATURE_SETS}
        variants = self.variants and self.variants.renumbered(np.flatnonzero(is_used), np.flatnonzero(is_used))
        return dataclasses.replace(self, unread=None, row_numbers=(), variants=variants, **sets)


NOT_RECORDED = ColumnRecord()


def merged_record(records: Sequence[ColumnRecord], features: int) -> ColumnRecord:
    """Return the record for a model that uses the features of several, which are of one table with `features`."""
    sets: dict[str, Any] = {
        name: np.unique(np.concatenate([getattr(own, name) for own in records])) for name in _FEATURE_SETS
    }
    variants, covered = None, _no_features()
    for own in filter(None, (record.variants for record in records)):
        if len(np.setdiff1d(own.features, covered, assume_unique=True)):
            both = VariantRecord.join([(0, variants), (features, own)] if variants else [(0, own)])
            assert both is not None
            covered, places = np.unique(both.features % features, return_index=True)
            variants = both.renumbered(both.features[places], covered)
    return dataclasses.replace(records[0], variants=variants, **sets)


def join_records(stores: Sequence[Store]) -> dict[str, Any]:
    """Return the `column_record` of `stores` joined side by side. Columns that are not features come from the first."""
    records = [ColumnRecord.of_store(store) for store in stores]
    firsts = list(itertools.accumulate((len(store.features) for store in stores), initial=0))
    parts = list(zip(firsts, firsts[1:], records, strict=False))
    joined: dict[str, Any] = {"has_kinds": any(record.has_kinds for record in records), "unread": None}
    for name in (*_FEATURE_SETS, *["unread"] * all(record.unread is not None for record in records)):
        joined[name] = np.concatenate([start + getattr(record, name) for start, _, record in parts])
    joined["variants"] = VariantRecord.join([(start, each.variants) for start, _, each in parts if each.variants])
    others = []
    for start, stop, record in parts:
        if joined["has_kinds"] and not record.has_kinds:
            joined["untyped"] = np.union1d(joined["untyped"], np.arange(start, stop))
        if record.missing_values != records[0].missing_values:
            others.append(MissingValues(start, stop, record.missing_values))
        others += [MissingValues(start + low, start + high, some) for low, high, some in record.other_missing_values]
    return dataclasses.replace(records[0], other_missing_values=tuple(others), **joined).to_json()


def with_appended_rows(store: Store, staged: Store) -> dict[str, Any]:
    """Return the `column_record` of `store` once the rows of the temporary store `staged` are appended to it.

    `dates`, `untyped` and `caseless` come from `staged`, since new rows may show that an empty feature holds dates.
    """
    kinds = {name: value for name, value in staged.column_record.items() if name in _FEATURE_SETS}
    return {name: value for name, value in store.column_record.items() if name not in _FEATURE_SETS} | kinds


def checked_texts(values: Any) -> list[str]:
    """Return the parsed JSON `values` if they are a list of valid strings, and otherwise raise ValueError."""
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise ValueError
    "".join(values).encode()  # This refuses a lone surrogate, which no input can hold.
    return list(values)


def _runs(features: np.ndarray) -> list[tuple[int, int]]:
    """Return the first and the last number of each run of consecutive numbers."""
    starts, ends = np.diff(features, prepend=-2) != 1, np.diff(features, append=-2) != 1
    return list(zip(features[starts].tolist(), features[ends].tolist(), strict=True))


def _show_runs(features: np.ndarray) -> str:
    """Return ascending numbers as text such as "3,7-9"."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in _runs(features))


def _parse_runs(text: str, features: int) -> np.ndarray:
    is_listed = np.zeros(features if text else 0, bool)
    for run in text.split(",") if text else ():
        first, _, last = run.partition("-")
        if not 0 <= int(first) <= int(last or first) < features:
            raise ValueError
        is_listed[int(first) : int(last or first) + 1] = True
    return np.flatnonzero(is_listed)


def _parse_variants(fields: Mapping[str, Any], features: int) -> VariantRecord:
    return VariantRecord.parse(fields, _parse_runs(fields["features"], features))


def _checked_numbers(numbers: Any) -> tuple[int, ...]:
    if not all(type(number) is int and 0 <= number < 2**31 for number in numbers):
        raise ValueError
    return tuple(numbers)
