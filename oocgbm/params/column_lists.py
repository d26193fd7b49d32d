"""Takes a parsed list of columns apart into its items: names, patterns and `file:PATH`."""

import os
import re

from oocgbm.params.kinds import BY_NAME, FROM_FILE
from oocgbm.params.table import LISTS_OF_COLUMNS, Table

WILDCARD = re.compile(r"[*?\[]")


def is_pattern(item: str) -> bool:
    return WILDCARD.search(item) is not None


def path_in(item: str) -> str | None:
    """Return the PATH of a list's item `file:PATH`, or None if the item has another form."""
    item = item.strip()
    return os.path.expanduser(item.removeprefix(FROM_FILE).strip()) if item.startswith(FROM_FILE) else None


def paths_in(text: str) -> list[str]:
    """Return the PATH of each `file:PATH` in `text`, a parsed list of columns."""
    return [path for item in split_items(text) if (path := path_in(item))] if FROM_FILE in text else []


def files_of_lists(params: Table) -> list[str]:
    """Return the paths that any list of columns in `params` has as `file:PATH`."""
    sets = [",".join(map(str, members)) for members in params.interaction_constraints if isinstance(members[0], str)]
    return [path for text in (*(getattr(params, name) for name in LISTS_OF_COLUMNS), *sets) for path in paths_in(text)]


def split_items(text: str) -> list[str]:
    """Split a parsed list of names at its commas, unless it is one `file:PATH` whose path has commas."""
    text = text.removeprefix(BY_NAME)
    return [text] if (path := path_in(text)) and os.path.isfile(path) else text.split(",")
