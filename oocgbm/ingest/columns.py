"""Which columns of a source are the label, the weight and the features."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from oocgbm.errors import InputError, ParameterError
from oocgbm.ingest.source import Schema, Source, default_name, quote
from oocgbm.params import Params
from oocgbm_storage import Store

_BY_NAME = "name:"
_NO_LABEL = "name:none"


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """As in LightGBM, every column but the label has a place among the features, also the weight and ignored ones.

    Those are not read, and become features of one bin.
    """

    names: list[str]  # of all features
    features: np.ndarray  # the features that are read, ascending
    columns: np.ndarray  # the source's column for each of those
    label: int | None
    weight: int | None


def expect_header(params: Params) -> bool | None:
    """`header`, which a column given by name implies."""
    named = [text for text in (params.label_column, params.weight_column, params.ignore_column) if text != _NO_LABEL]
    if params.header is None and any(text.startswith(_BY_NAME) for text in named):
        return True
    return params.header


def assign_roles(source: Source, params: Params, feature_names: Sequence[str] | None) -> ColumnRoles:
    schema = source.schema
    label = _find_label(schema, params, default=0 if source.is_files else None)
    weight = _find_weight(schema, params, label)
    columns = _without(schema.width, label)
    if feature_names is not None:
        if len(feature_names) != len(columns):
            raise InputError(f"feature_name has {len(feature_names)} names, but the data has {len(columns)} features")
        names = Schema.named("feature_name", feature_names).names or []
    elif schema.names is None:
        names = [default_name(feature) for feature in range(len(columns))]
    else:
        names = [name for column, name in enumerate(schema.names) if column != label]
    unread = _find_columns(schema, "ignore_column", params.ignore_column, label) + ([] if weight is None else [weight])
    features = np.flatnonzero(~np.isin(columns, unread))
    if len(features) == 0:
        raise InputError(f"{schema.origin} has no column that is left to be a feature")
    return ColumnRoles(names, features, columns[features], label, weight)


def match_roles(source: Source, params: Params, feature_names: Sequence[str] | None, reference: Store) -> ColumnRoles:
    """The roles that give a source the features of `reference`. Features of one bin need no column."""
    schema, names = source.schema, reference.features.names
    owner = "the reference"
    label = _find_label(schema, params, default=None) if params.label_column else _guess_label(source, reference)
    weight = _find_weight(schema, params, label)
    if feature_names is not None:
        given = assign_roles(source, params, feature_names).names
        if label is not None and len(given) < schema.width:
            given.insert(label, "")
        schema = Schema.named(schema.origin, given)
    features = np.flatnonzero(reference.features.num_bins > 1)
    if _can_match_by_name(schema, names):
        columns = _match_by_name(schema, names, features, owner)
    else:
        columns = _without(schema.width, label)
        if len(columns) != len(names):
            beside = "" if label is None else " beside the label"
            raise InputError(
                f"{schema.origin} has {len(columns)} columns{beside}, but {owner} has {len(names)} features"
            )
        columns = columns[features]
    return ColumnRoles(names, features, columns, label, weight)


def find_model_columns(
    source: Source, params: Params, names: Sequence[str], used: np.ndarray, label_index: int
) -> np.ndarray:
    """The source's column for each used feature of a model."""
    schema = source.schema
    if _can_match_by_name(schema, names):
        return _match_by_name(schema, names, used, "the model")
    if schema.width == len(names):
        return used
    if schema.width == len(names) + 1 and (source.is_files or params.label_column):
        label = _find_label(schema, params, default=min(label_index, len(names)))
        if label is not None:
            return _without(schema.width, label)[used]
    problem = f"{schema.origin} has {schema.width} columns, but the model has {len(names)} features"
    if schema.width < len(names) and (absent := used[used >= schema.width]).size:
        problem += f", and uses {quote(names[absent[0]])} (number {absent[0]}, counting from 0)"
    raise InputError(problem)


def _without(width: int, label: int | None) -> np.ndarray:
    return np.arange(width) if label is None else np.delete(np.arange(width), label)


def _find_label(schema: Schema, params: Params, default: int | None) -> int | None:
    if params.label_column == _NO_LABEL:
        if "none" in (schema.names or ()):
            raise ParameterError(f"label=none is ambiguous: {schema.origin} has a column of that name; give its number")
        return None
    return _find_columns(schema, "label_column", params.label_column, None)[0] if params.label_column else default


def _find_weight(schema: Schema, params: Params, label: int | None) -> int | None:
    return _find_columns(schema, "weight_column", params.weight_column, label)[0] if params.weight_column else None


def _guess_label(source: Source, reference: Store) -> int | None:
    """The label of data that comes with a reference and without `label=`: the one column too many."""
    schema, names = source.schema, reference.features.names
    if not source.is_files and not reference.binning.get("label_column"):
        return None
    if not _can_match_by_name(schema, names):
        return int(reference.binning.get("label_index", 0)) if schema.width == len(names) + 1 else None
    assert schema.names is not None
    known = set(names)
    others = {name: column for column, name in enumerate(schema.names) if name not in known}
    label_name = reference.binning.get("label_name")
    if label_name in others:
        return others[label_name]
    if others and source.is_files:
        raise InputError(
            f"{schema.origin} has a column {quote(next(iter(others)))} that the reference lacks; "
            "say which column is the label with label=NAME, or give label=none"
        )
    return None


def _find_columns(schema: Schema, parameter: str, text: str, label: int | None) -> list[int]:
    """Reads `0,2` or `name:a,b`. Numbers do not count the label."""
    if not text.startswith(_BY_NAME):
        columns = _without(schema.width, label)
        numbers = [int(word) for word in text.split(",") if word]
        if numbers and max(numbers) >= len(columns):
            beside = "" if label is None else " beside the label"
            raise ParameterError(
                f"{parameter}={max(numbers)} counts from 0, but {schema.origin} has only {len(columns)} columns{beside}"
            )
        return [int(columns[number]) for number in numbers]
    text = text.removeprefix(_BY_NAME)
    if schema.names is None:
        raise ParameterError(f"{parameter} names {quote(text)}, but {schema.origin} has no column names")
    positions = {name: column for column, name in enumerate(schema.names)}
    wanted = text.split(",") if parameter == "ignore_column" and text not in positions else [text]
    for name in wanted:
        if name not in positions:
            near = [other for other in positions if other.casefold() == name.strip().casefold()]
            hint = f"; did you mean {quote(near[0])}?" if near else f"; its first is {quote(schema.names[0])}"
            raise ParameterError(f"{parameter}: {schema.origin} has no column {quote(name)}{hint}")
    return [positions[name] for name in wanted]


def _can_match_by_name(schema: Schema, names: Sequence[str]) -> bool:
    return schema.names is not None and any(name != default_name(index) for index, name in enumerate(names))


def _match_by_name(schema: Schema, names: Sequence[str], features: np.ndarray, owner: str) -> np.ndarray:
    assert schema.names is not None
    # LightGBM's models have underscores where their data had spaces.
    known = set(names)
    positions = {name.replace(" ", "_"): column for column, name in enumerate(schema.names) if name not in known}
    positions |= {name: column for column, name in enumerate(schema.names)}
    absent = [names[feature] for feature in features if names[feature] not in positions]
    if absent:
        more = f" (nor {len(absent) - 1} more)" if len(absent) > 1 else ""
        raise InputError(f"{schema.origin} has no column {quote(absent[0])}{more}, which {owner} uses")
    return np.array([positions[names[feature]] for feature in features], np.int64)
