"""Reads the files of names that a list of columns has as `file:PATH`, and the lines of other small files."""

import contextlib
import functools
import json
import os
import re
import stat
import sys
from typing import Any

import xxhash

from oocgbm.errors import ParameterError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.params.column_lists import path_in, paths_in, split_items
from oocgbm.params.kinds import BY_NAME
from oocgbm.params.table import FORCED_BINS
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Names, StoreError
from oocgbm_storage.locations import Location

# Ten million names fit. A larger file is data that was named by mistake.
_MOST_BYTES = 256 << 20
_LINE_BREAK = re.compile(r"\r\n?|\n")


def all_items(text: str, params: Params) -> list[str]:
    """Return the items of a parsed list and the lines of its readable files, before a table's names are known."""
    items = split_items(text)
    for path in paths_in(text):
        with contextlib.suppress(ParameterError):
            items += filter(None, map(unquoted, read_name_file(path, params)))
    return items


def read_name_file(path: str, params: Params) -> list[str]:
    """Return all the lines of a file of names, blank ones too, without the spaces around them."""
    try:
        content = _content(locate(path, params))
    except (OSError, StoreError) as error:
        raise ParameterError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > _MOST_BYTES:
        raise ParameterError(f"{path} is too large to be a list of names or bounds")
    for encoding in filter(None, (json.detect_encoding(content), params.encoding)):
        with contextlib.suppress(UnicodeError):
            return [line.strip() for line in _LINE_BREAK.split(content.decode(encoding))]
    raise ParameterError(f"{path} is not {params.encoding or 'UTF-8'} text; give its encoding, such as encoding=cp1252")


def unquoted(line: str) -> str:
    """Return a line without the quotes and empty cells that a spreadsheet adds. A `# comment` becomes empty."""
    cell = "" if line.startswith("#") else line.strip(",; \t")
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1].replace(cell[0] * 2, cell[0]).strip()
    return cell


def numbers_in_file(text: str, params: Params) -> str | None:
    """Return "0,2" if the parsed list `text` is only a file with the lines 0 and 2. Return None for any other list."""
    words = all_items(text, params)[1:] if paths_in(text) and len(split_items(text)) == 1 else []
    return ",".join(words) if words and all(word.isascii() and word.isdigit() for word in words) else None


def recorded_value(params: Params, name: str) -> Any:
    """Return the parameter `name` for a record or a key: in a list of columns, a hash of a file's names replaces it.

    So the value changes when the file does, and it holds no path that could be read later. `forcedbins_filename`
    becomes a hash too.
    """
    value = getattr(params, name)
    if name == FORCED_BINS and value is not None:
        try:
            words = " ".join(read_name_file(value, params)).split()
        except ParameterError as error:
            raise ParameterError(f"{name}: {error}") from None
        return f"<a file of bounds: {xxhash.xxh3_64_hexdigest(ascii(''.join(words)).encode())}>"
    if not (isinstance(value, str) and value.startswith(BY_NAME) and paths_in(value)):
        return value

    def recorded(item: str) -> str:
        # An item that is no file may be a column's name.
        with contextlib.suppress(ParameterError):
            if path := path_in(item):
                names = list(filter(None, read_name_file(path, params)))
                return f"<a file of {len(names)} names: {xxhash.xxh3_64_hexdigest(ascii(names).encode())}>"
        return item

    return BY_NAME + ",".join(map(recorded, split_items(value)))


def _content(path: Location) -> bytes:
    if isinstance(status := path.stat(), os.stat_result) and stat.S_ISFIFO(status.st_mode):
        return _content_of_pipe(path, status.st_ino)
    return _read(path)


@functools.cache
def _content_of_pipe(path: Location, inode: int) -> bytes:
    """Return what came through a pipe, such as a shell's `<(...)`, which can be read only once."""
    return _read(path)


def _read(path: Location) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_BYTES + 1)


def read_json(path: str, params: Params) -> Any:
    """Return the content of a user's JSON file, or None if it is nested too deeply or has an endless number."""
    try:
        return json.loads("\n".join(read_name_file(path, params)))
    except ParameterError:
        raise
    except json.JSONDecodeError as error:
        raise ParameterError(f"{path}, line {error.lineno}: this is not JSON ({error.msg.lower()})") from None
    except (RecursionError, ValueError):
        return None


def is_finite_number(value: Any) -> bool:
    """Return whether a value of a JSON file is a number that a float can hold."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def feature_in_json(feature: Any, names: Names, place: str, origin: str) -> int:
    """Return the number of a `feature` of the table `origin`, which a JSON file names or numbers at `place`."""
    if isinstance(feature, str):
        if feature not in names:
            raise ParameterError(f"{place}: {origin} has no feature named {quote(feature)}")
        return names.index(feature)
    if not (is_finite_number(feature) and 0 <= feature < len(names) and feature % 1 == 0):
        raise ParameterError(f"{place}: {origin} has the features 0 to {len(names) - 1:,}, and no feature {feature}")
    return int(feature)
