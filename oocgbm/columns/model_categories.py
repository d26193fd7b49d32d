"""Translates between a model's or store's categories, the texts that readers give, and a pandas frame's values."""

import dataclasses
import datetime
import math
import sys
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.model import Model
from oocgbm.model.pandas_categories import frame_lists, has_pandas_lists, lists_by_feature
from oocgbm.readers.values.arrow_columns import as_names
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote

_WHOLE_NUMBERS_IN_FLOAT32 = 2**24
# Fewer rows may well have nothing but new categories.
_LEAST_ROWS = 20


@dataclasses.dataclass
class NewCategories:
    """Collects a column's values while none is a `known` category, to spot a renaming such as M/F for male/female."""

    known: pa.Array
    names: dict[str, None] = dataclasses.field(default_factory=dict)  # the first ones, enough to outnumber `known`
    has_words: bool = False

    def note(self, names: pa.Array) -> None:
        if len(self.names) <= len(self.known):
            self.names |= dict.fromkeys(names[: len(self.known) + 1].to_pylist())
        self.has_words = self.has_words or bool(numbers_of(names)[1].any())

    def add(self, later: "NewCategories") -> None:
        self.note(pa.array(later.names, pa.large_string()))
        self.has_words |= later.has_words

    def may_be_renamed(self) -> bool:
        """Returns whether the values seen may be `known` renamed: there are equally many, or numbers replace words."""
        are_codes = not self.has_words and len(self.known) > 0 and bool(numbers_of(self.known)[1].all())
        return len(self.names) > 1 and (len(self.names) == len(self.known) or are_codes)

    def check(self, column: str, rows: int) -> None:
        """Refuses the column if `may_be_renamed`, unless it has too few `rows` to tell. `column` names it in errors."""
        if rows >= _LEAST_ROWS and self.may_be_renamed():
            given, known = list(self.names)[:3], self.known[:3].to_pylist()
            raise InputError(
                f"{column} has {', '.join(map(quote, given))}, and none of the training data's categories, such as "
                f"{', '.join(map(quote, known))}; write them as in training, or set bad_rows=missing if they are all "
                "new"
            )


def warn_of_new_categories(column: str, known: Sequence[Any]) -> None:
    log.warning(
        "%s has none of the model's categories, such as %s, so all its values count as missing",
        column,
        ", ".join(quote(str(value)) for value in known[:2]),
    )


def value_lists(model: Model, find_text_features: Callable[[], list[int]]) -> Mapping[int, list[Any]]:
    """Returns the categories, in the order of their codes, of each model feature that was a pandas `category` column.

    LightGBM's models do not say which features those were, so `find_text_features` supplies the data's text features.
    """
    if not has_pandas_lists(model):
        return frame_lists(model)
    return lists_by_feature(model, text_features) if (text_features := find_text_features()) else {}


def category_names(model: Model, lists: Mapping[int, list[Any]], wanted: Collection[int]) -> Mapping[int, list[str]]:
    """Returns category names by feature: the model's text ones, plus the pandas `lists` of the `wanted` features."""
    spelt = {feature: distinct_names(lists[feature], model.feature_names[feature]) for feature in {*wanted} & {*lists}}
    return model.categories | spelt


def spellings(values: list[Any], missing: tuple[str, ...] = ()) -> list[str | None]:
    """Returns each value as the text that a file reader would give, or None if it is NA, null or in `missing`."""
    try:
        column = pa.array(values, None if values else pa.string())
    except (pa.ArrowException, OverflowError, UnicodeError):
        column = pa.array([str(value).encode(errors="replace").decode() for value in values])
    indices, found = as_names(column, missing)
    names = found.to_pylist()
    return [None if math.isnan(index) else names[int(index)] for index in indices.tolist()]


def names_of_text(lists: Mapping[int, list[Any]]) -> dict[int, list[str]]:
    """Returns the category `lists` that hold only strings, spelt as by a file reader, less repeats and missing ones."""
    return {key: _names(values) for key, values in lists.items() if all(isinstance(value, str) for value in values)}


def _names(values: list[Any]) -> list[str]:
    return [name for name in dict.fromkeys(spellings(values)) if name is not None]


