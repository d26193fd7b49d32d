"""Writes the names of features and categories so that LightGBM can load them, and restores the features' names."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm.errors import InputError

# White space and controls split the list, LightGBM's JSON dump breaks on or refuses the punctuation, lone
# surrogates have no UTF-8, and LightGBM's header parser drops an outer "=".
_UNSAFE = re.compile(r'[\s\x00-\x1f\x7f-\x9f\ud800-\udfff",:\[\]{}\\]|^=|=$')


def encode_names(names: Sequence[str]) -> tuple[list[str], str]:
    """Return plain, distinct names that LightGBM can load, and the JSON that restores those changed ("" for none)."""
    written = list(names)
    used = set()
    changed = {}
    for index, name in enumerate(names):
        if name and name not in used and not _UNSAFE.search(name):
            used.add(name)
        else:
            changed[index] = name
    for index, name in changed.items():
        plain = _UNSAFE.sub("_", name) or f"Column_{index}"
        while plain in used:
            plain = f"{plain}_{index}"
        used.add(plain)
        written[index] = plain
    return written, header_json(changed)


def header_json(value: object) -> str:
    """Return JSON for a header line, or "" for an empty value. "=" is escaped, since LightGBM refuses a second one."""
    return json.dumps(value, separators=(",", ":")).replace("=", r"\u003d") if value else ""


def decode_names(written: list[str], originals: str) -> list[str]:
    """Return the original feature names, given the two results of `encode_names`."""
    names = list(written)
    try:
        for index, name in json.loads(originals or "{}").items():
            if not isinstance(name, str) or int(index) < 0:
                raise ValueError
            names[int(index)] = name
    except (ValueError, AttributeError, IndexError, RecursionError):
        raise InputError("original_feature_names is not a JSON object of names by feature index") from None
    return names


def pandas_lists(categories: Mapping[int, list[str]], frame_lists: Mapping[int, list[Any]]) -> str:
    """Return the `pandas_categorical` with which LightGBM turns a frame's category columns into our codes.

    Where all categories are their own codes the list is empty, so that LightGBM refuses a category column instead of
    taking its positions.
    """
    lists = {feature: _typed(names) for feature, names in categories.items()} | dict(frame_lists)
    return json.dumps([lists[feature] for feature in sorted(lists)])


def _typed(names: list[str]) -> list[Any]:
    """Return the names as numbers or booleans if they all spell those, since LightGBM compares values and not text."""
    try:
        values = [json.loads(name) for name in names]
    except (ValueError, RecursionError):
        return names
    are_numbers = all(type(value) is int or (type(value) is float and math.isfinite(value)) for value in values)
    are_booleans = all(type(value) is bool for value in values)
    return values if (are_numbers or are_booleans) and len(set(values)) == len(values) else names


def checked_texts(values: Any) -> list[str]:
    """Return a JSON list of texts. Raise ValueError for any other value."""
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise ValueError
    "".join(values).encode()  # This refuses a lone surrogate, which no input can hold.
    return list(values)
