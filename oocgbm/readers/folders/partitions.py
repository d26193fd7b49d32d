"""Hive's partitioned folders: `year=2020/part-0.parquet` has a column `year`, whatever the format of the file."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from oocgbm.files.shard_names import is_partition
from oocgbm.readers.source import (
    ColumnKind,
)
from oocgbm.readers.values.strings import numbers_of

_MISSING_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def keys_of(folders: Sequence[str]) -> dict[str, str | None]:
    """Return the key and value of each folder that is named key=value. A missing value is None."""
    pairs = (name.split("=", 1) for name in folders if is_partition(name))
    return {unquote(key): None if value == _MISSING_VALUE else unquote(value) for key, value in pairs}


def key_kinds(all_keys: Sequence[Mapping[str, str | None]]) -> dict[str, ColumnKind]:
    """Return the `ColumnKind` of each key, judged by its values in all the table's folders."""
    kinds = {}
    for key in dict.fromkeys(key for keys in all_keys for key in keys):
        texts = list({keys.get(key) or "" for keys in all_keys})
        numbers, is_word = numbers_of(pa.array(texts, pa.large_string()))
        present = [text.strip().lower() for text, number in zip(texts, numbers, strict=True) if not np.isnan(number)]
        if is_word.any() or not present:
            kinds[key] = ColumnKind.TEXT if is_word.any() else ColumnKind.EMPTY
        elif set(present) <= {"true", "false"}:
            kinds[key] = ColumnKind.BOOLEAN
        else:
            kinds[key] = ColumnKind.DATE if all(map(_DATE.match, present)) else ColumnKind.NUMBER
    return kinds
