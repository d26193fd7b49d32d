"""Gives a source's columns the roles that they have in a store: for validation data, and for appended rows."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from oocgbm.columns.model_columns import TrainingLayout
from oocgbm.columns.names import (
    columns_without,
    count_kept,
    find_columns,
    find_kept,
    find_label,
    match_by_name,
    spread_names,
)
from oocgbm.columns.roles import ColumnRoles, checked_roles, text_label
from oocgbm.columns.row_numbers import possible_row_numbers, unnamed_columns
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.params.table import COLUMN_PARAMETERS
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.source import Schema, Source, has_own_names
from oocgbm_storage import Names, Store


def match_roles(
    source: Source,
    params: Params,
    feature_names: Sequence[str] | None,
    reference: Store,
    also_read: Sequence[int] | np.ndarray = (),
) -> ColumnRoles:
    """Returns roles that match a source's columns to the features of `reference`. One-bin features may be absent.

    The weight, query id, initial scores and kept columns are the reference's, where the source has them. Features of
    one bin are not read, except those in `also_read` that the source has. `feature_names` overrides the header.
    """
    schema, table, recorded = source.schema, reference.features, reference.binning
    names = table.names
    by_name = schema.names is not None and has_own_names(names) and feature_names is None
    counters = _row_numbers(schema, reference, by_name)
    if params.label_column or schema.starts_with_label or (schema.own_roles and not by_name):
        label = find_label(schema, params, default=None)
    elif source.is_files or recorded.get("label_column"):
        find_inherited_label = _label_by_name if by_name else _label_by_width
        label = find_inherited_label(source, params, reference, counters)
    else:
        label = None
    kept, id_name = find_kept(schema, params, label)
    if not kept or schema.names is not None:
        kept = {
            name: column
            for name, column in _inherit_kept(schema, label, reference, counters).items()
            if column not in kept.values()
        } | kept
    id_name = id_name or (recorded.get("id_column") if recorded.get("id_column") in kept else None)

    slots = columns_without(schema.width, label, *kept.values(), *counters)
    aliases = spread_names(schema, slots, feature_names)
    features = np.flatnonzero(is_read := table.num_bins > 1)
    if by_name or (aliases is not None and has_own_names(names)):
        slots = match_by_name(schema.origin, aliases or schema.names or (), names, features, "the reference")
    elif len(slots) != len(names):
        beside = "" if label is None else " beside the label"
        raise InputError(
            f"{schema.origin} has {len(slots)} columns{beside}, but the reference has {len(names)} features"
        )
    if len(also_read):
        also_read = np.asarray(also_read, np.int64)
        is_read[also_read[slots[also_read] != ABSENT]] = True
        features = np.flatnonzero(is_read)

    def find(parameter: str) -> list[int]:
        if getattr(params, parameter):
            return find_columns(schema, params, parameter, label, aliases=aliases)
        columns = slots[recorded.get("role_features", {}).get(parameter, [])].tolist()
        if not columns and kept and recorded.get(parameter):
            # A column that is kept as well has no place among the features.
            with contextlib.suppress(ParameterError):
                columns = find_columns(schema, Params.parse({parameter: recorded[parameter]}), parameter, label)
            columns = columns if set(columns) <= set(kept.values()) else []
        return [] if ABSENT in columns or params.label_column == NO_LABEL else columns

    weight, group, scores = map(find, COLUMN_PARAMETERS[1:4])
    named = [feature for feature, values in table.categories.items() if values and isinstance(values[0], str)]
    as_text = {*slots[named].tolist(), *group, *text_label(schema, label)} - {ABSENT}
    if label is not None and recorded.get("label_classes"):
        as_text.add(label)
    roles = ColumnRoles(
        names,
        features,
        slots[features],
        table.categorical[features],
        frozenset(as_text),
        None if params.label_column == NO_LABEL else label,
        weight[0] if weight else None,
        group[0] if group else None,
        tuple(scores),
        kept,
        id_name,
        row_numbers=tuple(counters),
    )
    return checked_roles(schema, roles)


def _row_numbers(schema: Schema, reference: Store, by_name: bool) -> list[int]:
    """Returns the source's columns that only number the rows. The reference's input need not have had the same ones."""
    if schema.names is None:
        record, label_index = ColumnRecord.of_store(reference), reference.binning.get("label_index", 0)
        is_whole = schema.width == len(reference.features) + len(record.left_out) + 1
        return [number + (label_index <= number) for number in record.row_numbers if is_whole]
    if not by_name:
        # Under feature_name, the reference may hold its row numbers as a first feature of one bin.
        has_place = reference.features.num_bins[0] == 1
        return unnamed_columns(schema) if schema.width > len(reference.features) + has_place else []
    found = sorted([*unnamed_columns(schema), *possible_row_numbers(schema)])
    known = Names.join([reference.features.names, reference.kept_names, [reference.binning.get("label_name", "")]])
    return np.setdiff1d(found, match_names(known, schema.names)).tolist() if found else []


def _label_by_name(source: Source, params: Params, reference: Store, counters: list[int]) -> int | None:
    """Returns the column named like the reference's label, or None. `counters` are the columns of row numbers."""
    schema, label_name = source.schema, reference.binning.get("label_name")
    assert schema.names is not None
    kept = [name for name in reference.kept_names if name != label_name]
    found = match_names(Names.join([reference.features.names, kept, [label_name] if label_name else []]), schema.names)
    if label_name and found[-1] != ABSENT:
        return int(found[-1])
    if schema.own_roles is not None:
        return None
    others = columns_without(schema.width, *counters, *find_kept(schema, params, None)[0].values())
    others = others[~np.isin(others, found)]
    if len(others) and source.is_files:
        raise InputError(
            f"{schema.origin} has a {schema.describe(int(others[0]))} that the reference lacks; "
            "say which column is the label with label=NAME, or give label=none"
        )
    return None


