"""What each column of a source is for: the label, a feature, the weight, and so on."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np

from oocgbm.errors import InputError, ParameterError
from oocgbm.ingest.column_names import BY_NAME, NO_LABEL, columns_without, find_columns, has_own_names
from oocgbm.ingest.name_matching import ABSENT, match_names
from oocgbm.ingest.source import ColumnKind, Schema, Source, default_name, quote
from oocgbm.params import Params
from oocgbm_storage import Store

COLUMN_PARAMETERS = (
    "label_column",
    "weight_column",
    "group_column",
    "init_score_column",
    "ignore_column",
    "categorical_feature",
    "id_column",
    "keep_columns",
)


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """Every column but the label and the kept ones has a place among the features.

    As in LightGBM, that goes for the weight, group and ignored columns too, and here for the initial scores. Those are
    not read as features, and become features of one bin. Numbers are the source's column numbers.
    """

    names: list[str]  # of all features
    features: np.ndarray  # the features that are read, ascending
    columns: np.ndarray  # the source's column for each of those
    categorical: np.ndarray  # bool, for each of those
    as_text: frozenset[int]  # text features, a label that may be text, and the group
    label: int | None
    weight: int | None = None
    group: int | None = None
    init_scores: tuple[int, ...] = ()
    kept: dict[str, int] = dataclasses.field(default_factory=dict)  # by name; the id is among them
    id_name: str | None = None

    def with_text(self, columns: Collection[int]) -> Self:
        """These roles, once some of the features' columns have turned out to hold text."""
        is_text = np.isin(self.columns, list(columns))
        as_text = self.as_text | set(self.columns[is_text].tolist())
        return dataclasses.replace(self, categorical=self.categorical | is_text, as_text=as_text)


def expect_header(params: Params) -> bool | None:
    """`header`, which a column given by name implies."""
    texts = [getattr(params, name) for name in COLUMN_PARAMETERS]
    if params.header is None and any(text.startswith(BY_NAME) and text != NO_LABEL for text in texts):
        return True
    return params.header


def assign_roles(source: Source, params: Params, feature_names: Sequence[str] | None) -> ColumnRoles:
    roles = find_roles(source, params, feature_names)
    if len(roles.features) == 0:
        raise InputError(f"{source.schema.origin} has no column that is left to be a feature")
    return roles


def find_roles(source: Source, params: Params, feature_names: Sequence[str] | None) -> ColumnRoles:
    """As `assign_roles`, but there may be no feature to read."""
    schema, kinds = source.schema, kinds_of(source.schema)
    label = _find_label(schema, params, default=0 if source.is_files else None)
    kept, id_name = _find_kept(schema, params, label)
    slots = columns_without(schema.width, label, *kept.values())
    aliases = _spread_names(schema, slots, feature_names)
    if aliases is not None or schema.names is not None:
        names = [(aliases or schema.names or ())[column] for column in slots.tolist()]
    else:
        names = [default_name(feature) for feature in range(len(slots))]

    weight, group, scores, ignored, declared = (
        find_columns(schema, name, getattr(params, name), label, aliases=aliases) for name in COLUMN_PARAMETERS[1:6]
    )
    unread = weight + group + scores + ignored
    if label is not None and not params.label_column and label in [*unread, kept.get(id_name or "")]:
        raise ParameterError(
            f"{schema.describe(0)} of {schema.origin} has another role, but as the first column it is also the label; "
            "name the label with label=NAME, or give label=none"
        )
    features = np.flatnonzero(~np.isin(slots, unread))
    columns = slots[features]
    for column, conflict in source.conflicts.items():
        if column == label or (column in columns and column not in declared):
            raise InputError(
                f"{conflict}; give the column one type in all files, or name it in categorical_feature or ignore_column"
            )
    is_text = kinds[columns] == ColumnKind.TEXT
    as_text = {*columns[is_text].tolist(), *group, *_text_label(schema, label)}
    roles = ColumnRoles(
        names,
        features,
        columns,
        is_text | np.isin(columns, declared),
        frozenset(as_text),
        label,
        _only(weight),
        _only(group),
        tuple(scores),
        kept,
        id_name,
    )
    return _checked(schema, roles)


