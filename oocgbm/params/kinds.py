"""The kinds of value that a parameter can take, each read from command-line text or from a Python object."""

import codecs
import datetime
import math
import numbers
import os
import re
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from oocgbm.params.storage_options import read_storage_options
from oocgbm_storage.remote.credentials import Concealed, conceal, reveal, split_before_urls

# A parsed list of columns starts with BY_NAME if it has names, not numbers. `label=none` is parsed as NO_LABEL.
BY_NAME = "name:"
NO_LABEL = "name:none"
# An item of a list of columns that starts with this is the path of a file of names.
FROM_FILE = "file:"

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DELIMITERS = {"comma": ",", "tab": "\t", "\\t": "\t", "semicolon": ";", "pipe": "|", "space": " "}
_NUMERAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_TIMED = r"(\d+(?:\.\d+)?)([dhms])"


@dataclass(frozen=True)
class Kind:
    """A type of parameter value, such as a size or a path, with its parser.

    `description` tells users what is expected. `read` parses text or a Python value, and raises ValueError for a bad
    one. That error needs a message only if `description` does not explain the refusal.
    """

    description: str
    read: Callable[[Any], Any]
    unimplemented: tuple[str, ...] = ()
    """The values that LightGBM accepts but oocgbm refuses, such as "convert_model" for `task`."""
    words: tuple[str, ...] = ()
    """Every accepted word, aliases included, if the value is a choice among fixed words. Otherwise it is empty."""


def as_list(value: Any) -> list[Any]:
    """Return the items of a Python collection or of comma-separated text. Any other value is one item."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Iterable) else [value]


def as_word(value: Any) -> str:
    return str(value).strip().lower()


def _finite_number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError
    try:
        parsed = float(value)
    except (ValueError, OverflowError):
        raise ValueError from None
    if not math.isfinite(parsed):
        raise ValueError
    return parsed


def _number(description: str, is_allowed: Callable[[float], bool], convert: type = float) -> Kind:
    def read(value: Any) -> Any:
        parsed = _finite_number(value)
        if not is_allowed(parsed):
            raise ValueError
        return convert(parsed)

    return Kind(description, read)


def integer(least: int | None = None, most: int | None = None) -> Kind:
    lowest, highest = -(2**31) if least is None else least, 2**53 if most is None else most
    limits = "" if least is None else f" >= {least}" if most is None else f" from {least} to {most}"
    return _number(f"an integer{limits}", lambda value: value.is_integer() and lowest <= value <= highest, int)


def one_of(*entries: str, unimplemented: str = "") -> Kind:
    """Return a `Kind` that accepts one of some fixed words, and refuses those in `unimplemented` as not implemented.

    Each entry is a word and then its aliases, separated by spaces. An alias is read as its entry's first word.
    """
    meanings = {spelling: entry.split()[0] for entry in entries for spelling in entry.split()}
    refused = tuple(unimplemented.split())

    def read(value: Any) -> str:
        word = as_word(value)
        if word in refused:
            raise ValueError(f"{word} is not implemented")
        if callable(value):
            raise ValueError("it cannot be a function")
        if word not in meanings:
            raise ValueError
        return meanings[word]

    return Kind("one of " + ", ".join(entry.split()[0] for entry in entries), read, refused, tuple(meanings))


def list_of(kind: Kind, plural: str) -> Kind:
    """Return a `Kind` that reads a list of `kind` values as a tuple. `plural`, such as "numbers", goes in the help."""

    def read(value: Any) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            raise ValueError
        return tuple(map(kind.read, as_list(value.strip().strip("[]()") if isinstance(value, str) else value)))

    return Kind(f"{plural}, separated by commas", read)


def or_auto(kind: Kind) -> Kind:
    """Return a kind that takes the values of `kind`, and also `auto`, which it reads as None."""
    return Kind(f"{kind.description}, or auto", lambda value: None if as_word(value) == "auto" else kind.read(value))


def _read_boolean(value: Any) -> bool:
    word = as_word(value)
    if word not in ("true", "+", "1", "false", "-", "0"):
        raise ValueError
    return word in ("true", "+", "1")


def _read_size(value: Any) -> int:
    """Parse a size into bytes. It may be `6GB` (powers of 1000), `512MiB` (powers of 1024) or a plain number."""
    from dask.utils import parse_bytes

    word = as_word(value)
    number = word.rstrip(string.ascii_lowercase)
    # dask is given only the unit, because it would accept a bare "GB", and its floats make 8.2GB a byte short.
    size = int(Decimal(repr(_finite_number(number))) * parse_bytes("1" + word.removeprefix(number)))
    if size <= 0:
        raise ValueError
    return size


def _read_duration(value: Any) -> float:
    """Parse a duration into seconds. It may be a number, a timedelta, `4h30m` or Slurm's `DAYS-HH:MM:SS`."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    word = as_word(value).replace(" ", "")
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", word):
        return float(sum(int(count or 0) * unit for count, unit in zip(clock.groups(), _SECONDS.values(), strict=True)))
    if re.fullmatch(rf"(?:{_TIMED})+", word):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TIMED, word))
    return NON_NEGATIVE.read(value)


