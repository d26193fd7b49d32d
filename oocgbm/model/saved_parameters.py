"""The `parameters:` section of a model, as the values that `train` takes."""

import json
from collections.abc import Mapping
from typing import Any

from oocgbm.params import Params


def typed_parameters(texts: Mapping[str, str]) -> dict[str, Any]:
    """As LightGBM's Python package gives them: numbers, booleans and lists, and without those that are empty."""
    defaults = vars(Params()) | {"gpu_device_id": -1}  # one number in LightGBM, though we take a list
    return {name: _typed(text, defaults.get(name)) for name, text in texts.items() if text}


def _typed(text: str, default: Any) -> Any:
    if isinstance(default, bool) and text in ("0", "1"):
        return text == "1"
    try:
        values = json.loads(f"[{text}]")
    except (ValueError, RecursionError):
        return text.split(",") if isinstance(default, tuple) else text
    return values[0] if len(values) == 1 and not isinstance(default, tuple) else values
