"""What a store records of how it was binned, so that later data can be read in the same way."""

from collections.abc import Sequence
from typing import Any

from oocgbm.columns.names import number_of
from oocgbm.columns.roles import COLUMN_PARAMETERS, ColumnRoles
from oocgbm.params import Params
from oocgbm.params.recorded import COLUMN_NAMES, lists_record, recorded_binning, to_record
from oocgbm.readers.source import Source
from oocgbm_storage import Store


def describe_binning(
    source: Source, roles: ColumnRoles, params: Params, reference: Store | None, label_classes: Sequence[str] | None
) -> dict[str, Any]:
    """docs/formats.md lists the keys."""
    binning = to_record(params.for_binning() if reference is None else recorded_binning(reference))
    binning |= {name: getattr(params, name) for name in COLUMN_PARAMETERS if name != "id_column"}
    binning |= {"label_index": roles.label or 0, "bad_rows": params.bad_rows, "missing_label": params.missing_label}
    if reference is not None:
        found = {"label_column": roles.label, "weight_column": roles.weight, "group_column": roles.group}
        for name in (name for name, column in found.items() if column is not None):
            binning[name] = binning[name] or reference.binning.get(name, "")
    if source.text_options:
        binning["text"] = dict(source.text_options)
    names = source.schema.names
    if roles.label is not None and names is not None:
        binning["label_name"] = names[roles.label]
    if label_classes is not None:
        binning["label_classes"] = list(label_classes)
    if roles.id_name is not None:
        binning["id_column"] = roles.id_name
    if kept := {name: number_of(column, roles.label) for name, column in roles.kept.items() if column != roles.label}:
        binning["kept_numbers"] = kept
    if role_features := (_role_features(roles) if reference is None else reference.binning.get("role_features")):
        binning["role_features"] = role_features
    if roles.column_names:
        binning[COLUMN_NAMES] = roles.column_names
    return binning | lists_record(roles.lists)


def _role_features(roles: ColumnRoles) -> dict[str, list[int]]:
    """The places among the features that the weight, the group and the initial scores have."""
    outside = {roles.label, *roles.kept.values(), *roles.row_numbers}

    def features_of(*columns: int | None) -> list[int]:
        if outside.intersection(columns):
            return []
        return [c - sum(o is not None and o < c for o in outside) for c in columns if c is not None]

    places = {
        "weight_column": features_of(roles.weight),
        "group_column": features_of(roles.group),
        "init_score_column": features_of(*roles.init_scores),
    }
    return {parameter: features for parameter, features in places.items() if features}