def _read_append(value: Any) -> str | None:
    return as_word(value) if as_word(value) in ("rows", "columns") else "rows" if _read_boolean(value) else None


def _read_delimiter(value: Any) -> str:
    delimiter = _DELIMITERS.get(as_word(value), str(value))
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter.isalnum() or delimiter in '\0\n\r"+-.':
        raise ValueError
    return delimiter


def _read_words(value: Any) -> tuple[str, ...]:
    return tuple(as_word(item if isinstance(item, str) else _finite_number(item)) for item in as_list(value))


def _read_encoding(value: Any) -> str:
    try:
        "a".encode(as_word(value))
    except LookupError:
        raise ValueError from None
    return codecs.lookup(as_word(value)).name


def _read_address(value: Any) -> str | None:
    if not isinstance(value, str):
        raise ValueError
    return value.strip() or None


def _read_path(value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError
    return conceal(os.path.expanduser(os.fsdecode(value))) or None


def _read_paths(value: Any) -> tuple[str, ...]:
    items = as_list(value)
    if isinstance(value, Concealed):
        # A password may have commas.
        urls = map(conceal, split_before_urls(reveal(value)))
        items = [item for url in urls for item in ([url] if isinstance(url, Concealed) else as_list(url))]
    return tuple(path for path in map(_read_path, items) if path)


def _read_local_path(value: Any) -> str | None:
    if (path := _read_path(value)) and "://" in path:
        raise ValueError("it cannot be a URL")
    return path


def _read_columns(value: Any) -> str:
    """Return column numbers or names in LightGBM's notation, `0,2` or `name:a,b`. A missing `name:` is added."""
    if isinstance(value, str) and value.startswith(BY_NAME):
        if value == BY_NAME:
            raise ValueError
        return value
    items = as_list(value)
    if any(isinstance(item, bool) or not isinstance(item, str | int | np.integer) for item in items):
        raise ValueError
    words = [str(item) for item in items]
    if not all(word.isascii() and word.removeprefix("-").isdigit() for word in words):
        return BY_NAME + ",".join(words)
    if any(word.startswith("-") for word in words):
        raise ValueError
    return ",".join(str(int(word)) for word in words)


def _read_column_list(value: Any) -> str:
    """Return a list of columns as `_read_columns` does. A path object stands for the text `file:PATH`."""
    if isinstance(value, os.PathLike):
        value = FROM_FILE + os.fsdecode(value)
    return BY_NAME + value if isinstance(value, str) and value.startswith(FROM_FILE) else _read_columns(value)


def _read_column(value: Any) -> str:
    column = _read_columns(value)
    if "," in column and not (isinstance(value, str) and column.startswith(BY_NAME)):
        raise ValueError
    return column


def _read_gpu_ids(value: Any) -> tuple[int, ...]:
    # LightGBM's -1 means the default card.
    ids = tuple(max(0, integer(-1).read(item)) for item in as_list(value))
    if not ids:
        raise ValueError
    return ids


def _read_feature_set(value: Any) -> tuple[int, ...] | tuple[str, ...]:
    """Parse feature numbers, or the items of a list of names if any item is not a number."""
    items = as_list(value.strip().strip("[]()") if isinstance(value, str) else value)
    if isinstance(value, Mapping) or not any(isinstance(item, str) and not _NUMERAL.fullmatch(item) for item in items):
        return list_of(integer(0), "").read(value)
    return tuple(map(str, items))


def _read_feature_sets(value: Any) -> tuple[tuple[int, ...] | tuple[str, ...], ...]:
    if isinstance(value, str):
        if re.sub(r"\[[^][]*\]|[\s,]", "", value) not in ("", "[]"):
            raise ValueError
        value = re.findall(r"\[([^][]*)\]", value)
    elif not all(isinstance(item, Iterable) for item in as_list(value)):
        raise ValueError
    return tuple(features for features in map(_read_feature_set, value) if features)


def _read_working_set(value: Any) -> int | float | str | None:
    if as_word(value) in ("auto", "off"):
        return "auto" if as_word(value) == "auto" else None
    size = _finite_number(value)
    if 0 < size < 1:
        return size
    if size == 1 and not as_word(value).isdigit():
        raise ValueError("that could mean one or all")
    return integer(0).read(value) or None


def _read_rows(value: Any) -> str | None:
    """Parse `rows` or `valid_rows` into text: a Python range becomes "start:stop". `oocgbm.datasets` checks it."""
    if isinstance(value, range | slice):
        if value.step not in (None, 1):
            raise ValueError("a range with a step needs Dataset.subset")
        return ":".join("" if bound is None else str(bound) for bound in (value.start, value.stop))
    if not isinstance(value, str | os.PathLike):
        raise ValueError("row numbers in memory need Dataset.subset" if isinstance(value, Iterable) else "not text")
    return _read_path(value)


NUMBER = _number("a number", lambda value: True)
POSITIVE = _number("a number > 0", lambda value: value > 0)
NON_NEGATIVE = _number("a number >= 0", lambda value: value >= 0)
FRACTION = _number("a number > 0 and <= 1", lambda value: 0 < value <= 1)
SHARE = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
TWEEDIE_POWER = _number("a number >= 1 and < 2", lambda value: 1 <= value < 2)
NUMBERS = list_of(NUMBER, "numbers")
DIRECTIONS = list_of(integer(-1, 1), "-1, 0 or 1 for each feature")
BIN_COUNTS = list_of(integer(2, 65535), "integers from 2 to 65535")
POSITIONS = Kind(
    "integers >= 1, separated by commas",
    lambda value: tuple(sorted(set(list_of(integer(1), "").read(value)))) or (1, 2, 3, 4, 5),
)
FEATURE_SETS = Kind("lists of feature numbers or names, such as [0,1],[1,2,3]", _read_feature_sets)
SEED = Kind("a 32-bit integer", integer(-(2**31), 2**32 - 1).read)
BOOLEAN = Kind("true or false", _read_boolean)
SIZE = Kind("a size such as 6GB or 512MiB", _read_size)
PATH = Kind("a path or URL", _read_path)
LOCAL_PATH = Kind("a local path", _read_local_path)
STORAGE_OPTIONS = Kind("a dict, JSON, or key=value pairs separated by commas", read_storage_options)
PATHS = Kind("paths or URLs, separated by commas", _read_paths)
COLUMN = Kind("a column's name, or its number from 0", _read_column)
COLUMNS = Kind("column names, patterns, file:PATH, or numbers from 0, separated by commas", _read_column_list)
COLUMNS_OR_AUTO = Kind(COLUMNS.description, lambda value: "" if as_word(value) == "auto" else COLUMNS.read(value))
DURATION = Kind("seconds, or a time such as 90m, 4h30m or 2-12:00:00", _read_duration)
APPEND = Kind("true or rows, columns, or false", _read_append)
ADDRESS = Kind("an address such as tcp://host:8786", _read_address)
GPU_IDS = Kind("GPU numbers from 0, separated by commas", _read_gpu_ids)
WORKING_SET = Kind("a count, a fraction below 1, auto, or off", _read_working_set)
ROWS = Kind("a range such as 0:800000, a file of row numbers, or a condition such as age>=40 and site!=b", _read_rows)
DELIMITER = Kind("comma, tab, semicolon, pipe, space or another sign", _read_delimiter)
DECIMAL = Kind("point or comma", one_of(". point", ", comma").read)
ENCODING = Kind("an encoding such as cp1251 or shift_jis", _read_encoding)
WORDS = Kind("words, separated by commas", _read_words)
TASK = one_of(
    "train training", "predict prediction test", "save_binary", "refit refit_tree", unimplemented="convert_model"
)
BOOSTING = one_of("gbdt gbrt", "dart", "rf random_forest", "goss")

_XENDCG = "rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart"
_ONE_VERSUS_ALL = "multiclassova multiclass_ova ova ovr"
_REGRESSIONS = ("huber", "fair", "quantile", "mape mean_absolute_percentage_error", "poisson", "gamma", "tweedie")

OBJECTIVE = one_of(
    "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse",
    "regression_l1 l1 mean_absolute_error mae",
    *_REGRESSIONS,
    "binary",
    "multiclass softmax",
    _ONE_VERSUS_ALL,
    "cross_entropy xentropy",
    "cross_entropy_lambda xentlambda",
    "lambdarank",
    _XENDCG,
    "cox",
    "custom none null na",
)
RANKING_OBJECTIVES = ("lambdarank", "rank_xendcg")
# The name of an objective is an alias of its default metric.
_METRIC = one_of(
    "l2 mean_squared_error mse regression_l2 regression",
    "rmse root_mean_squared_error l2_root",
    "l1 mean_absolute_error mae regression_l1",
    "r2",
    *_REGRESSIONS,
    "gamma_deviance",
    "binary_logloss binary",
    "binary_error",
    "auc",
    "average_precision",
    f"multi_logloss multiclass softmax {_ONE_VERSUS_ALL}",
    "multi_error",
    "auc_mu",
    "cross_entropy xentropy",
    "cross_entropy_lambda xentlambda",
    "kullback_leibler kldiv",
    f"ndcg lambdarank {_XENDCG}",
    "map mean_average_precision",
    "cox_nll cox",
    "concordance",
    "none custom null na",
)
SURVIVAL_METRICS = ("cox_nll", "concordance")


def _read_metrics(value: Any) -> tuple[str, ...]:
    names = dict.fromkeys(_METRIC.read(item) for item in as_list(value))
    return tuple(name for name in names if name != "none")


METRICS = Kind(_METRIC.description.replace("one of", "any of"), _read_metrics, words=_METRIC.words)
