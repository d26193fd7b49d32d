"""What a model or a store recorded about the table that it was made from, so that later input is read the same way."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from oocgbm.model import Model
from oocgbm.model.column_record import NOT_RECORDED, ColumnRecord
from oocgbm.model.pandas_categories import frame_lists
from oocgbm.params import Params, parse_text_options
from oocgbm.params.recorded import recorded_lists
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.source import has_own_names
from oocgbm_storage import Store


@dataclasses.dataclass(frozen=True)
class Precedent:
    """Names, categories and text options from a model or a store, which help to read a later table.

    A later file may be saved differently, so an option such as the decimal mark applies only if that file is ambiguous.
    """

    names: Sequence[str] = ()  # the names of the features
    options: Params = dataclasses.field(default_factory=Params)  # only its `TEXT_OPTIONS` are set
    kept: Sequence[str] = ()  # the columns that the store keeps unbinned
    categories: Collection[Sequence[Any]] = ()  # the categories of each categorical feature
    label_classes: Sequence[str] = ()
    column_names: Sequence[str] = ()  # what the table called the features, if they were renamed
    record: ColumnRecord = NOT_RECORDED
    edges: int = 0  # how many bin edges the store's features have together
    is_for_predicting: bool = False  # if so, a row needs no label, and every row gets a prediction
    label_name: str = ""
    id_name: str = ""
    needed: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # the features in use
    continued_names: Sequence[str] = ()  # the features of an `input_model`, which the table need not all have

    @classmethod
    def of_store(cls, store: Store | None) -> Self:
        if store is None:
            return cls()
        table, options = store.features, parse_text_options(store.binning.get("text", {}))
        categories = [*table.categories.values(), *recorded_lists(store).values()]
        classes, record = store.binning.get("label_classes", ()), ColumnRecord.of_store(store)
        known = cls(table.names, options, store.kept_names, categories, classes, record=record, edges=len(table.edges))
        label_name, id_name = store.binning.get("label_name", ""), store.binning.get("id_column", "")
        return dataclasses.replace(
            known, label_name=label_name, id_name=id_name, needed=np.flatnonzero(table.num_bins > 1)
        )

    @classmethod
    def of_model(cls, model: Model) -> Self:
        options = parse_text_options(model.text_options)
        categories = [*model.categories.values(), *frame_lists(model).values()]
        record = model.column_record
        if not record.has_kinds and not record.missing_values:
            record = dataclasses.replace(record, missing_values=options.missing_values)
        names, classes = model.feature_names, model.label_classes
        return cls(names, options, (), categories, classes, model.column_names, record, is_for_predicting=True)

    @classmethod
    def of_continued(cls, model: Model) -> Self:
        """Return only the way in which `model` reads, for a table to continue it on, which may have other columns."""
        known, needed = cls.of_model(model), np.unique(model.join_trees("split_feature", np.int64))
        return cls(options=known.options, record=known.record, needed=needed, continued_names=known.trained_names)

    @property
    def trained_names(self) -> Sequence[str]:
        """What the training data called the features."""
        return self.column_names or self.names or self.continued_names

    def record_under(self, params: Params) -> ColumnRecord:
        """Return the `ColumnRecord`, with its missing values replaced by `params.missing_values` if the user set it."""
        return self.record.with_missing_values(params.missing_values if "missing_values" in params.given else None)

    def with_missing_values(self, params: Params) -> Params:
        """Return `params`, with `missing_values` as the user gave it, or else the recorded `shared_missing_values`."""
        values = shared_missing_values(self.record_under(params))
        return params if values == params.missing_values else params.updated({"missing_values": values})

    @property
    def features(self) -> int | None:
        return len(self.names) or None

    def names_in(self, columns: Sequence[str] | None) -> Sequence[str]:
        """Return the features' current names, or their names before a renaming if those match `columns` better."""
        if not (columns and self.column_names):
            return self.names
        old, new = ((match_names(names, columns) != ABSENT).sum() for names in (self.column_names, self.names))
        return self.column_names if old > new or list(columns) == list(self.column_names) else self.names

    def count_names(self, fields: Sequence[str]) -> int:
        """Count the feature names among `fields`, a line's values. Return 0 if all names are defaults (Column_0)."""
        return int((match_names(self.names, fields) != ABSENT).sum()) if has_own_names(self.names) else 0

    def is_named_by(self, fields: Sequence[str]) -> bool:
        """Return whether the line `fields` must be a header: it has every feature's name, or only features' names."""
        return self.count_names(fields) == min(len(self.names), len(fields)) > 0

    def count_values(self, words: Sequence[str]) -> int:
        """Count how many of `words` are categories or label classes of the model or store."""
        wanted = set(words)
        known = {value for values in self.categories for value in wanted.intersection(values)}
        return sum(word in known or word.lower() in self.label_classes for word in words)


NO_PRECEDENT = Precedent()


def missing_numbers(values: Sequence[str]) -> np.ndarray:
    """Return each string of the parameter `missing_values` as a number, or NaN if it is not one."""
    if not values:
        return np.empty(0)
    from oocgbm.readers.values.strings import Spelling

    return Spelling(missing=tuple(values)).missing_numbers


def shared_missing_values(record: ColumnRecord) -> tuple[str, ...]:
    """Return the `missing_values` that apply to all columns: words listed for any feature, numbers listed for all."""
    lists = [record.missing_values, *(other.values for other in record.other_missing_values)]
    values = tuple(dict.fromkeys(value for some in lists for value in some))
    if len(lists) == 1:
        return values
    is_word = np.isnan(missing_numbers(values))
    return tuple(value for value, word in zip(values, is_word, strict=True) if word or all(value in s for s in lists))
