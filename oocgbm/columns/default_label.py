"""Stops a file's first column from becoming the label by default when it looks like something else, such as an id."""

import re

import numpy as np

from oocgbm.columns.first_rows import first_numbers
from oocgbm.columns.roles import ColumnRoles
from oocgbm.columns.row_numbers import identifies_rows, unnamed_columns
from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.readers.name_matching import is_id_name
from oocgbm.readers.source import ColumnKind, Schema, Source
from oocgbm.runtime.user_text import quote

_LABEL_NAME = re.compile(r"(?i:(.*[\W_])?(label|target|class|y|outcome|response)([\W_].*|id)?)")
_SURE_LABEL_NAMES = ("label", "target")
# In the middle of a table these are as likely to be features.
_LAST_LABEL_NAMES = ("y", "class", "outcome", "response")


def check_default_label(source: Source, roles: ColumnRoles, params: Params) -> None:
    """Raises an error that asks for `label=` if a file's first column, the default label, does not look like one."""
    schema = source.schema
    if schema.own_roles and roles.label is None and params.join:
        raise ParameterError(
            f"{schema.origin} has no label of its own; name a joined one with label=, or give label=none"
        )
    if schema.starts_with_label or schema.own_roles or _first_is_named_like_a_label(schema):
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


def check_replaced_label(source: Source, labels: np.ndarray, params: Params) -> None:
    """With `labels` given as an array, asks for `label_column` if a file's first column may be a feature.

    That column is safely dropped if it is named like a label or equals `labels`, or if LightGBM would drop it too.
    """
    schema = source.schema
    is_as_for_lightgbm = source.text_bytes is not None and (schema.names is None or params.header)
    if is_as_for_lightgbm or schema.own_roles or _first_is_named_like_a_label(schema):
        return
    if not (schema.all_kinds()[0] in (ColumnKind.NUMBER, ColumnKind.BOOLEAN) and _starts_with(source, labels, params)):
        raise ParameterError(
            f"{schema.origin}: the labels are given apart, so {schema.describe(0)} may be a feature or an old label; "
            "give label_column=none to train on every column, or label_column=0 to leave that one out"
        )


def _first_is_named_like_a_label(schema: Schema) -> bool:
    return bool(schema.names and _LABEL_NAME.fullmatch(schema.names[0][-100:]))


def _starts_with(source: Source, labels: np.ndarray, params: Params) -> bool:
    values = first_numbers(source, np.array([0]), params)[: len(labels), 0]
    return bool(np.allclose(values, labels[: len(values)], 1e-6, 0, equal_nan=True))


def _likelier_label(roles: ColumnRoles) -> str | None:
    names = roles.names.take(roles.features)
    last = [name.lower() for name in names[-2:]]
    # The last two features may be coordinates.
    if last[-1] in _LAST_LABEL_NAMES and last != ["x", "y"]:
        return names[-1]
    return next((name for name in names if name.lower() in _SURE_LABEL_NAMES), None)
