"""Turns labels that are text into classes, by one rule for files, kept columns and arrays."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import ColumnKind, is_on_gpu
from oocgbm.readers.typed.matrix import TEXT_KINDS
from oocgbm.readers.values.arrow_columns import as_names, kind_of
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.user_text import quote

MOST_CLASSES = 1000

# Three numbers are enough to show that a column holds neither classes nor only the codes 0 and 1.
_MOST_NUMBERS = 3
_MOST_LISTED = 6
_CODES = {"0", "1", "false", "true"}
_POSITIVE = {"yes", "y", "true", "t", "positive", "pos", "+", "on", "1", "spam", "fraud", "success", "present"}
_NEGATIVE = {"no", "n", "false", "f", "negative", "neg", "-", "off", "0", "not", "non", "normal", "absent", "other"}
_NEGATIONS = ("un", "in", "dis", "non", "not", "no")


@dataclasses.dataclass
class LabelTexts:
    """Some rows' text labels: the distinct texts in lower case, and for each row the index of its text."""

    places: dict[str, str]  # each text, and the row where it first appears; of numbers, only the first few
    are_numbers: bool  # whether every text reads as a number, so that the column is only typed as text
    codes: np.ndarray  # uint16 by row: the label's index in `places`, or else the index after the last


class LabelTally:
    """Collects a column's distinct labels. Fails early if there are too many, or words among several numbers."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        self._words: list[str] = []
        self._numbers: list[str] = []

    def add(self, places: Mapping[str, str]) -> None:
        if not (new := [text for text in places if text not in self.places]):
            return
        for text, is_word in zip(new, numbers_of(pa.array(new))[1].tolist(), strict=True):
            if is_word or len(self._numbers) < _MOST_NUMBERS:
                self.places[text] = places[text]
                (self._words if is_word else self._numbers).append(text)
        if self._words and len(self._numbers) > 1:
            place = self.places[self._words[0]]
            raise InputError(
                f"{place}: the label {quote(self._words[0])} is not a number, as others are; correct it, add it to "
                "missing_values and give missing_label=skip, or name another column with label="
                + "; if line 1 names the columns, set header=true"
                * place.endswith(", line 1")
            )
        if len(self.places) > MOST_CLASSES:
            text, place = list(self.places.items())[MOST_CLASSES]
            raise InputError(
                f"{place}: with {quote(text)} the labels have over {MOST_CLASSES:,} different texts, which is the "
                "limit for classes; name another column with label=, or write the classes as the numbers 0, 1, 2, ..."
            )

    def classes(self, known: Sequence[str] | None) -> list[str]:
        """Returns the texts of the labels 0, 1, ..., or an empty list if the labels are numbers.

        `known` has the training data's classes, which these labels must be among. It is None if these labels are the
        training data, and empty if the classes will be matched later, when training starts.
        """
        if known is None and self._words and len(self.places) == 1:
            raise InputError(
                f"every label is {quote(self._words[0])} (letter case aside), but text labels need two classes or "
                "more; add rows of another class, or name another column with label="
            )
        if not known:
            return order_classes(self.places) if self._words else []
        known = composed(known)
        strangers = [text for text in self.places if text not in known]
        if len(known) == 2 and len(strangers) == len(self.places) and _CODES.issuperset(strangers):
            return []
        for text in strangers:
            raise InputError(
                f"{self.places[text]}: the label is {quote(text)}, but the classes of the data that it goes with are "
                f"{list_classes(known)}; correct it, or bin the rows of all classes at once"
            )
        return known


def encode_text_label(values: Any) -> tuple[np.ndarray, pa.Array] | None:
    """Returns each label's index into the distinct texts (NaN if missing), and those texts. None if not text."""
    if is_on_gpu(values) or getattr(getattr(values, "dtype", None), "kind", "O") not in TEXT_KINDS:
        return None
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        return None
    return as_names(column) if kind_of(column.type) == ColumnKind.TEXT else None


def read_text_labels(texts: pa.Array, codes: np.ndarray, place: Callable[[int], str]) -> tuple[np.ndarray, LabelTexts]:
    """Returns the labels `texts[codes]` as numbers (a word is 0, NaN stays) and as `LabelTexts`. `place` names rows."""
    numbers, is_word = numbers_of(texts)
    indices = np.nan_to_num(codes, nan=len(texts)).astype(np.int64)
    first_rows = np.full(len(texts) + 1, len(codes))
    np.minimum.at(first_rows, indices, np.arange(len(codes)))
    used = np.flatnonzero(first_rows[:-1] < len(codes))
    used = used[np.argsort(first_rows[used])]
    listed = used[is_word[used] | (np.cumsum(~is_word[used]) <= _MOST_NUMBERS)]
    places: dict[str, str] = {}
    order: dict[str, int] = {}
    by_index = np.full(len(texts) + 1, -1)
    for index in listed.tolist():
        text = texts[index].as_py().lower()
        if text not in order:
            order[text], places[text] = len(order), place(int(first_rows[index]))
        by_index[index] = order[text]
        if len(order) > MOST_CLASSES:
            break
    by_index[by_index < 0] = len(order)
    found = LabelTexts(places, not is_word[used].any(), by_index.astype(np.uint16)[indices])
    return np.append(np.where(is_word, 0, numbers), np.nan)[indices], found


def class_numbers(texts: Iterable[str], codes: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Returns the index in `classes` of each row's label `texts[code]`, or NaN for the code `len(texts)`."""
    numbers = {text: number for number, text in enumerate(classes)}
    return np.array([*(numbers[text] for text in texts), np.nan])[codes]


def order_classes(texts: Collection[str]) -> list[str]:
    """Returns the classes sorted. If there are just two, a word like "no" comes first and one like "yes" last."""
    return sorted(texts, key=lambda text: (_leaning(text, texts) if len(texts) == 2 else 0, text))


def composed(classes: Sequence[str]) -> list[str]:
    """Returns the classes in Unicode form NFC, as labels are read. Older stores and models may hold other forms."""
    return [unicodedata.normalize("NFC", text) for text in classes]


def list_classes(classes: Sequence[str]) -> str:
    """Returns the classes for a message, as in "'no' and 'yes'"."""
    return _listed([quote(text) for text in classes])


def describe_classes(classes: Sequence[str]) -> str:
    """Returns the classes with their numbers, as in "'no' as 0 and 'yes' as 1"."""
    return _listed([f"{quote(text)} as {number}" for number, text in enumerate(classes)])


def _listed(items: list[str]) -> str:
    *others, last = items[:_MOST_LISTED] + [f"{len(items) - _MOST_LISTED:,} more"] * (len(items) > _MOST_LISTED)
    return f"{', '.join(others)} and {last}" if others else last


def _leaning(text: str, both: Collection[str]) -> int:
    """Returns -1 if `text`, one of `both` classes, means no or negates the other; 1 if it means yes; otherwise 0."""
    negates = any(re.sub(r"[\s_-]", "", text) == prefix + other for other in both for prefix in _NEGATIONS)
    first_word = re.split(r"(?<=\w)[\s_-]", text)[0]
    return -1 if negates or first_word in _NEGATIVE else int(text in _POSITIVE)
