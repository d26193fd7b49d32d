"""Writes docs/parameters.md from the parameter table. Run it after changing the table."""

import sys
from pathlib import Path

from oocgbm.params import PARAMETERS, Role
from oocgbm.params.unimplemented import DORMANT, INTERNAL, NEUTRAL_VALUES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "parameters.md"

INTRODUCTION = """\
# Parameters

<!-- Written by scripts/write_parameter_reference.py from oocgbm/params/. Edit those, not this page. -->

Parameters have LightGBM's names, aliases and defaults, and are the same on the command line and in Python.

- A parameter's own name beats its aliases. Among aliases the shortest wins, then the first in the alphabet.
- An unknown name is an error on the command line and a warning in Python, each with a suggestion.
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


def unimplemented_sections():
    refused = [f"| `{name}` | {code(values)} |" for name, values in sorted(NEUTRAL_VALUES.items())]
    return "\n".join(
        [
            "## Accepted without effect",
            "",
            f"These tune only LightGBM's internals: {code(entry.split()[0] for entry in INTERNAL)}.",
            "",
            f"These act only in a mode that is refused: {code(entry.split()[0] for entry in DORMANT)}.",
            "",
            "## Refused",
            "",
            "These are not implemented, and ignoring them would give another result. Each is an error, under any of",
            "its aliases, unless it is empty or has a value listed here.",
            "",
            "| Name | Accepted values |",
            "|---|---|",
            *refused,
            "",
        ]
    )


def render():
    return "\n".join([INTRODUCTION, *map(role_section, Role), unimplemented_sections()])


if __name__ == "__main__":
    Path(sys.argv[1] if len(sys.argv) > 1 else PAGE).write_text(render(), encoding="utf-8")
