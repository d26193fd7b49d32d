"""Reads LightGBM's command line, `oocgbm config=FILE key=value ...`, and the file that it names."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oocgbm.cli.commands import COMMANDS, TASKS
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import locate
from oocgbm.params import PARAMETERS, Params, canonical_name, canonical_names
from oocgbm.params.table import KEEPING_PARAMETERS
from oocgbm.runtime.progress import log
from oocgbm_storage.remote.credentials import HIDDEN, conceal

_ROLES_OF_COLUMNS = (
    "label_column",
    "weight_column",
    "group_column",
    *KEEPING_PARAMETERS,
    "ignore_column",
    "use_columns",
    "categorical_feature",
)
# What each task takes beside its command's parameters. Some are not implemented, and are listed so as to be refused.
_EXTRA_PARAMETERS = {
    "train": ("output_model",),
    "refit": ("output_model", "refit_decay_rate", "parser_config_file"),
    "predict": ("input_model", "output_result", "parser_config_file"),
    "save_binary": ("valid", "parser_config_file"),
}
_COMMAND_LINE = "on the command line"
# A config this large can constrain each of millions of features. A larger file is data that was named by mistake.
_MOST_BYTES = 32 << 20
_QUOTES = "\"'"
_BEFORE_COMMENT = re.compile(r"""[^#=]*=\s*("[^"]*"|'[^']*')\s*(?=#|$)|[^#]*""")
_WITHOUT_EQUALS = re.compile(r"(\w+)[\s:]+\S+")
_MOST_LISTED_LINES = 5


class _Setting(NamedTuple):
    """One `key=value` as the user wrote it. `place` locates it for messages, such as "in train.conf, line 3"."""

    spelling: str
    value: str
    place: str


def parse_config(words: Sequence[str]) -> Params:
    """Parse the `key=value` words and their config file. Drop parameters that the chosen `task` does not take."""
    settings = _read_settings(words)
    task = _parse([setting for setting in settings if canonical_name(setting.spelling) == "task"]).task
    settings = [setting for setting in settings if _concerns(task, canonical_name(setting.spelling))]
    params = _parse(settings).updated({"task": task})
    for name in ("data", "input_model") if task in ("predict", "refit") else ("data",):
        if not getattr(params, name):
            raise ParameterError(f"task={task} needs {name}=FILE, in the config file or on the command line")
    if task == "predict" and not (params.id_column or params.keep_columns):
        # The model names its features, so the data to predict need not have the label and the other columns.
        params = Params.parse({name: value for name, value in params.settings.items() if name not in _ROLES_OF_COLUMNS})
    return params


def _concerns(task: str, name: str | None) -> bool:
    """Return whether LightGBM's `task` uses the parameter `name`. An unknown parameter, given as None, counts too."""
    # Parsing warns of an unknown name, so it must get that far.
    if name in (None, "config", "data", *_EXTRA_PARAMETERS[task]):
        return True
    if name not in PARAMETERS:
        # LightGBM's command line reads `machines` only with several machines, which is refused.
        return task == "train" and name != "machines"
    # One config serves both tasks, and its `rows` are those of the training data.
    return COMMANDS[TASKS[task]].takes(name) and (task, name) != ("predict", "rows")


def _parse(settings: list[_Setting]) -> Params:
    """Make `Params` of `settings`, resolving repeats as LightGBM does. An empty value means the default.

    The command line beats the file. Within each, a key's first value wins, and a parameter's name beats its aliases.
    """
    first: dict[str, _Setting] = {}
    overridden = {canonical_name(setting.spelling) for setting in settings if setting.place == _COMMAND_LINE} - {None}
    for setting in settings:
        if setting.place != _COMMAND_LINE and canonical_name(setting.spelling) in overridden:
            continue
        if first.setdefault(setting.spelling, setting).value != setting.value:
            # An unknown parameter may be a credential too.
            shown = HIDDEN if canonical_name(setting.spelling) in (None, "storage_options") else setting.value
            log.warning("%s=%s %s is ignored, because it is set earlier", setting.spelling, shown, setting.place)
    values = canonical_names({spelling: setting.value for spelling, setting in first.items()})
    try:
        return Params.parse({name: value for name, value in values.items() if value != ""})
    except ParameterError as error:
        for spelling, value, place in first.values():
            name = canonical_name(spelling)
            if name and name == error.parameter and value == values[name] and place != _COMMAND_LINE:
                error.add_note(f"It is set {place}")
                break
        raise


def _read_settings(words: Sequence[str]) -> list[_Setting]:
    """Return the settings on the command line, followed by those in the file that `config=` names."""
    for word in words:
        if "=" not in word or word.startswith(("-", "=")):
            raise InputError(
                f"unexpected argument {conceal(word).partition('=')[0]!r}; without a command every argument is "
                "key=value, with no space at the = and with quotes around a value that has spaces"
            )
    settings = [_setting(word, _COMMAND_LINE) for word in words]
    # `config` and `storage_options` are parsed first, because they are needed to open the file.
    opening = Params.parse(
        {name: value for name, value, _ in reversed(settings) if canonical_name(name) in ("config", "storage_options")}
    )
    if opening.config:
        with locate(opening.config, opening).open("rb") as file:
            text = _decode(file.read(_MOST_BYTES + 1), opening.config)
        settings += _settings_in(text, opening.config)
    return settings


def _decode(content: bytes, path: str) -> str:
    """Decode a config file as UTF-8, -16 (PowerShell's) or -32. Invalid UTF-8 bytes are kept, as paths may have any."""
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    if len(content) > _MOST_BYTES or "\0" in text:
        raise InputError(f"config={path} is not a text file of key = value lines")
    return text


def _settings_in(text: str, path: str) -> Iterator[_Setting]:
    unread = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = next(_BEFORE_COMMENT.finditer(line))[0].strip()
        if "=" not in line or line.startswith("="):
            if (match := _WITHOUT_EQUALS.fullmatch(line)) and canonical_name(match[1]):
                raise InputError(f"{path}, line {number}: write {match[1]} = VALUE, or put # before the line")
            unread += [number] if line else []
        elif canonical_name((setting := _setting(line, f"in {path}, line {number}")).spelling) == "config":
            if setting.value and os.path.basename(setting.value) != os.path.basename(path):
                raise InputError(f"{path}, line {number}: a config file cannot name another; copy its lines here")
        else:
            yield setting
    if unread:
        listed = ", ".join(map(str, unread[:_MOST_LISTED_LINES])) + ", ..." * (len(unread) > _MOST_LISTED_LINES)
        log.warning("%s: ignored what is not key = value, on line %s", path, listed)


def _setting(text: str, place: str) -> _Setting:
    """Parse `key = value`, found at `place`, and strip its quotes. Backslashes stay, as Windows paths need them."""
    spelling, _, value = (part.strip().strip(_QUOTES) for part in text.partition("="))
    if canonical_name(spelling) == "valid":
        value = re.sub(r"""["']\s*,\s*["']?|,\s*["']""", ",", value)  # each path may have quotes of its own
    return _Setting(spelling, conceal(value), place)
