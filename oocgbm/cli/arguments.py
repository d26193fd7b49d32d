"""Reads the words after a subcommand: paths, `-o`, switches, and parameters as `key=value` or `--key value`."""

import glob
import os
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from oocgbm.cli.commands import CONFIG_FORM, TASKS, Command
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import PARAMETERS, Params, canonical_name, canonical_names
from oocgbm.runtime.progress import log
from oocgbm_storage.remote.credentials import HIDDEN, conceal

_SETTING = re.compile(r"([A-Za-z_][\w-]*)=(.*)", re.DOTALL)
_BOOLEAN_WORDS = ("true", "false", "+", "-", "1", "0", "auto")
_FLAG_PARAMETERS = {
    spelling
    for name, parameter in PARAMETERS.items()
    if parameter.kind.description.startswith("true or false")
    for spelling in (name, *parameter.aliases)
}


@dataclass(frozen=True)
class Arguments:
    inputs: list[str]
    output: str
    switches: frozenset[str]
    params: Params


def parse_arguments(command: Command, words: Sequence[str]) -> Arguments:
    inputs: list[str] = []
    settings: dict[str, str] = {}
    switches = set()
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        if word == "--":
            inputs += map(conceal, remaining)
            break
        if word.startswith("--") and word[2:] in command.switches:
            switches.add(word[2:])
        elif setting := _read_setting(word, remaining):
            _add_setting(settings, setting[0], conceal(setting[1]))
        else:
            inputs.append(conceal(word))

    output = settings.pop("output", "")
    params = Params.parse(settings, strict=True)
    if command.name == "predict" and "num_iteration" in settings:  # as Python's predict calls it
        raise ParameterError("num_iteration is for training; to predict with fewer rounds, give num_iteration_predict")
    _check_counts(command, inputs, output)
    params.refuse(command.refused, f"`oocgbm {command.name}`")
    _refuse_config_form(command, params)
    for name in sorted(params.given - {"task", *command.refused}):
        if not command.takes(name) and params.verbosity >= 0:
            log.warning("%s has no effect on `oocgbm %s`", name, command.name)
    return Arguments(inputs, output, frozenset(switches), params)


def _add_setting(settings: dict[str, str], spelling: str, value: str) -> None:
    """LightGBM takes the first of two values and most commands take the last, so neither can be assumed."""
    name = canonical_name(spelling) or spelling
    is_public = name == "output" or (name in PARAMETERS and name != "storage_options")
    for earlier, first in settings.items():
        if first != value and name in (earlier, canonical_name(earlier)):
            first, value = (first, value) if is_public else (HIDDEN, HIDDEN)
            raise ParameterError(
                f"{earlier}={first} and {spelling}={value} set the same parameter: give it once, "
                "with commas between the items of a list"
            )
    settings[spelling] = value


def _refuse_config_form(command: Command, params: Params) -> None:
    """These would name other files, or other work, than the command does."""
    names: list[str] = [name for name in ("config", "data", "output_model", "output_result") if name in params.given]
    if "task" in params.given and params.task != "train" and TASKS[params.task] != command.name:
        names.append("task")
    for name in names:
        raise ParameterError(
            f"{name}={getattr(params, name)} does not apply to `oocgbm {command.name}`: "
            f"leave it out, or use LightGBM's form, `{CONFIG_FORM.usage}`"
        )


def _read_setting(word: str, remaining: deque[str]) -> tuple[str, str] | None:
    """The name and value that start at `word`, or None if it is a path."""
    if word.startswith("-"):
        option, has_value, value = word.partition("=")
        if option != "-o" and not option.startswith("--"):
            raise ParameterError(f"unknown option {option!r}; parameters are written key=value or --key value")
        name = "output" if option == "-o" else option[2:].replace("-", "_")
        return name, value if has_value else _take_value(option, name, remaining)
    match = _SETTING.fullmatch(word)
    # Partitioned data sets have folders such as year=2024.
    if match is None or os.path.lexists(word) or next(glob.iglob(word), None):
        return None
    return match[1].replace("-", "_"), match[2]


def _take_value(option: str, name: str, remaining: deque[str]) -> str:
    following = remaining[0] if remaining else "--"
    if name in _FLAG_PARAMETERS and following.lower() not in _BOOLEAN_WORDS:
        return "true"
    if following.startswith("--") or following == "-o":
        if name != "output":
            canonical_names({name: ""}, strict=True)  # a misspelt name is the better error
        raise ParameterError(f"{option} needs a value")
    return remaining.popleft()


def _check_counts(command: Command, inputs: list[str], output: str) -> None:
    takes_more = bool(command.inputs) and command.inputs[-1].endswith("...")
    if len(inputs) < sum(not name.startswith("[") for name in command.inputs):
        problem = f"{command.inputs[len(inputs)].rstrip('.')} is missing"
    elif len(inputs) > len(command.inputs) and not takes_more:
        problem = f"unexpected argument {inputs[len(command.inputs)]!r}"
    elif command.needs_output and not output:
        problem = f"-o {command.output} is missing"
    elif output and not command.output:
        problem = f"{command.name} writes no file, so it takes no -o"
    else:
        return
    raise InputError(f"{problem}; usage: {command.usage}")
