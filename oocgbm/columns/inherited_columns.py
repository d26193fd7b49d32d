"""Carries what `reference` or `input_model` knows about the columns over to the table that is being binned."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np

from oocgbm.columns.expectations import Expectations, known_categories
from oocgbm.columns.first_rows import FIRST_ROWS, limits_for_first_rows
from oocgbm.columns.model_categories import NewCategories, has_caseless_values, names_of_text
from oocgbm.columns.model_columns import present_features
from oocgbm.columns.names import number_of
from oocgbm.columns.roles import ColumnRoles
from oocgbm.model import Model
from oocgbm.model.column_record import ColumnRecord
from oocgbm.model.ensemble import has_names
from oocgbm.model.pandas_categories import frame_lists
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_lists
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ColumnKind, ReadRules, Source
from oocgbm.readers.values.category_names import find_names
from oocgbm_storage import FeatureTable, Store

# A column whose values all lie within this of zero is taken not to hold dates, times or durations.
_LEAST_SECONDS = 60


@dataclasses.dataclass(frozen=True, eq=False)
class InheritedColumns:
    """What a reference or a model knows of the new store's features: numbers or dates, categories, missing values."""

    record: ColumnRecord
    settled: np.ndarray  # the features that are known to be numbers, or dates
    names: Mapping[int, Sequence[str]]  # the known categories of each text feature
    has_reference: bool = False

    @classmethod
    def of_nothing(cls, params: Params) -> Self:
        return cls(ColumnRecord(missing_values=params.missing_values), np.empty(0, np.int64), {})

    @classmethod
    def of_reference(cls, reference: Store, params: Params) -> Self:
        table = reference.features
        # A feature without any value but zero may have been empty, and can yet become anything.
        settled = np.flatnonzero((table.minimum != 0) | (table.maximum != 0))
        names: dict[int, list[str]] = {
            feature: list(map(str, values)) for feature, values in table.categories.items() if has_names(table, feature)
        }
        names |= names_of_text(recorded_lists(reference))
        return cls(Precedent.of_store(reference).record_under(params), settled, names, has_reference=True)

    @classmethod
    def of_model(cls, model: Model, origin: str, roles: ColumnRoles, params: Params) -> Self:
        places = present_features(model, origin, roles.names)
        old, new = places.features, places.columns
        record = Precedent.of_model(model).record_under(params).renumbered(old, new)
        settled = new[model.numerical_features()[old] & record.has_kinds]
        known = {**model.categories, **names_of_text(frame_lists(model))}
        return cls(record, settled, {places[number]: names for number, names in known.items() if number in places})

    def check_vocabularies(self, source: Source, roles: ColumnRoles, params: Params) -> None:
        """Refuses a text column that renames known categories, as M/F for male/female. One batch usually tells."""
        texts = {f: some for f, some in self.names.items() if not (f in roles.lists and source.holds_codes)}
        categories = known_categories(self.record, roles.features, roles.columns, texts)
        suspects = {column: NewCategories(known.names) for column, known in categories.items() if len(known.names)}
        if not suspects or params.bad_rows == "missing":
            return
        rows, limits = 0, limits_for_first_rows(params, source)
        with contextlib.closing(source.parts()) as parts:
            for part in parts:
                columns = list(suspects)[: part.most_columns(limits)]
                suspects = {column: suspects[column] for column in columns}
                rules = ReadRules(frozenset(columns), bad_rows=params.bad_rows, is_a_look=True)
                for batch in part.batches(np.array(columns), limits, rules):
                    rows += batch.rows
                    for index, names in batch.dictionaries.items():
                        if (find_names(names, *categories[columns[index]]) >= 0).any():
                            suspects.pop(columns[index], None)
                        elif columns[index] in suspects:
                            suspects[columns[index]].note(names)
                    # Beyond the first rows, reading goes on only while a column would be refused.
                    if not suspects or (rows >= FIRST_ROWS and not any(s.may_be_renamed() for s in suspects.values())):
                        return
        for column, new in suspects.items():
            new.check(f"{source.schema.origin}: {source.schema.describe(column)}", rows)

    def expectations(self, source: Source, roles: ColumnRoles) -> Expectations:
        coded = list(roles.lists) if source.holds_codes or source.frame is not None else []
        is_numerical = np.isin(roles.features, self.settled)
        return Expectations.of(
            source, self.record, roles.features, roles.columns, is_numerical=is_numerical, names=self.names, coded=coded
        )

    def record_of(
        self, source: Source, roles: ColumnRoles, table: FeatureTable, caseless: Collection[int]
    ) -> ColumnRecord:
        """Returns the new store's `ColumnRecord`. In the features `caseless`, no two texts differ only in case."""
        inherited, settled = self.record, self.settled
        left_out = sorted({*roles.kept.values(), *roles.row_numbers} - {roles.label})
        numbers = {column: number_of(column, roles.label) for column in left_out if column is not None}
        record = dataclasses.replace(
            inherited,
            left_out=tuple(numbers.values()),
            row_numbers=tuple(numbers[column] for column in roles.row_numbers if column in numbers),
        )
        if self.has_reference and not inherited.has_kinds:
            return record
        is_unsettled = ~(np.isin(roles.features, settled) | np.isin(roles.features, list(roles.lists)) | roles.is_text)
        features, kinds = roles.features[is_unsettled], source.schema.all_kinds()[roles.columns[is_unsettled]]
        # Of a column that was empty in the first rows, only the range is known.
        may_be_dates = np.maximum(-table.minimum[features], table.maximum[features]) >= _LEAST_SECONDS
        is_untyped = np.isin(kinds, (ColumnKind.EMPTY, ColumnKind.TEXT)) & may_be_dates
        record = dataclasses.replace(
            record,
            has_kinds=True,
            dates=_updated(inherited.dates, features, kinds == ColumnKind.DATE),
            untyped=_updated(inherited.untyped, features, is_untyped),
        )
        if self.has_reference:
            return record
        # A model that told letter case apart goes on doing so.
        found = {feature for feature in caseless if feature not in self.names or feature in inherited.caseless}
        found |= {feature for feature, values in roles.lists.items() if has_caseless_values(values)}
        return dataclasses.replace(
            record,
            caseless=np.array(sorted(found), np.int64),
            unread=np.delete(np.arange(len(table)), roles.features),
            lacks_thousands=source.lacks_thousands,
        )


def _updated(members: np.ndarray, features: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Returns the set `members`, ascending, in which each of `features` now is or is not as `is_member` says."""
    return np.sort(np.concatenate([members[~np.isin(members, features)], features[is_member]]))
