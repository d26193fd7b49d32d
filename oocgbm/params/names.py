"""From the names that a user wrote to canonical ones, by LightGBM's precedence."""

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from oocgbm.errors import ParameterError
from oocgbm.params.unimplemented import DORMANT, INTERNAL, REFUSED


class Names:
    """Every spelling of every known parameter, implemented or not."""

    def __init__(self, implemented: Iterable[Sequence[str]]) -> None:
        unimplemented = [entry.split() for entry in (*INTERNAL, *DORMANT, *REFUSED)]
        self.canonical = {
            spelling: spellings[0] for spellings in (*implemented, *unimplemented) for spelling in spellings
        }

    def resolve(self, mapping: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
        """The same values under their canonical names. None means unset, as in LightGBM."""
        chosen: dict[str, str] = {}
        for spelling in sorted(mapping, key=self._precedence):
            if mapping[spelling] is None:
                continue
            if spelling not in self.canonical:
                if strict:
                    raise ParameterError(self._unknown_name(spelling))
                warn(self._unknown_name(spelling))
                continue
            winner = chosen.setdefault(self.canonical[spelling], spelling)
            if str(mapping[winner]) != str(mapping[spelling]):
                warn(f"{spelling}={mapping[spelling]} is ignored, because {winner}={mapping[winner]} is also given")
        return {name: mapping[spelling] for name, spelling in chosen.items()}

    def _precedence(self, spelling: str) -> tuple[bool, int, str]:
        return self.canonical.get(spelling) != spelling, len(str(spelling)), str(spelling)

    def _unknown_name(self, spelling: str) -> str:
        nearest = difflib.get_close_matches(str(spelling).lower(), self.canonical, n=1)
        return f"unknown parameter {spelling!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def warn(message: str) -> None:
    # Not through the log: verbosity=-1 is in most scripts, and must not hide a setting that was dropped.
    warnings.warn(message, stacklevel=2)
