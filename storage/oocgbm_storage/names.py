"""`Names`: a read-only list of strings that keeps no Python object for each, since a table may have millions."""

import abc
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

ABSENT = -1
# At most this many names are Python strings at a time.
RUN_LENGTH = 1 << 14

_DEFAULT_NAME = re.compile(r"Column_(0|[1-9][0-9]{0,17})")
# A model's name may hold a lone surrogate, which plain UTF-8 refuses.
_ERRORS = "surrogatepass"


def default_name(number: int) -> str:
    return f"Column_{number}"


class Names(Sequence[str]):
    """The names of columns or features. It equals a list of the same strings, and finds a name without a search.

    Make one with `of`, `defaults`, `from_utf8` or `join`. Default names (Column_0, Column_1, ...) take no memory.
    """

    @staticmethod
    def of(names: Iterable[str]) -> "Names":
        return names if isinstance(names, Names) else Names.from_utf8(*_encoded(names))

    @staticmethod
    def defaults(count: int, first: int = 0) -> "Names":
        """Return `count` default names, of which the first has the number `first`."""
        return _Defaults(range(first, first + count))

    @staticmethod
    def from_utf8(text: Any, offsets: np.ndarray) -> "Names":
        """Return the names `text[offsets[i]:offsets[i + 1]]`, without copying the buffer `text`."""
        names = _Listed(np.frombuffer(text, np.uint8), offsets)
        if not len(names) or not (first := _DEFAULT_NAME.fullmatch(names[0])):
            return names
        defaults = Names.defaults(len(names), int(first[1]))
        return defaults if all(map(operator.eq, names.runs(), defaults.runs())) else names

    @staticmethod
    def join(parts: Sequence[Sequence[str]]) -> "Names":
        """Return the names of all `parts`, one after another."""
        if len(parts) == 1:
            return Names.of(parts[0])
        texts, offsets = zip(*(Names.of(part).utf8() for part in parts), strict=True)
        firsts = itertools.accumulate(map(len, texts), initial=0)
        ends = [some[1:] + first for some, first in zip(offsets, firsts, strict=False)]
        return Names.from_utf8(np.concatenate(texts), np.concatenate([[0], *ends]))

    @property
    def are_defaults(self) -> bool:
        """Whether the names are Column_0, Column_1 and so on, in that order."""
        return not self

    @property
    def nbytes(self) -> int:
        """The bytes of the text and its offsets, without the 12 a name that the first look-up adds."""
        return 0

    @abc.abstractmethod
    def utf8(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the arguments of `from_utf8`, which are also the buffers of an Arrow array of large strings."""

    def find(self, wanted: Sequence[str]) -> np.ndarray:
        """Return the index of each of `wanted` (int64), or ABSENT. Of equal names, the first is found."""
        found, remaining = np.empty(len(wanted), np.int64), iter(wanted)
        for start in range(0, len(wanted), RUN_LENGTH):
            found[start : start + RUN_LENGTH] = self._find_run(list(itertools.islice(remaining, RUN_LENGTH)))
        return found

    def repeats(self) -> np.ndarray:
        """Return the indices of the names that equal an earlier one, ascending."""
        return np.empty(0, np.int64)

    def take(self, indices: ArrayLike) -> "Names":
        """Return the names at `indices`, which are not negative."""
        indices = np.asarray(indices, np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"there are only {len(self)} names")
        if len(indices) and (np.diff(indices) == 1).all():
            return self._between(int(indices[0]), int(indices[-1]) + 1)
        return self._taken(indices)

    def _taken(self, indices: np.ndarray) -> "Names":
        runs = (self._at(indices[start : start + RUN_LENGTH]) for start in range(0, len(indices), RUN_LENGTH))
        return Names.of(itertools.chain.from_iterable(runs))

    def replaced(self, indices: ArrayLike, others: Sequence[str]) -> "Names":
        """Return a copy that has `others` at `indices`."""
        if not len(others):
            return self
        order, replacements = np.argsort(indices, kind="stable"), Names.of(others)
        places = np.asarray(indices)[order]

        def patched(start: int, run: list[str]) -> list[str]:
            low, high = np.searchsorted(places, [start, start + len(run)])
            for place, name in zip((places[low:high] - start).tolist(), replacements._at(order[low:high]), strict=True):
                run[place] = name
            return run

        return Names.of(itertools.chain.from_iterable(map(patched, itertools.count(0, RUN_LENGTH), self.runs())))

    def runs(self) -> Iterator[list[str]]:
        """Yield all the names, as lists of `RUN_LENGTH` strings. The last list may be shorter."""
        for start in range(0, len(self), RUN_LENGTH):
            yield self._run(start, min(start + RUN_LENGTH, len(self)))

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        if start or stop is not None:
            return super().index(value, start, len(self) if stop is None else stop)
        if not isinstance(value, str) or (found := int(self._find_run([value])[0])) == ABSENT:
            raise ValueError(f"{value!r} is not among the names")
        return found

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str) and self._find_run([value])[0] != ABSENT

    @overload
    def __getitem__(self, index: int | np.integer) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "Names": ...
    def __getitem__(self, index: int | np.integer | slice) -> "str | Names":
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            return self._between(start, max(start, stop)) if step == 1 else self.take(np.arange(start, stop, step))
        start = range(len(self))[index]
        return self._run(start, start + 1)[0]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.runs())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Names | list | tuple):
            return NotImplemented
        return self is other or (len(self) == len(other) and self._equals(other))

    def __repr__(self) -> str:
        return f"Names({list(self[:10])}{f' and {len(self) - 10} more' if len(self) > 10 else ''})"

    def _equals(self, other: Sequence[str]) -> bool:
        """Return whether `other`, which has the same length, has the same names."""
        return all(map(operator.eq, self, other))

    @abc.abstractmethod
    def _between(self, start: int, stop: int) -> "Names": ...

    @abc.abstractmethod
    def _run(self, start: int, stop: int) -> list[str]: ...

    @abc.abstractmethod
    def _at(self, indices: np.ndarray) -> list[str]: ...

    @abc.abstractmethod
    def _find_run(self, wanted: list[str]) -> Sequence[int]: ...


def _encoded(names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the UTF-8 bytes of `names` back to back, and the offsets at which they start and end."""
    texts, offsets, remaining = bytearray(), bytearray(8), iter(names)
    while run := list(itertools.islice(remaining, RUN_LENGTH)):
        text = "".join(run)
        sized = run if text.isascii() else [name.encode("utf-8", _ERRORS) for name in run]
        offsets += (len(texts) + np.fromiter(map(len, sized), np.int64, len(run)).cumsum()).data
        texts += text.encode("utf-8", _ERRORS)
    return np.frombuffer(texts, np.uint8), np.frombuffer(offsets, np.int64)


class _Defaults(Names):
    """Default names with consecutive `numbers`."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Names.defaults, (len(self), self._numbers.start)

    @property
    def are_defaults(self) -> bool:
        return not self or self._numbers.start == 0

    def utf8(self) -> tuple[np.ndarray, np.ndarray]:
        return _encoded(self)

    def find(self, wanted: Sequence[str]) -> np.ndarray:
        return np.arange(len(self)) if isinstance(wanted, _Defaults) and self == wanted else super().find(wanted)

    def _equals(self, other: Sequence[str]) -> bool:
        return self._numbers == other._numbers if isinstance(other, _Defaults) else super()._equals(other)

    def _between(self, start: int, stop: int) -> Names:
        return _Defaults(self._numbers[start:stop])

    def _run(self, start: int, stop: int) -> list[str]:
        return list(map(default_name, self._numbers[start:stop]))

    def _at(self, indices: np.ndarray) -> list[str]:
        return list(map(default_name, (indices + self._numbers.start).tolist()))

    def _find_run(self, wanted: list[str]) -> Sequence[int]:
        numbers = (int(match[1]) if match else ABSENT for match in map(_DEFAULT_NAME.fullmatch, wanted))
        return [number - self._numbers.start if number in self._numbers else ABSENT for number in numbers]


class _Listed(Names):
    """Names that lie back to back in `text`. The first look-up sorts their hashes, which take 12 bytes a name."""

    def __init__(self, text: np.ndarray, offsets: np.ndarray) -> None:
        self._text, self._offsets = text, offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        # The hashes stay behind, since Python's differ from process to process.
        return Names.from_utf8, self.utf8()

    @property
    def nbytes(self) -> int:
        return int(self._offsets[-1] - self._offsets[0]) + self._offsets.nbytes

    def utf8(self) -> tuple[np.ndarray, np.ndarray]:
        first = self._offsets[0]
        return self._text[first : self._offsets[-1]], self._offsets - first if first else self._offsets

    def repeats(self) -> np.ndarray:
        hashes, order = self._sorted_hashes
        suspects = np.sort(order[1:][hashes[1:] == hashes[:-1]]).astype(np.int64)
        return suspects[self.find(self.take(suspects)) != suspects] if len(suspects) else suspects

    def _equals(self, other: Sequence[str]) -> bool:
        if isinstance(other, _Listed):
            return all(map(np.array_equal, self.utf8(), other.utf8()))
        return super()._equals(other)

    def _between(self, start: int, stop: int) -> Names:
        return self if stop - start == len(self) else Names.from_utf8(self._text, self._offsets[start : stop + 1])

    def _taken(self, indices: np.ndarray) -> Names:
        starts, lengths = self._offsets[indices], self._offsets[indices + 1] - self._offsets[indices]
        offsets = np.r_[0, np.cumsum(lengths)]
        text = np.empty(offsets[-1], np.uint8)
        for first in range(0, len(indices), RUN_LENGTH):
            stop = min(first + RUN_LENGTH, len(indices))
            shifts = np.repeat(starts[first:stop] - offsets[first:stop], lengths[first:stop])
            text[offsets[first] : offsets[stop]] = self._text[np.arange(offsets[first], offsets[stop]) + shifts]
        return Names.from_utf8(text, offsets)

    def _run(self, start: int, stop: int) -> list[str]:
        bounds = self._offsets[start : stop + 1].tolist()
        first = bounds[0]
        text = self._text[first : bounds[-1]].tobytes()
        if not text.isascii():
            return self._at(np.arange(start, stop))
        letters = text.decode()
        return [letters[low - first : high - first] for low, high in itertools.pairwise(bounds)]

    def _at(self, indices: np.ndarray) -> list[str]:
        text, starts, stops = self._text.data, self._offsets[indices].tolist(), self._offsets[indices + 1].tolist()
        return [str(text[start:stop], "utf-8", _ERRORS) for start, stop in zip(starts, stops, strict=True)]

    @functools.cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of the names in ascending order, and the index of each one's name."""
        hashes = np.fromiter(map(hash, self), np.int64, len(self))
        order = np.argsort(hashes, kind="stable").astype(np.int32)
        hashes.sort()
        return hashes, order

    def _find_run(self, wanted: list[str]) -> Sequence[int]:
        hashes, order = self._sorted_hashes
        keys = np.fromiter(map(hash, wanted), np.int64, len(wanted))
        places, found = np.searchsorted(hashes, keys), np.full(len(wanted), ABSENT)
        # Different names may share a hash, so each place with that hash is tried in turn.
        seeking = np.flatnonzero(places < len(hashes))
        while len(seeking := seeking[hashes[places[seeking]] == keys[seeking]]):
            candidates = order[places[seeking]]
            is_equal = np.array(list(map(operator.eq, self._at(candidates), map(wanted.__getitem__, seeking.tolist()))))
            found[seeking[is_equal]] = candidates[is_equal]
            places[seeking] += 1
            seeking = seeking[~is_equal & (places[seeking] < len(hashes))]
        return found.tolist()