def _label_by_width(source: Source, params: Params, reference: Store, counters: list[int]) -> int | None:
    """Returns the label's column, or None, judging by the column count. `counters` are the columns of row numbers."""
    schema, recorded = source.schema, reference.binning
    columns = columns_without(schema.width, *counters)
    spare = len(columns) - len(reference.features)
    layout = TrainingLayout(int(recorded.get("label_index", 0)), ColumnRecord.of_store(reference).left_out)
    label = int(columns[min(layout.label_beside(max(spare - 1, 0)), len(columns) - 1)])
    if given := count_kept(schema, params):
        return label if spare == given + 1 else None
    kept = len(recorded.get("kept_numbers", {}))
    if spare == kept == 1:
        if "label" in reference.columns and schema.names is None:
            raise InputError(
                f"{schema.origin} has one column beside the features, which may be the label or the reference's kept "
                f"column; give label={label} or label=none"
            )
        return None if _inherit_kept(schema, None, reference, counters) else label
    return label if spare in (1, kept + 1) else None


def _inherit_kept(schema: Schema, label: int | None, reference: Store, counters: list[int]) -> dict[str, int]:
    if schema.names is not None:
        kept = reference.kept_names
        found = match_names(Names.join([kept, reference.features.names]), schema.names) if kept else ()
        return {name: int(column) for name, column in zip(kept, found, strict=False) if column != ABSENT}
    numbers: Mapping[str, int] = reference.binning.get("kept_numbers", {})
    columns = columns_without(schema.width, label)
    if len(columns) != len(reference.features) + len(numbers) + len(counters):
        return {}
    # `kept_numbers` count the reference's columns of row numbers, which this table may lack.
    absent = () if counters else ColumnRecord.of_store(reference).row_numbers
    return {name: int(columns[number - sum(other < number for other in absent)]) for name, number in numbers.items()}
