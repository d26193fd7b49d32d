"""Reads the parameter `storage_options`. It may hold credentials, so no error quotes its value."""

import json
import re
from collections.abc import Mapping
from typing import Any

from oocgbm_storage.remote.credentials import StorageOptions, is_secret_option, reveal

_NAME = r"\s*[A-Za-z_][\w.-]*\s*"


def read_storage_options(value: Any) -> StorageOptions:
    if isinstance(value, str):
        text = reveal(value).strip()
        value = _from_json(text) if text.startswith("{") else _from_pairs(text)
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError
    return value if isinstance(value, StorageOptions) else StorageOptions(value)


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = error.pos + 1
    raise ValueError(f"the JSON is wrong at character {place}")


def _from_pairs(text: str) -> dict[str, Any]:
    """Read `a=1,b.c=2` as {"a": 1, "b": {"c": 2}}."""
    options: dict[str, Any] = {}
    for pair in re.split(rf",(?={_NAME}=)", text) if text else ():
        if (match := re.fullmatch(rf"({_NAME})=(.*)", pair, re.DOTALL)) is None:
            raise ValueError
        *outer, name = match[1].strip().split(".")
        inner = options
        for key in outer:
            if not isinstance(inner := inner.setdefault(key, {}), dict):
                raise ValueError
        inner[name] = _typed(name, match[2].strip())
    return options


def _typed(name: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    is_number = re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", text) and not is_secret_option(name)
    return json.loads(text) if is_number else text
