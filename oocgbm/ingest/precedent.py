"""What a model or a store knows of the table that it came from, so that more of that table is read in the same way."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from oocgbm.ingest.roles.column_names import has_own_names
from oocgbm.ingest.roles.name_matching import ABSENT, match_names
from oocgbm.params.table import Params, parse_text_options
from oocgbm_storage import Store


@dataclasses.dataclass(frozen=True)
class Precedent:
    """Later files may be saved differently, so its options only settle what a file leaves open."""

    names: Sequence[str] = ()  # of the features
    options: Params = dataclasses.field(default_factory=Params)  # of those, the `TEXT_OPTIONS`
    kept: Sequence[str] = ()  # the columns that the store keeps unbinned

    @classmethod
    def of(cls, names: Sequence[str], options: Mapping[str, Any], kept: Sequence[str] = ()) -> Self:
        return cls(names, parse_text_options(options), kept)

    @classmethod
    def of_store(cls, store: Store | None) -> Self:
        if store is None:
            return cls()
        return cls.of(store.features.names, store.binning.get("text", {}), store.kept_names)

    @property
    def features(self) -> int | None:
        return len(self.names) or None

    def count_names(self, fields: Sequence[str]) -> int:
        """How many of the features' names are among these fields."""
        return int((match_names(self.names, fields) != ABSENT).sum()) if has_own_names(self.names) else 0

    def is_named_by(self, fields: Sequence[str]) -> bool:
        """Whether a line is surely a header, whatever it looks like."""
        return self.count_names(fields) == min(len(self.names), len(fields)) > 0


NO_PRECEDENT = Precedent()