def match_roles(source: Source, params: Params, feature_names: Sequence[str] | None, reference: Store) -> ColumnRoles:
    """The roles that give a source the features of `reference`. Features of one bin need no column.

    The weight, group, initial scores and kept columns are those of the reference, where the source has them.
    """
    schema, table, recorded = source.schema, reference.features, reference.binning
    names = table.names
    by_name = schema.names is not None and has_own_names(names) and feature_names is None
    if params.label_column:
        label = _find_label(schema, params, default=None)
    elif source.is_files or recorded.get("label_column"):
        label = _label_by_name(source, params, reference) if by_name else _label_by_width(schema, params, reference)
    else:
        label = None
    kept, id_name = _find_kept(schema, params, label)
    if not kept or schema.names is not None:
        kept = {
            name: column
            for name, column in _inherit_kept(schema, label, reference).items()
            if column not in kept.values()
        } | kept
    id_name = id_name or (recorded.get("id_column") if recorded.get("id_column") in kept else None)

    slots = columns_without(schema.width, label, *kept.values())
    aliases = _spread_names(schema, slots, feature_names)
    features = np.flatnonzero(table.num_bins > 1)
    if by_name or (aliases is not None and has_own_names(names)):
        slots = _match_by_name(schema.origin, aliases or schema.names or (), names, features, "the reference")
    elif len(slots) != len(names):
        beside = "" if label is None else " beside the label"
        raise InputError(
            f"{schema.origin} has {len(slots)} columns{beside}, but the reference has {len(names)} features"
        )

    def find(parameter: str) -> list[int]:
        if text := getattr(params, parameter):
            return find_columns(schema, parameter, text, label, aliases=aliases)
        columns = slots[recorded.get("role_features", {}).get(parameter, [])].tolist()
        return [] if ABSENT in columns or params.label_column == NO_LABEL else columns

    weight, group, scores = map(find, COLUMN_PARAMETERS[1:4])
    named = [feature for feature, values in table.categories.items() if values and isinstance(values[0], str)]
    as_text = {*slots[named].tolist(), *group, *_text_label(schema, label)} - {ABSENT}
    if label is not None and recorded.get("label_classes"):
        as_text.add(label)
    roles = ColumnRoles(
        names,
        features,
        slots[features],
        table.categorical[features],
        frozenset(as_text),
        label,
        _only(weight),
        _only(group),
        tuple(scores),
        kept,
        id_name,
    )
    return _checked(schema, roles)


def find_model_columns(
    source: Source, params: Params, names: Sequence[str], used: np.ndarray, label_index: int
) -> np.ndarray:
    """The source's column for each used feature of a model."""
    schema = source.schema
    if schema.names is not None and has_own_names(names):
        return _match_by_name(schema.origin, schema.names, names, used, "the model")[used]
    label = _label_beside_model(source, params, len(names), label_index)
    slots = columns_without(schema.width, label, *_find_kept(schema, params, label)[0].values())
    if len(slots) == len(names):
        return slots[used]
    problem = f"{schema.origin} has {schema.width} columns, but the model has {len(names)} features"
    if len(slots) < len(names) and (absent := used[used >= len(slots)]).size:
        problem += f", and uses {quote(names[absent[0]])} (number {absent[0]}, counting from 0)"
    elif source.is_files:
        problem += "; name the columns that are neither the label nor features in id_column or keep_columns"
    raise InputError(problem)


def find_id_column(source: Source, params: Params, features: int, label_index: int) -> tuple[str, int] | None:
    """The name and the source's column of `id_column`, in data for a model with this many features."""
    if not params.id_column:
        return None
    label = _label_beside_model(source, params, features, label_index)
    kept, id_name = _find_kept(source.schema, params.updated({"keep_columns": ""}), label)
    assert id_name is not None
    return id_name, kept[id_name]


def kinds_of(schema: Schema) -> np.ndarray:
    return np.full(schema.width, ColumnKind.NUMBER, np.uint8) if schema.kinds is None else schema.kinds


def _only(columns: Sequence[int]) -> int | None:
    return columns[0] if columns else None


def _text_label(schema: Schema, label: int | None) -> list[int]:
    return [label] if label is not None and kinds_of(schema)[label] in (ColumnKind.TEXT, ColumnKind.EMPTY) else []


def _checked(schema: Schema, roles: ColumnRoles) -> ColumnRoles:
    beside = [column for column in (roles.label, roles.weight, roles.group, *roles.init_scores) if column is not None]
    read = np.concatenate([roles.columns, np.array(beside, np.int64)])
    for column in read[kinds_of(schema)[read] == ColumnKind.UNREADABLE][:1].tolist():
        raise InputError(
            f"{schema.origin}: {schema.describe(column)} holds neither numbers, dates nor text; "
            "convert it, or name it in ignore_column or keep_columns"
        )
    for column in roles.as_text.intersection([roles.weight, *roles.init_scores]):
        raise ParameterError(f"{schema.describe(column)} cannot be both text or query ids, and weights or scores")
    return roles


def _find_label(schema: Schema, params: Params, default: int | None) -> int | None:
    if params.label_column == NO_LABEL:
        if "none" in (schema.names or ()):
            raise ParameterError(f"label=none is ambiguous: {schema.origin} has a column of that name; give its number")
        return None
    return find_columns(schema, "label_column", params.label_column, None)[0] if params.label_column else default


