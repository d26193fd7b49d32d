"""Feature names in the model text, which has room only for plain, distinct words."""

import json
import re
from collections.abc import Sequence

import numpy as np

from oocgbm.errors import InputError

# White space and controls split the list, LightGBM's JSON dump breaks on or refuses the punctuation, lone
# surrogates have no UTF-8, and LightGBM's header parser drops an outer "=".
_UNSAFE = re.compile(r'[\s\x00-\x1f\x7f-\x9f\ud800-\udfff",:\[\]{}\\]|^=|=$')


def encode_names(names: Sequence[str]) -> tuple[list[str], str]:
    """Names that LightGBM can load, and the JSON that restores the changed ones (empty if none changed)."""
    written = list(names)
    taken = set()
    changed = {}
    for index, name in enumerate(names):
        if name and name not in taken and not _UNSAFE.search(name):
            taken.add(name)
        else:
            changed[index] = name
    for index, name in changed.items():
        plain = _UNSAFE.sub("_", name) or f"Column_{index}"
        while plain in taken:
            plain = f"{plain}_{index}"
        taken.add(plain)
        written[index] = plain
    # LightGBM refuses a header line with a second "=".
    return written, json.dumps(changed, separators=(",", ":")).replace("=", r"\u003d") if changed else ""


def decode_names(written: list[str], originals: str) -> list[str]:
    """The inverse of `encode_names`."""
    names = list(written)
    try:
        for index, name in json.loads(originals or "{}").items():
            if not isinstance(name, str) or int(index) < 0:
                raise ValueError
            names[int(index)] = name
    except (ValueError, AttributeError, IndexError, RecursionError):
        raise InputError("original_feature_names is not a JSON object of names by feature index") from None
    return names


def match_features(model_names: Sequence[str], used: np.ndarray, names: Sequence[str], source: str) -> np.ndarray:
    """Where the model's `used` features are among a store's: by name if both have real names, else by position."""
    if _are_generated(model_names) or _are_generated(names):
        if len(names) != len(model_names):
            raise InputError(f"{source} has {len(names)} features, but the model has {len(model_names)}")
        return used
    if list(model_names) == list(names):
        return used
    # LightGBM's own models have underscores for spaces.
    places = {name.replace(" ", "_"): place for place, name in enumerate(names)}
    places |= {name: place for place, name in enumerate(names)}
    found = np.array([places.get(name, -1) for name in model_names], np.int64)[used]
    for feature in used[found < 0][:1]:
        raise InputError(f"{source} has no feature {model_names[feature]!r}, which the model uses")
    return found


def _are_generated(names: Sequence[str]) -> bool:
    return all(name == f"Column_{index}" for index, name in enumerate(names))
