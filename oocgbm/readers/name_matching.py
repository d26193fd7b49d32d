"""Matches column names that people have typed or saved a little differently."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from oocgbm_storage.names import ABSENT, Names

__all__ = ["ABSENT", "is_id_name", "match_names", "plain_name"]

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|index|row_?(number|num|no)|unnamed: \d+)|.*[a-z]I[Dd]")


def is_id_name(name: str) -> bool:
    return _ID_NAME.fullmatch(name[-100:]) is not None


def plain_name(name: str) -> str:
    """Return a name in one letter case and Unicode form, with underscores for spaces as in LightGBM's models."""
    return "_".join(unicodedata.normalize("NFC", name.casefold()).split())


def match_names(wanted: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return the index in `names` of each name in `wanted`, or ABSENT.

    Equal names match first. The rest match if they have the same `plain_name`, and no other unmatched name has it.
    """
    if wanted == names:
        return np.arange(len(names))
    names = Names.of(names)
    found = names.find(wanted)
    unmatched = np.flatnonzero(found == ABSENT)
    if not len(unmatched):
        return found
    is_free = np.ones(len(names), bool)
    is_free[found[found != ABSENT]] = False
    repeats = names.repeats()
    is_free[repeats] = is_free[names.find(names.take(repeats))]
    if not is_free.any():
        return found
    plain_wanted = Names.of(map(plain_name, itertools.compress(wanted, found == ABSENT)))
    plain_free = Names.of(map(plain_name, itertools.compress(names, is_free)))
    # The longer list is walked through, so that only the shorter one needs an index.
    if len(plain_wanted) < len(plain_free):
        in_free, in_wanted = _only_pairs(plain_free, plain_wanted)
    else:
        in_wanted, in_free = _only_pairs(plain_wanted, plain_free)
    found[unmatched[in_wanted]] = np.flatnonzero(is_free)[in_free]
    return found


def _only_pairs(first: Names, second: Names) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `first` and in `second` of the names that each of them has exactly once."""
    places = second.find(first)
    in_first = np.flatnonzero(places != ABSENT)
    is_once = np.bincount(places[in_first], minlength=len(second)) == 1
    is_once[second.find(second.take(second.repeats()))] = False
    in_first = in_first[is_once[places[in_first]]]
    return in_first, places[in_first]