def _find_kept(schema: Schema, params: Params, label: int | None) -> tuple[dict[str, int], str | None]:
    """The kept columns by name, and the id's name. Without a header they are `id`, and `kept_` and the number given."""
    ids = find_columns(schema, "id_column", params.id_column, label)
    others = [
        column for column in find_columns(schema, "keep_columns", params.keep_columns, label) if column not in ids
    ]
    if schema.names is not None:
        kept = {schema.names[column]: column for column in ids + others}
    else:
        kept = dict(zip(["id"], ids, strict=False)) | {f"kept_{number_of(column, label)}": column for column in others}
    return kept, next(iter(kept)) if ids else None


def number_of(column: int, label: int | None) -> int:
    """A column's number in a parameter, which does not count the label."""
    return column - (label is not None and label < column)


def _count_kept(schema: Schema, params: Params) -> int:
    """Known before it is known whether there is a label: numbers are read as if there were none."""
    return len(_find_kept(schema, params, None)[0])


def _spread_names(schema: Schema, slots: np.ndarray, feature_names: Sequence[str] | None) -> list[str] | None:
    """The user's own feature names by source column, with an empty one for the other columns."""
    if feature_names is None:
        return None
    if len(feature_names) != len(slots):
        raise InputError(f"feature_name has {len(feature_names)} names, but the data has {len(slots)} features")
    by_column = dict(zip(slots.tolist(), Schema.named("feature_name", feature_names).names or (), strict=True))
    return [by_column.get(column, "") for column in range(schema.width)]


def _label_by_name(source: Source, params: Params, reference: Store) -> int | None:
    """The label of data that comes with a reference and without `label=`."""
    schema, label_name = source.schema, reference.binning.get("label_name")
    assert schema.names is not None
    known = [*reference.features.names, *(name for name in reference.kept_names if name != label_name)]
    found = match_names([*known, *([label_name] if label_name else [])], schema.names)
    if label_name and found[-1] != ABSENT:
        return int(found[-1])
    others = np.setdiff1d(np.arange(schema.width), [*found, *_find_kept(schema, params, None)[0].values()])
    if len(others) and source.is_files:
        raise InputError(
            f"{schema.origin} has a {schema.describe(int(others[0]))} that the reference lacks; "
            "say which column is the label with label=NAME, or give label=none"
        )
    return None


def _label_by_width(schema: Schema, params: Params, reference: Store) -> int | None:
    """The same where columns go by position: the label is the one column too many."""
    recorded, spare = reference.binning, schema.width - len(reference.features)
    label = min(int(recorded.get("label_index", 0)), schema.width - 1)
    if given := _count_kept(schema, params):
        return label if spare == given + 1 else None
    kept = len(recorded.get("kept_numbers", {}))
    if spare == kept == 1:
        if "label" in reference.columns and schema.names is None:
            raise InputError(
                f"{schema.origin} has one column beside the features, which may be the label or the reference's kept "
                f"column; give label={label} or label=none"
            )
        return None if _inherit_kept(schema, None, reference) else label
    return label if spare in (1, kept + 1) else None


def _inherit_kept(schema: Schema, label: int | None, reference: Store) -> dict[str, int]:
    if schema.names is not None:
        found = match_names([*reference.kept_names, *reference.features.names], schema.names).tolist()
        return {name: column for name, column in zip(reference.kept_names, found, strict=False) if column != ABSENT}
    numbers: Mapping[str, int] = reference.binning.get("kept_numbers", {})
    columns = columns_without(schema.width, label)
    if len(columns) != len(reference.features) + len(numbers):
        return {}
    return {name: int(columns[number]) for name, number in numbers.items()}


def _label_beside_model(source: Source, params: Params, features: int, label_index: int) -> int | None:
    """As in LightGBM, a file with one column too many still has its label."""
    schema = source.schema
    if schema.width != features + _count_kept(schema, params) + 1 or not (source.is_files or params.label_column):
        return None
    return _find_label(schema, params, default=min(label_index, schema.width - 1))


def _match_by_name(origin: str, given: Sequence[str], names: Sequence[str], used: np.ndarray, owner: str) -> np.ndarray:
    """The column of each of `names`. Only those that are not `used` may be ABSENT."""
    found = match_names(names, given)
    absent = used[found[used] == ABSENT]
    if len(absent):
        more = f" (nor {len(absent) - 1} more)" if len(absent) > 1 else ""
        raise InputError(f"{origin} has no column {quote(names[absent[0]])}{more}, which {owner} uses")
    return found