def has_caseless_values(values: list[Any]) -> bool:
    """Returns whether a frame's categories include text, and no two texts differ only in letter case."""
    texts = [value for value in values if isinstance(value, str)]
    return len({_alike(text, ignores_case=True) for text in texts}) == len(texts) > 0


def distinct_names(values: list[Any], feature_name: str) -> list[str]:
    """Returns categories as the texts that a file reader would give. Fails if two are equal or one reads as missing."""
    names = _names(values)
    if len(names) < len(values):
        raise InputError(
            f"the categories of {quote(feature_name)} cannot be told from each other, or from missing values, "
            "once they are text; give a pandas frame"
        )
    return names


def codes_of_names(cells: np.ndarray, dictionary: pa.Array, names: pa.Array) -> np.ndarray:
    """Turns `cells`, which index `dictionary`, into indices of `names`. Missing and unknown texts become NaN."""
    codes = np.asarray(pc.index_in(dictionary.cast(pa.large_string()), names).cast(pa.float64()))
    return np.append(codes, np.nan)[np.fmax(cells, -1).astype(np.int64)]


def listed_values(categories: Any, name: str) -> list[Any]:
    """Returns the pandas index `categories` as a list that JSON can hold. `name` names the column in errors."""
    values = [_plain(value) for value in categories.tolist()]
    if len(set(values)) < len(values):
        raise InputError(f"some categories of {quote(name)} are the same once they are text; rename them")
    return values


def with_codes(
    frame: Any, lists_by_column: Mapping[int, list[Any]], caseless: Collection[int], checked: Collection[int] = ()
) -> Any:
    """Returns the frame with each column in `lists_by_column` replaced by its values' indices in that list.

    Values are compared as in LightGBM, so a category such as "NA" is not missing. Unicode form is ignored, and so is
    letter case in the columns `caseless`. A column in `checked` is refused if its categories seem to be renamed.
    """
    coded = frame.copy(deep=False)
    for column, values in lists_by_column.items():
        coded.isetitem(column, _codes(frame.iloc[:, column], values, column in caseless, column in checked))
    return coded


def _codes(column: Any, values: list[Any], ignores_case: bool, is_checked: bool) -> np.ndarray:
    indices, distinct = sys.modules["pandas"].factorize(column)
    if column.dtype.kind in "iuf" and len(distinct) and values and all(isinstance(value, str) for value in values):
        raise InputError(
            f"column {quote(str(column.name))} holds numbers, but the model's categories are text; "
            "give their names, or all the columns as an array with their codes"
        )
    code_of = {value: code for code, value in enumerate(values)}
    given = list(map(_plain, distinct.tolist()))
    if unseen := [value for value in given if isinstance(value, str) and value not in code_of]:
        alike = {_alike(value, ignores_case): code for value, code in code_of.items() if isinstance(value, str)}
        code_of |= {value: alike[key] for value in unseen if (key := _alike(value, ignores_case)) in alike}
    codes = [code_of.get(value, np.nan) for value in given]
    # One unseen category is ordinary, but a whole column of them is likely a mistake.
    if values and np.isnan(codes).all() and (rows := int(np.count_nonzero(indices >= 0))) > 1:
        described = f"column {quote(str(column.name))}"
        if is_checked and all(isinstance(value, str) for value in values):
            new = NewCategories(pa.array(_names(values), pa.large_string()))
            new.note(pa.array(_names(given), pa.large_string()))
            new.check(described, rows)
        warn_of_new_categories(described, values)
    return np.array([*codes, np.nan], np.float32 if len(values) <= _WHOLE_NUMBERS_IN_FLOAT32 else np.float64)[indices]


def _alike(text: str, ignores_case: bool) -> str:
    text = unicodedata.normalize("NFC", text)
    return text.lower() if ignores_case else text


def _plain(value: Any) -> Any:
    """Returns `value` in a type that JSON can hold. An interval, a date or any other such object becomes text."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, datetime.datetime):
        instant = value.astimezone(datetime.UTC).replace(tzinfo=None) if value.tzinfo else value
        return str(instant).removesuffix(" 00:00:00")
    return str(value)
