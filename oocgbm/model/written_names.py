"""Feature names in the model text: plain ones that LightGBM can load, and the originals of the changed ones."""

import heapq
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

from oocgbm_storage.names import ABSENT, Names, default_name

# White space and controls split the list, LightGBM's JSON dump breaks on or refuses the punctuation, lone
# surrogates have no UTF-8, and LightGBM's header parser drops an outer "=".
_UNSAFE = re.compile(r'[\s\x00-\x1f\x7f-\x9f\ud800-\udfff",:\[\]{}\\]|^=|=$')
# This is the comma between two members of `original_feature_names`. Within a name, every quote is escaped.
_BETWEEN_MEMBERS = re.compile(r'(?<=[^\\]"),(?="[0-9]+":")')
_PIECE_LETTERS = 1 << 19


def written_names(names: Names) -> tuple[Names, np.ndarray]:
    """Return plain, distinct names that LightGBM can load, and the indices of those that differ from `names`."""
    if names.are_defaults:
        return names, np.empty(0, np.int64)
    is_changed = np.fromiter((not name or _UNSAFE.search(name) is not None for name in names), bool, len(names))
    is_changed[names.repeats()] = True
    changed = np.flatnonzero(is_changed)
    if not len(changed):
        return names, changed
    originals = itertools.compress(enumerate(names), is_changed)
    plain = Names.of(_UNSAFE.sub("_", name) or default_name(index) for index, name in originals)
    return names.replaced(changed, _distinct(plain, changed, names)), changed


def _distinct(plain: Names, indices: np.ndarray, names: Names) -> Names:
    """Return `plain`, where a name that `names` or an earlier one has gains "_" and its index until it is new."""
    clashes = np.union1d(np.flatnonzero(names.find(plain) != ABSENT), plain.repeats()).tolist()
    longer: dict[str, int] = {}
    done = -1
    while clashes:
        if (place := heapq.heappop(clashes)) == done:
            continue
        name, done = f"{plain[place]}_{indices[place]}", place
        while 0 <= (namesake := int(plain.find([name])[0])) < place or name in longer or name in names:
            name = f"{name}_{indices[place]}"
        longer[name] = place
        if namesake != ABSENT:
            heapq.heappush(clashes, namesake)
    return plain.replaced(list(longer.values()), list(longer))


def with_originals(written: Names, text: str) -> Names:
    """Return `written` with the names in `text`, the JSON of `original_feature_names`. Bad text is a ValueError."""
    indices = []

    def originals() -> Iterator[str]:
        for piece in _objects_in(text):
            members = json.loads(piece)
            numbers = list(map(int, members.keys()))
            if not all(isinstance(name, str) for name in members.values()):
                raise ValueError
            if not all(0 <= number < len(written) for number in numbers):
                raise ValueError
            indices.append(np.array(numbers, np.int64))
            yield from members.values()

    names = Names.of(originals())
    return written.replaced(np.concatenate(indices), names)


def _objects_in(text: str) -> Iterator[str]:
    """Cut the text of one JSON object of names into that of several, so that few names are parsed at a time."""
    start, opening = 0, ""
    while comma := _BETWEEN_MEMBERS.search(text, start + _PIECE_LETTERS):
        yield f"{opening}{text[start : comma.start()]}}}"
        start, opening = comma.end(), "{"
    yield opening + text[start:]
