"""Feature names in the model text, which has room only for plain, distinct words."""

import json
import re
from collections.abc import Sequence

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
    return written, header_json(changed) if changed else ""


def header_json(value: object) -> str:
    """One line of ASCII. LightGBM refuses a header line with a second "="."""
    return json.dumps(value, separators=(",", ":")).replace("=", r"\u003d")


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
