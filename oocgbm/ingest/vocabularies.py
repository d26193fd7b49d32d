"""Finds a column whose categories are written in another way than in training, such as M and F for male and female."""

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.ingest.expectations import Categories
from oocgbm.ingest.looks import FIRST_ROWS, limits_of_a_look
from oocgbm.ingest.source import ReadRules, Source
from oocgbm.params import Params
from oocgbm.user_text import quote

# Fewer rows may well have nothing but new categories.
_LEAST_ROWS = 20


@dataclasses.dataclass
class _Suspect:
    """A column that has had none of the known categories so far."""

    known: Categories
    unseen: dict[str, None] = dataclasses.field(default_factory=dict)
    has_words: bool = False

    def is_cleared_by(self, names: pa.Array) -> bool:
        from oocgbm.ingest.values.category_names import find_names
        from oocgbm.ingest.values.strings import numbers_of

        if (find_names(names, *self.known) >= 0).any():
            return True
        most = len(self.known.names)
        if len(self.unseen) <= most:
            self.unseen |= dict.fromkeys(names[: most + 1].to_pylist())
        self.has_words |= bool(numbers_of(names)[1].any())
        return len(self.unseen) > most and not self._has_codes()

    def is_refused(self) -> bool:
        return len(self.unseen) > 1 and (len(self.unseen) == len(self.known.names) or self._has_codes())

    def _has_codes(self) -> bool:
        from oocgbm.ingest.values.strings import numbers_of

        return not self.has_words and bool(numbers_of(self.known.names)[1].all())


def is_worth_a_look(source: Source, params: Params) -> bool:
    """A batch function or a dask graph would have to run once more."""
    is_short = source.rows is not None and source.rows < _LEAST_ROWS
    return (source.is_files or not source.may_change) and not is_short and params.bad_rows != "missing"


def check_vocabularies(source: Source, categories: Mapping[int, Categories], params: Params) -> None:
    """Refuses a column with none of its categories, and with either as many others or numbers in place of words.

    New categories are ordinary otherwise. The first block nearly always settles the matter.
    """
    suspects = {column: _Suspect(known) for column, known in categories.items() if len(known.names)}
    if not suspects or not is_worth_a_look(source, params):
        return
    rows, limits = 0, limits_of_a_look(params, source)
    with contextlib.closing(source.parts()) as parts:
        for part in parts:
            columns = list(suspects)[: part.most_columns(limits)]
            suspects = {column: suspects[column] for column in columns}
            rules = ReadRules(frozenset(columns), bad_rows=params.bad_rows, is_a_look=True)
            for block in part.blocks(np.array(columns), limits, rules):
                rows += block.rows
                for index, names in block.dictionaries.items():
                    if columns[index] in suspects and suspects[columns[index]].is_cleared_by(names):
                        del suspects[columns[index]]
                # Beyond the first rows, reading goes on only while a column would be refused.
                if not suspects or (rows >= FIRST_ROWS and not any(map(_Suspect.is_refused, suspects.values()))):
                    return
    for column, suspect in suspects.items():
        if rows >= _LEAST_ROWS and suspect.is_refused():
            given, known = list(suspect.unseen)[:3], suspect.known.names[:3].to_pylist()
            raise InputError(
                f"{source.schema.origin}: {source.schema.describe(column)} has {', '.join(map(quote, given))}, and "
                f"none of the training data's categories, such as {', '.join(map(quote, known))}; write them as in "
                "training, or set bad_rows=missing if they are all new and should count as missing"
            )
