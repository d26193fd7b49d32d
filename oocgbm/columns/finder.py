"""Resolves a list of names, patterns and `file:PATH` items to a table's columns.

An item that is a column's name always means that column, whatever signs it has.
"""

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import ParameterError
from oocgbm.files.name_files import read_name_file, unquoted
from oocgbm.params import Params
from oocgbm.params.column_lists import WILDCARD, is_pattern, path_in, split_items
from oocgbm.params.kinds import BY_NAME
from oocgbm.readers.name_matching import ABSENT, match_names, plain_name
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Names

_AFTER_WILDCARDS = re.compile(r"[^*?\]]*\Z")
# The signs that have a meaning in a list or in a file of names. Few names hold any.
_SIGNS = "[*?\\[,;:#\"']"


class Naming(NamedTuple):
    """One set of names for a table's columns. `columns` has each name's column; None stands for 0, 1, 2, ..."""

    names: Names
    columns: np.ndarray | None = None

    def at(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.columns is None else np.where(indices == ABSENT, ABSENT, self.columns[indices])


class ListedColumns(NamedTuple):
    """The columns that a list's items match, in the order of the items. Two items may match the same column."""

    columns: np.ndarray
    items: np.ndarray  # for each of `columns`, the index of the item that matched it
    describe: Callable[[int], str]  # quotes an item, with its line if it is from a file

    @property
    def distinct(self) -> np.ndarray:
        return self.columns[np.sort(np.unique(self.columns, return_index=True)[1])]


class ColumnFinder:
    """Finds columns of the table `origin` in lists of names. Each of `namings` is tried in turn."""

    def __init__(self, origin: str, namings: Sequence[Naming]) -> None:
        self._origin, self._namings = origin, namings

    def find_name(self, name: str) -> int:
        """Returns the column called `name`, which is never a pattern or a file."""
        if (column := int(self._match([name])[0])) == ABSENT:
            raise ParameterError(f"{self._origin} has no column {quote(name)}{self._hint(name)}")
        return column

    def find_list(self, text: str, params: Params, *, label: int | None = None) -> ListedColumns:
        """Returns the columns in `text`, a parsed list of names. Patterns do not match the column `label`."""
        items, places = self._items(text.removeprefix(BY_NAME), params)

        def describe(item: int) -> str:
            path, line = places.get(item, ("", 0))
            return quote(items[item]) + f" ({path}, line {line:,})" * bool(path)

        # Seeking a pattern among all the names, in any letter case, would take long.
        is_name = np.array([not is_pattern(item) for item in items], bool)
        is_name[~is_name] = self._are_odd_names([items[item] for item in np.flatnonzero(~is_name).tolist()])
        named, patterns = np.flatnonzero(is_name), np.flatnonzero(~is_name)
        pairs = [np.stack([named, self._match([items[item] for item in named.tolist()])])]
        for naming in self._namings:
            which, indices = match_patterns([items[item].strip() for item in patterns.tolist()], naming.names)
            pairs.append(np.stack([patterns[which], naming.at(indices)])[:, naming.at(indices) != label])
            patterns = np.setdiff1d(patterns, pairs[-1][0])
        found_items, columns = (joined := np.concatenate(pairs, axis=1))[:, np.argsort(joined[0], kind="stable")]
        if len(absent := np.union1d(found_items[columns == ABSENT], patterns)):
            first, more = int(absent[0]), f", nor {len(absent) - 1:,} more of the list" * (len(absent) > 1)
            is_heading = len(absent) == 1 < len(items) and first in places and places.get(first - 1) is None
            hint = self._hint(items[first], "; if that is a heading, remove it" * is_heading)
            verb = "" if is_name[first] else "that matches "
            raise ParameterError(f"{self._origin} has no column {verb}{describe(first)}{more}{hint}")
        return ListedColumns(columns, found_items, describe)

    def _items(self, text: str, params: Params) -> tuple[list[str], dict[int, tuple[str, int]]]:
        """Returns the distinct names and patterns in `text` and its files, and the (path, line) of those from files."""
        found: dict[str, tuple[str, int] | None] = {}
        for item in self._split(text):
            if (path := path_in(item)) is None or self._are_odd_names([item])[0]:
                found.setdefault(item, None)
                continue
            lines = read_name_file(path, params)
            names = [line if unquoted(line) == line or line in self._odd_names else unquoted(line) for line in lines]
            if not any(names):
                raise ParameterError(f"{path} has no names")
            for line, name in enumerate(names, 1):
                if name:
                    found.setdefault(name, (path, line))
        return list(found), {item: place for item, place in enumerate(found.values()) if place}

    def _split(self, text: str) -> Iterator[str]:
        """Splits `text` at its commas, except those within a column's name."""
        with_commas = {name for name in self._odd_names if "," in name} if "," in text else set()
        most_words = max((name.count(",") + 1 for name in with_commas), default=1)
        words, start = split_items(text), 0
        while start < len(words):
            runs = ((",".join(words[start : start + count]), count) for count in range(most_words, 1, -1))
            item, count = next((run for run in runs if run[0] in with_commas), (words[start], 1))
            yield item
            start += count

    @functools.cached_property
    def _odd_names(self) -> dict[str, None]:
        """The names that have a sign which could make them look like a pattern, a file or several names."""
        found: list[str] = []
        for names in (naming.names for naming in self._namings if not naming.names.are_defaults):
            found += names.take(np.flatnonzero(pc.match_substring_regex(_as_arrow(names), _SIGNS)))
        return dict.fromkeys(found)

    def _are_odd_names(self, items: list[str]) -> np.ndarray:
        return match_names(items, list(self._odd_names)) != ABSENT if items else np.empty(0, bool)

    def _match(self, wanted: list[str]) -> np.ndarray:
        found = np.full(len(wanted), ABSENT)
        for naming in self._namings:
            if (found == ABSENT).any():
                found = np.where(found == ABSENT, naming.at(match_names(wanted, naming.names)), found)
        return found

    def _hint(self, wanted: str, otherwise: str = "") -> str:
        names, plain = self._namings[0].names, plain_name(wanted)
        if near := [name for name in names if plain_name(name) == plain]:
            return f"; did you mean {' or '.join(map(quote, near[:2]))}?"
        return otherwise or f"; its first is {quote(next(filter(None, names), ''))}"


def is_pattern_or_file(item: str) -> bool:
    return is_pattern(item) or path_in(item) is not None


def match_patterns(patterns: Sequence[str], names: Names) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices (pattern, name) of all matches, sorted. Patterns are a shell's, with `*`, `?` and `[...]`.

    A pattern is tried only on the names that share its literal start, or its literal end if that is longer. So 100,000
    patterns such as `rs123_*` take one sweep over the names for each length of a start, and not one each.
    """
    anchored: dict[tuple[bool, int], dict[bytes, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
    for index, pattern in enumerate(patterns):
        start, end = WILDCARD.split(pattern, maxsplit=1)[0], _AFTER_WILDCARDS.findall(pattern)[0]
        at_end = len(end) > len(start) and "[" not in end
        anchor = (end if at_end else start).encode("utf-8", "surrogatepass")
        rest = pattern.removesuffix(end) if at_end else pattern.removeprefix(start)
        anchored[at_end, len(anchor)][anchor].append((index, rest))
    matches = [np.empty(0, np.int64)] * len(patterns)
    binary = _as_arrow(names) if patterns else None
    for (at_end, length), by_anchor in anchored.items():
        parts = pc.binary_slice(binary, *((-length, 2**31) if at_end else (0, length)))
        anchors = np.asarray(pc.index_in(parts, pa.array(by_anchor, pa.large_binary())).fill_null(ABSENT))
        # A column without a name, such as the place of a label, matches no pattern.
        sharing = np.flatnonzero((anchors != ABSENT) & (np.asarray(pc.binary_length(binary)) > 0))
        sharing = sharing[np.argsort(anchors[sharing], kind="stable")]
        bounds = np.searchsorted(anchors[sharing], np.arange(len(by_anchor) + 1)).tolist()
        for place, group in enumerate(by_anchor.values()):
            some = sharing[bounds[place] : bounds[place + 1]]
            for index, rest in group:
                matches[index] = some if rest == "*" else some[_fit(names.take(some), rest, patterns[index], at_end)]
    counts = np.array([len(some) for some in matches], np.int64)
    return np.repeat(np.arange(len(patterns)), counts), np.concatenate([np.empty(0, np.int64), *matches])


def _fit(names: Names, rest: str, pattern: str, at_end: bool) -> np.ndarray:
    """Returns whether each of `names`, which all have the literal start or end of `pattern`, matches its `rest`."""
    literal = len(pattern) - len(rest)
    # Many patterns have the same rest, which fnmatch then compiles once.
    varying = slice(None, -literal) if at_end else slice(literal, None)
    return np.fromiter((fnmatch.fnmatchcase(name[varying], rest) for name in names), bool, len(names))


def _as_arrow(names: Names) -> pa.Array:
    text, offsets = names.utf8()
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_binary(), len(names), buffers)
