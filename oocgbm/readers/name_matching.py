"""Matches column names that people have typed or saved a little differently."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

ABSENT = -1


def plain_name(name: str) -> str:
    """Return a name in one letter case and Unicode form, with underscores for spaces as in LightGBM's models."""
    return "_".join(unicodedata.normalize("NFC", name.casefold()).split())


def match_names(wanted: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return the index in `names` of each name in `wanted`, or ABSENT.

    Equal names match first. The rest match if they have the same `plain_name`, and no other unmatched name has it.
    """
    positions = {name: position for position, name in enumerate(names)}
    found = np.array([positions.get(name, ABSENT) for name in wanted], np.int64)
    unmatched = {index: plain_name(wanted[index]) for index in np.flatnonzero(found == ABSENT).tolist()}
    if unmatched:
        exact, rivals = set(wanted), Counter(unmatched.values())
        free: dict[str, int] = {}
        for position, name in enumerate(names):
            if name not in exact:
                plain = plain_name(name)
                free[plain] = ABSENT if plain in free else position
        for index, plain in unmatched.items():
            if rivals[plain] == 1:
                found[index] = free.get(plain, ABSENT)
    return found
