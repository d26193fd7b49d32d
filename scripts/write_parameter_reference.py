"""Writes docs/parameters.md, and the table in docs/lightgbm.md. Run it after changing oocgbm/params/."""

import collections
from pathlib import Path

import lightgbm

from oocgbm.params import PARAMETERS, Role
from oocgbm.params.table import help_texts
from oocgbm.params.unimplemented import ALTERNATIVES, DORMANT, INTERNAL, NEUTRAL_VALUES

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- The rest is written by scripts/write_parameter_reference.py from oocgbm/params/. -->"
VERDICTS = ("supported", "no effect", "refused")
PARTLY = {"monotone_constraints_method": "Refused where there are constraints: `intermediate`, `advanced`."}

INTRODUCTION = """\
# Parameters

<!-- Written by scripts/write_parameter_reference.py from oocgbm/params/. Edit those, not this page. -->

Parameters have LightGBM's names, aliases and defaults, and are the same on the command line and in Python.

- A parameter's own name beats its aliases. Among aliases the shortest wins, then the first in the alphabet.
  A command refuses two different values for one parameter.
- An unknown parameter or metric is an error after a command. Under `config=` and in Python it is left out, with a
  warning. Both messages suggest a known name.
- LightGBM's other parameters are [accepted without effect, or refused](lightgbm.md#every-parameter).
- In Python, `None` leaves a parameter unset, and a list may stand for comma-separated values.
- `6GB` counts in powers of 1000, and `512MiB` in powers of 1024.
"""


def code(words):
    return ", ".join(f"`{word}`" for word in words if word)


def role_section(role):
    rows = [
        f"| `{name}` | {code([parameter.default_text])} | {parameter.kind.description} | {help_texts()[name]} "
        f"| {code(parameter.aliases)} |"
        for name, parameter in PARAMETERS.items()
        if parameter.role is role
    ]
    header = ["| Name | Default | Values | Meaning | Aliases |", "|---|---|---|---|---|"]
    return "\n".join([f"## {role.value}", "", *header, *rows, ""])


def status(name):
    """Returns whether one of LightGBM's parameters is supported, has no effect or is refused, and a note on it."""
    if name in PARAMETERS:
        parameter = PARAMETERS[name]
        notes = ["On the command line."] if parameter.role is Role.TASK or name in ("valid", "metric_freq") else []
        if refused := parameter.kind.unimplemented:
            notes.append(f"Refused: {code(refused)}.")
        return "supported", " ".join(notes) or PARTLY.get(name, "")
    if name in NEUTRAL_VALUES:
        notes = [f"unless it is {code(NEUTRAL_VALUES[name])}" if NEUTRAL_VALUES[name] else "", ALTERNATIVES.get(name)]
        text = "; ".join(filter(None, notes))
        return "refused", text and f"{text[0].upper()}{text[1:]}."
    reasons = {INTERNAL: "Tunes LightGBM's internals.", DORMANT: "Acts only in a mode that is refused."}
    (reason,) = (text for entries, text in reasons.items() if name in (entry.split()[0] for entry in entries))
    return "no effect", reason


def lightgbm_page():
    """Returns docs/lightgbm.md with a new table below the mark. Parameters that are treated alike share a row."""
    prose, mark, _ = (DOCS / "lightgbm.md").read_text(encoding="utf-8").partition(MARK)
    names_by_status = collections.defaultdict(list)
    for name in sorted(lightgbm.basic._ConfigAliases._get_all_param_aliases()):
        names_by_status[status(name)].append(name)
    groups = sorted(names_by_status.items(), key=lambda group: (VERDICTS.index(group[0][0]), -len(group[1])))
    rows = [f"| {verdict} | {code(names)} | {note} |" for (verdict, note), names in groups]
    return "\n".join([prose + mark, "", "| In oocgbm | Parameters | Note |", "|---|---|---|", *rows, ""])


def pages():
    return {"parameters.md": "\n".join([INTRODUCTION, *map(role_section, Role)]), "lightgbm.md": lightgbm_page()}


if __name__ == "__main__":
    for page, text in pages().items():
        (DOCS / page).write_text(text, encoding="utf-8", newline="\n")
