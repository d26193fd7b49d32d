"""Chooses among the *annotations* of a file's rows, such as a .fam file's columns or AnnData's `obs`.

An annotation is a column of the table only if it is asked for by name. So none becomes a feature by accident, and the
features have the numbers that they have in the plain matrix.
"""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Self

import numpy as np

from oocgbm.files.name_files import all_items
from oocgbm.params import Params
from oocgbm.params.column_lists import is_pattern
from oocgbm.params.kinds import BY_NAME
from oocgbm.params.table import COLUMN_PARAMETERS
from oocgbm.readers.name_matching import ABSENT, match_names, plain_name
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import OwnRoles
from oocgbm_storage.names import Names


@dataclasses.dataclass(frozen=True)
class AskedColumns:
    """The names that the parameters give, or that a model or a store has, and the patterns of `keep_columns`."""

    typed: Sequence[str] = ()
    known: Sequence[Sequence[str]] = ()
    patterns: Sequence[str] = ()
    id_name: str = ""  # `id_column`
    joined: Sequence[str] = ()  # the columns of the tables in `join`, which replace annotations of the same name

    @classmethod
    def of(cls, params: Params, precedent: Precedent, joined: Sequence[str] = ()) -> Self:
        def items(name: str) -> list[str]:
            text = getattr(params, name)
            return [text.removeprefix(BY_NAME), *all_items(text, params)] if text.startswith(BY_NAME) else []

        typed = [item for name in COLUMN_PARAMETERS for item in items(name)]
        known = Names.of(precedent.trained_names), precedent.kept, [precedent.label_name]
        patterns = list(filter(is_pattern, items("keep_columns")))
        return cls(Names.of(dict.fromkeys(typed)), known, patterns, params.id_column.removeprefix(BY_NAME), joined)

    def choose(self, names: Sequence[str], id_name: str, label: str | None, first: int) -> tuple[list[str], OwnRoles]:
        """Return those of the annotations `names` that become columns, numbered from `first` on, and their roles.

        `id_name` and `label` are the annotations that have those roles unless a parameter says otherwise.
        """
        own = (None if self.id_name else id_name), (None if label in self.joined else label)
        id_key = plain_name(self.id_name)
        is_replaced = np.array([name in self.joined and plain_name(name) != id_key for name in names], bool)
        # A name that a joined column has must not also call up an annotation that is spelt almost the same.
        rivals = Names.join([names, [name for name in self.joined if name not in names and plain_name(name) != id_key]])
        is_chosen = self.among(rivals)[: len(names)] & ~is_replaced
        chosen = [name for name, is_asked in zip(names, is_chosen, strict=True) if is_asked or name in own]
        return chosen, OwnRoles(*(None if name is None else first + chosen.index(name) for name in own))

    def among(self, names: Sequence[str]) -> np.ndarray:
        """Return whether each of `names` is asked for."""
        is_asked = np.array([any(name in some for some in self.known) for name in names], bool)
        found = match_names(self.typed, list(names))
        is_asked[found[found != ABSENT]] = True
        is_matched = [any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns) for name in names]
        return is_asked | np.array(is_matched, bool)
