"""From the names that a user wrote to canonical ones, by LightGBM's precedence."""

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from oocgbm.errors import ParameterError
from oocgbm.params.unimplemented import DORMANT, INTERNAL, REFUSED

# Scripts keep other things beside their parameters, such as "silent" or "labels". A long name that is this similar to
# a parameter's is a slip of the pen instead.
_LEAST_SIMILARITY = 0.9
_LEAST_LETTERS = 8


class Names:
    """Every spelling of every known parameter, implemented or not. The `harmless` ones cannot change a result."""

    def __init__(self, implemented: Iterable[Sequence[str]], harmless: Iterable[str]) -> None:
        self._harmless = {*harmless, *(entry.split()[0] for entry in (*INTERNAL, *DORMANT))}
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
                if strict or self._is_misspelt(str(spelling).lower().replace("-", "_")):
                    raise ParameterError(self._unknown_name(spelling))
                warn(self._unknown_name(spelling))
                continue
            winner = chosen.setdefault(self.canonical[spelling], spelling)
            if str(mapping[winner]) != str(mapping[spelling]):
                warn(f"{spelling}={mapping[spelling]} is ignored, because {winner}={mapping[winner]} is also given")
        return {name: mapping[spelling] for name, spelling in chosen.items()}

    def _precedence(self, spelling: str) -> tuple[bool, int, str]:
        return self.canonical.get(spelling) != spelling, len(str(spelling)), str(spelling)

    def _is_misspelt(self, spelling: str) -> bool:
        similarity = _LEAST_SIMILARITY if len(spelling) >= _LEAST_LETTERS else 1
        nearest = difflib.get_close_matches(spelling, self.canonical, 1, similarity)
        return bool(nearest) and self.canonical[nearest[0]] not in self._harmless

    def _unknown_name(self, spelling: str) -> str:
        nearest = difflib.get_close_matches(str(spelling).lower(), self.canonical, n=1)
        return f"unknown parameter {spelling!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def warn(message: str) -> None:
    # Not through the log: verbosity=-1 is in most scripts, and must not hide a setting that was dropped.
    warnings.warn(message, stacklevel=2)
