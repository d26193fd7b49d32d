"""A file's first column is its label by default, but many tables start with an id or a date and end with the label."""

import re

from oocgbm.errors import ParameterError
from oocgbm.ingest.roles.columns import ColumnRoles
from oocgbm.ingest.roles.row_numbers import identifies_rows, unnamed_columns
from oocgbm.ingest.source import ColumnKind, Source
from oocgbm.params import Params
from oocgbm.user_text import quote

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|index|row_?(number|num|no)|unnamed: \d+)|.*[a-z]I[Dd]")
_LABEL_NAME = re.compile(r"(?i:(.*[\W_])?(label|target|class|y|outcome|response)([\W_].*|id)?)")
_SURE_LABEL_NAMES = ("label", "target", "y", "outcome", "response")


def is_id_name(name: str) -> bool:
    return _ID_NAME.fullmatch(name[-100:]) is not None


def check_default_label(source: Source, roles: ColumnRoles, params: Params) -> None:
    """For a file whose label is its first column only because no label was named."""
    schema = source.schema
    if schema.starts_with_label or (schema.names and _LABEL_NAME.fullmatch(schema.names[0][-100:])):
        return
    likelier = _likelier_label(roles) if schema.names else None
    if 0 in unnamed_columns(schema):
        doubt = "it has no name, like a row index"
    elif schema.all_kinds()[0] == ColumnKind.DATE:
        doubt = "it holds dates or times"
    elif schema.names and is_id_name(schema.names[0]):
        doubt = "it is named like an id"
    elif likelier:
        doubt = f"there is also a column {quote(likelier)}"
    elif identifies_rows(source, 0, params):
        doubt = "it holds running numbers, like a row index or an id"
    else:
        return
    raise ParameterError(
        f"{schema.origin}: {schema.describe(0)} comes first, but may not be the label, since {doubt}; "
        f"name the label with label={likelier or ('NAME' if schema.names else 'NUMBER')}, or give label=0"
    )


def _likelier_label(roles: ColumnRoles) -> str | None:
    wanted = {"x", "class", *_SURE_LABEL_NAMES}
    names = {name.lower(): name for name in map(roles.names.__getitem__, roles.features) if name.lower() in wanted}
    # Features may be coordinates, or a passenger's class.
    if "x" in names:
        names.pop("y", None)
    last = ["class"] if roles.names[-1].lower() == "class" else []
    return next((names[name] for name in (*_SURE_LABEL_NAMES, *last) if name in names), None)
