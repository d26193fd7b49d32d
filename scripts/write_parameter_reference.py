"""Writes docs/parameters.md, and the table in docs/lightgbm.md. Run it after changing oocgbm/params/."""

from pathlib import Path

import lightgbm

from oocgbm.params import PARAMETERS, Role
from oocgbm.params.unimplemented import ALTERNATIVES, DORMANT, INTERNAL, NEUTRAL_VALUES

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- The rest is written by scripts/write_parameter_reference.py from oocgbm/params/. -->"
PARTLY = {"monotone_constraints_method": "Refused where there are constraints: `intermediate`, `advanced`."}

INTRODUCTION = """\
# Parameters

<!-- Written by scripts/write_parameter_reference.py from oocgbm/params/. Edit those, not this page. -->

Parameters have LightGBM's names, aliases and defaults, and are the same on the command line and in Python.

- A parameter's own name beats its aliases. Among aliases the shortest wins, then the first in the alphabet.
- An unknown name is an error after a command, and a warning under `config=` and in Python, each with a suggestion.
  An unknown metric is treated alike: with the warning, it is left out.
- A command refuses two values for one parameter.
- LightGBM's other parameters are [accepted without effect, or refused](lightgbm.md#every-parameter).
- In Python, `None` leaves a parameter unset, and a list may stand for comma-separated values.
- `6GB` counts in powers of 1000, and `512MiB` in powers of 1024.
"""


def code(words):
    return ", ".join(f"`{word}`" for word in words if word)


def role_section(role):
    rows = [
        f"| `{name}` | {code([parameter.default_text])} | {parameter.kind.description} | {parameter.help} "
        f"| {code(parameter.aliases)} |"
        for name, parameter in PARAMETERS.items()
        if parameter.role is role
    ]
    header = ["| Name | Default | Values | Meaning | Aliases |", "|---|---|---|---|---|"]
    return "\n".join([f"## {role.value}", "", *header, *rows, ""])


def status(name):
    """What becomes of one of LightGBM's parameters, and a note."""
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
    """The prose above the mark is written by hand."""
    prose, mark, _ = (DOCS / "lightgbm.md").read_text(encoding="utf-8").partition(MARK)
    names = sorted(lightgbm.basic._ConfigAliases._get_all_param_aliases())
    rows = ["| `{}` | {} | {} |".format(name, *status(name)) for name in names]
    return "\n".join([prose + mark, "", "| Name | Here | Note |", "|---|---|---|", *rows, ""])


def pages():
    return {"parameters.md": "\n".join([INTRODUCTION, *map(role_section, Role)]), "lightgbm.md": lightgbm_page()}


if __name__ == "__main__":
    for page, text in pages().items():
        (DOCS / page).write_text(text, encoding="utf-8", newline="\n")
