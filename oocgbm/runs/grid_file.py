"""Reads the file that the parameter `grid` names, and lists its combinations of values."""

import itertools
import math
import tomllib
from typing import Any

from oocgbm.errors import ParameterError
from oocgbm.files.name_files import read_json, read_name_file
from oocgbm.params import Params, canonical_names

_MOST_COMBINATIONS = 10_000
_FORM = "parameters, each with a value or a list of the values to try"


def read_grid(path: str, params: Params) -> list[dict[str, Any]]:
    """Return the settings of each combination, under the parameters' main names. The last parameter varies fastest.

    A file may hold several grids, as a JSON list or as TOML's tables `[[grid]]`. They share the keys above them.
    """
    content = _content(path, params)
    shared = dict(content) if isinstance(content, dict) else {"grid": content}
    tables = shared.pop("grid", [{}])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise ParameterError(f"grid={path} must hold {_FORM}")
    grids = [_choices(shared, path) | _choices(table, path) for table in tables]
    if not any(grids):
        raise ParameterError(f"grid={path} is empty; it must hold {_FORM}")
    if (count := sum(math.prod(map(len, grid.values())) for grid in grids)) > _MOST_COMBINATIONS:
        raise ParameterError(f"grid={path} has {count:,} combinations, and a run takes at most {_MOST_COMBINATIONS:,}")
    return [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]


def _content(path: str, params: Params) -> Any:
    text = "\n".join(read_name_file(path, params))
    if path.lower().endswith(".json") or (not path.lower().endswith(".toml") and "=" not in text.partition(":")[0]):
        return read_json(path, params)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ParameterError(f'grid={path} is not TOML, in which text needs quotes, as in "binary": {error}') from None


def _choices(table: dict[str, Any], path: str) -> dict[str, list[Any]]:
    choices = {}
    for spelling, given in table.items():
        values = given if isinstance(given, list) else [given]
        if not values or spelling == "grid" or any(value is None or isinstance(value, dict) for value in values):
            raise ParameterError(f"grid={path} has no usable value for {spelling!r}; it must hold {_FORM}")
        try:
            (name,) = canonical_names({spelling: values[0]}, strict=True)
        except ParameterError as error:
            raise ParameterError(f"grid={path}: {error}") from None
        if name in choices:
            raise ParameterError(f"grid={path} gives {name} twice, once as {spelling}")
        choices[name] = values
    return choices
