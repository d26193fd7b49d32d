"""Parses a subcommand's command-line arguments, and checks its paths before any long work starts.

The arguments are paths, `-o`, switches such as `--json`, and parameters as `key=value` or `--key value`.
"""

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
from oocgbm_storage.locations import full_name, to_location
from oocgbm_storage.remote.credentials import HIDDEN, conceal

_SETTING = re.compile(r"([A-Za-z_][\w-]*)=(.*)", re.DOTALL)
_BOOLEAN_WORDS = ("true", "false", "+", "-", "1", "0", "auto")


@dataclass(frozen=True)
class Arguments:
    """A subcommand's parsed arguments: its input paths, the value of `-o` or "", and switches such as "json"."""

    inputs: list[str]
    output: str
    params: Params
    switches: frozenset[str] = frozenset()


def parse_arguments(command: Command, words: Sequence[str]) -> Arguments:
    """Parse the words that follow `command`. Refuse a wrong number of paths, and warn of parameters without effect."""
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
    if command.name == "predict" and "num_iteration" in settings:  # a likely slip: Booster.predict has it
        raise ParameterError("num_iteration is for training; to predict with fewer rounds, give num_iteration_predict")
    _check_counts(command, inputs, output)
    params.refuse(command.refused, f"`oocgbm {command.name}`")
    _refuse_config_form(command, params)
    for name in sorted(params.given - {"task", *command.refused}):
        if not command.takes(name) and params.verbosity >= 0:
            log.warning("%s has no effect on `oocgbm %s`", name, command.name)
    return Arguments(inputs, output, params, frozenset(switches))


def _add_setting(settings: dict[str, str], spelling: str, value: str) -> None:
    """Set `settings[spelling] = value`. Raise if that parameter already has another value there, under any alias.

    Neither value can safely win: LightGBM would take the first, and most other programs the last.
    """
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
    """Raise if `params` sets what only `oocgbm config=FILE` takes, such as `data` or a `task` unlike `command`'s."""
    names: list[str] = [name for name in ("config", "data", "output_model", "output_result") if name in params.given]
    if "task" in params.given and params.task != "train" and TASKS[params.task] != command.name:
        names.append("task")
    for name in names:
        raise ParameterError(
            f"{name}={getattr(params, name)} does not apply to `oocgbm {command.name}`: "
            f"leave it out, or use LightGBM's form, `{CONFIG_FORM.usage}`"
        )


def _read_setting(word: str, remaining: deque[str]) -> tuple[str, str] | None:
    """Return the (name, value) that `word` sets, or None if it is a path. `--key` pops its value from `remaining`."""
    if word.startswith("-"):
        option, has_value, value = word.partition("=")
        if option != "-o" and not option.startswith("--"):
            raise ParameterError(f"unknown option {option!r}; parameters are written key=value or --key value")
        name = "output" if option == "-o" else option[2:].replace("-", "_")
        return name, value if has_value else _take_value(option, name, remaining)
    match = _SETTING.fullmatch(word)
    # A word that names a file is a path, because partitioned data sets have folders such as year=2024.
    if match is None or os.path.lexists(word) or next(glob.iglob(word), None):
        return None
    return match[1].replace("-", "_"), match[2]


def _take_value(option: str, name: str, remaining: deque[str]) -> str:
    """Pop the value of `option`, as typed for parameter `name`, from the `remaining` words. A bare boolean is true."""
    following = remaining[0] if remaining else "--"
    parameter = PARAMETERS.get(canonical_name(name) or "")
    is_boolean = parameter and parameter.kind.description.startswith("true or false")
    if is_boolean and following.lower() not in _BOOLEAN_WORDS:
        return "true"
    if following.startswith("--") or following == "-o":
        if name != "output":
            canonical_names({name: ""}, strict=True)  # If the name is misspelt, say that instead.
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


def check_inputs(*inputs: str | None) -> None:
    """Raise if a local path or glob matches nothing. None is skipped, and a URL is checked when it is opened."""
    for pattern in map(os.path.expanduser, filter(None, inputs)):
        if not ("://" in pattern or os.path.exists(pattern) or next(glob.iglob(pattern, recursive=True), None)):
            raise InputError(f"{pattern}: no such file or folder")


def check_distinct(*outputs: str | os.PathLike[str] | None) -> None:
    """Raise if two outputs are the same file, even through a link. None is skipped."""
    destinations = set()
    for output in filter(None, outputs):
        if (destination := full_name(to_location(output), follow_links=True)) in destinations:
            raise InputError(f"{output} is named for two outputs")
        destinations.add(destination)
