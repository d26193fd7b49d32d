"""Finds a column whose categories are written in another way than in training, such as M and F for male and female."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.columns.expectations import Categories
from oocgbm.columns.first_rows import FIRST_ROWS, limits_for_first_rows
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.source import ReadRules, Source
from oocgbm.readers.values.category_names import find_names
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote

# Fewer rows may well have nothing but new categories.
_LEAST_ROWS = 20


@dataclasses.dataclass
class NewCategories:
    """The values of a column in which none of the `known` categories has been found so far."""

    known: pa.Array
    names: dict[str, None] = dataclasses.field(default_factory=dict)  # the first ones, enough to outnumber `known`
    has_words: bool = False

    def note(self, names: pa.Array) -> None:
        if len(self.names) <= len(self.known):
            self.names |= dict.fromkeys(names[: len(self.known) + 1].to_pylist())
        self.has_words = self.has_words or bool(numbers_of(names)[1].any())

    def add(self, later: "NewCategories") -> None:
        self.note(pa.array(later.names, pa.large_string()))
        self.has_words |= later.has_words

    def may_be_renamed(self) -> bool:
        """Returns whether the values are exactly as many as the known categories, or numbers where those are words."""
        are_codes = not self.has_words and len(self.known) > 0 and bool(numbers_of(self.known)[1].all())
        return len(self.names) > 1 and (len(self.names) == len(self.known) or are_codes)

    def check(self, column: str, rows: int) -> None:
        """Refuses the column, once all its `rows` are read, if its values may be the known categories renamed."""
        if rows >= _LEAST_ROWS and self.may_be_renamed():
            given, known = list(self.names)[:3], self.known[:3].to_pylist()
            raise InputError(
                f"{column} has {', '.join(map(quote, given))}, and none of the training data's categories, such as "
                f"{', '.join(map(quote, known))}; write them as in training, or set bad_rows=missing if they are all "
                "new"
            )


def warn_of_new_categories(column: str, known: Sequence[Any]) -> None:
    log.warning(
        "%s has none of the model's categories, such as %s, so all its values count as missing",
        column,
        ", ".join(quote(str(value)) for value in known[:2]),
    )


def check_vocabularies(source: Source, categories: Mapping[int, Categories], params: Params) -> None:
    """Refuses data to bin whose text columns seem to rename the known `categories`. It seldom reads past a batch."""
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
                if not suspects or (rows >= FIRST_ROWS and not any(new.may_be_renamed() for new in suspects.values())):
                    return
    for column, new in suspects.items():
        new.check(f"{source.schema.origin}: {source.schema.describe(column)}", rows)
