"""Labels that are text: two classes, of which a fixed rule makes one the positive."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.ingest.source import ColumnKind, is_on_gpu
from oocgbm.ingest.typed.matrix import TEXT_KINDS
from oocgbm.ingest.typed.values import as_names, kind_of
from oocgbm.user_text import quote

_POSITIVE = {"yes", "y", "true", "t", "positive", "pos", "+", "on", "1", "spam", "fraud", "success", "present"}
_NEGATIVE = {"no", "n", "false", "f", "negative", "neg", "-", "off", "0", "not", "non", "normal", "absent", "other"}
_NEGATIONS = ("un", "in", "dis", "non", "not", "no")
_REMEDY = "write the classes as the numbers 0, 1, 2, ..., or name another column with label="


@dataclasses.dataclass
class LabelTexts:
    """The distinct labels of some rows. Letter case does not count."""

    places: dict[str, str]  # where each of the first three was first seen
    are_numbers: bool  # then they are no classes: the column was merely typed as text
    codes: np.ndarray  # uint8 by row, into `places`; of use only while those are at most two


def encode_text_label(values: Any) -> tuple[np.ndarray, pa.Array] | None:
    """A vector of text as each row's index, or NaN, and the distinct texts. None for a vector of anything else."""
    if is_on_gpu(values) or getattr(getattr(values, "dtype", None), "kind", "O") not in TEXT_KINDS:
        return None
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        return None
    return as_names(column) if kind_of(column.type) == ColumnKind.TEXT else None


def read_text_labels(texts: pa.Array, codes: np.ndarray, place: Callable[[int], str]) -> tuple[np.ndarray, LabelTexts]:
    """The labels `texts[codes]` as numbers (0 for words), and as texts."""
    from oocgbm.ingest.values.strings import numbers_of

    numbers, is_word = numbers_of(texts)
    used, first_rows = np.unique(codes, return_index=True)
    places: dict[str, str] = {}
    classes = np.zeros(len(texts), np.uint8)
    for index in np.argsort(first_rows).tolist():
        text = texts[used[index]].as_py().lower()
        if text not in places:
            places[text] = place(int(first_rows[index]))
        classes[used[index]] = list(places).index(text)
        if len(places) > 2:
            break
    found = LabelTexts(places, not is_word[used].any(), classes[codes])
    if not found.are_numbers and len(places) > 2:
        word = int(is_word[codes].argmax())
        if not is_word[used[np.argsort(first_rows)[:3]]].any():
            text = quote(texts[codes[word]].as_py())
            raise InputError(f"{place(word)}: the label {text} is not a number, as others are; {_REMEDY}")
        choose_classes(places, None)
    return np.where(is_word, 0, numbers)[codes], found


def choose_classes(places: Mapping[str, str], known: Sequence[str] | None) -> list[str]:
    """The texts of the labels 0 and 1. `places` has the first labels met; `known` are the classes of a reference."""
    texts = list(places)
    if known is not None:
        for text in texts:
            if text not in known:
                raise InputError(
                    f"{places[text]}: the label is {quote(text)}, but the classes of the store that this data goes "
                    f"with are {quote(known[0])} and {quote(known[1])}"
                )
        return list(known)
    if len(texts) > 2:
        raise InputError(
            f"{places[texts[2]]}: the label {quote(texts[2])} is a third class, after {quote(texts[0])} and "
            f"{quote(texts[1])}; text labels can have two, so {_REMEDY}"
            + "; if line 1 names the columns, set header=true"
            * places[texts[0]].endswith(", line 1")
        )
    if len(texts) == 1:
        raise InputError(f"every label is {quote(texts[0])}, but text labels need two classes; {_REMEDY}")
    return sorted(texts, key=lambda text: (_leaning(text, texts), text))


def _leaning(text: str, both: Sequence[str]) -> int:
    """Below 0 for a word that says no, and above for one that says yes."""
    negates = any(re.sub(r"[\s_-]", "", text) == prefix + other for other in both for prefix in _NEGATIONS)
    first_word = re.split(r"(?<=\w)[\s_-]", text)[0]
    return -1 if negates or first_word in _NEGATIVE else int(text in _POSITIVE)
