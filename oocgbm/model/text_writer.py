"""Writes a model as LightGBM's text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import Tree
from oocgbm.model.written_names import written_names
from oocgbm_storage.names import RUN_LENGTH, Names

_LARGEST_COUNT = 2**31 - 1
# LightGBM turns parameter values into JSON without escaping them.
_UNSAFE_IN_PARAMETER = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"\\]')


def model_text(model: Model, importance_type: str = "split") -> str:
    return "".join(_sections(model, importance_type))


def write_model(model: Model, path: Path, importance_type: str = "split") -> None:
    # The bytes must match tree_sizes, so line ends are not translated.
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(_sections(model, importance_type))


def _sections(model: Model, importance_type: str) -> Iterator[str]:
    importance = model.feature_importance(importance_type)
    original_names = Names.of(model.feature_names)
    names, changed = written_names(original_names)
    trees = [f"Tree={index}\n{_tree_text(tree)}\n\n" for index, tree in enumerate(model.trees)]

    yield "tree\nversion=v4\n"
    yield f"num_class={model.trees_per_round}\nnum_tree_per_iteration={model.trees_per_round}\n"
    yield f"label_index={model.label_index}\n"
    if record := model.column_record.to_json():
        yield f"column_record={_header_json(record)}\n"
    yield f"max_feature_idx={len(names) - 1}\n"
    if model.objective:
        yield f"objective={model.lightgbm_objective}\n"
    if model.objective != model.lightgbm_objective:
        yield f"trained_objective={model.objective}\n"
    if model.average_output:
        yield "average_output\n"
    yield from _long_line("feature_names", names)
    yield from _original_names(original_names, changed)
    optional = {
        "column_names": _header_json(model.column_names),
        "pandas_features": " ".join(map(str, model.pandas_features)),
        "category_names": _header_json(model.categories),
        "label_classes": _header_json(model.label_classes),
        "text_options": _header_json(model.text_options),
        "monotone_constraints": model.monotone_constraints,
    }
    yield from (f"{key}={value}\n" for key, value in optional.items() if value)
    yield from _long_line("feature_infos", model.feature_infos)
    yield f"tree_sizes={' '.join(str(len(tree)) for tree in trees)}\n\n"
    yield from trees
    yield "end of trees\n\nfeature_importances:\n"
    listed = np.flatnonzero(importance >= 1)
    whole = np.floor(importance[listed])
    order = np.argsort(-whole, kind="stable")
    yield from (f"{name}={value:.0f}\n" for name, value in zip(names.take(listed[order]), whole[order], strict=True))
    if model.parameters:
        yield "\nparameters:\n"
        for name, value in model.parameters.items():
            yield f"[{name}: {_UNSAFE_IN_PARAMETER.sub('_', value)}]\n"
        yield "\nend of parameters\n"
    yield f"\npandas_categorical:{model.pandas_categorical}\n"


def _long_line(key: str, words: Iterable[str]) -> Iterator[str]:
    """Yield the line `key=words` in parts, so that few of the words are in memory at once."""
    yield f"{key}="
    remaining, space = iter(words), ""
    while run := list(itertools.islice(remaining, RUN_LENGTH)):
        yield space + " ".join(run)
        space = " "
    yield "\n"


def _original_names(names: Names, changed: np.ndarray) -> Iterator[str]:
    """Yield the line `original_feature_names`, which has the `names` with the indices `changed`, in parts."""
    for start in range(0, len(changed), RUN_LENGTH):
        indices = changed[start : start + RUN_LENGTH]
        members = _header_json(dict(zip(indices.tolist(), names.take(indices), strict=True)))[1:-1]
        yield ("," if start else "original_feature_names={") + members
    if len(changed):
        yield "}\n"


def _header_json(value: object) -> str:
    """Return `value` as JSON, or "" if empty. "=" is escaped, since LightGBM allows only one in a header line."""
    return json.dumps(value, separators=(",", ":")).replace("=", r"\u003d") if value else ""


def _tree_text(tree: Tree) -> str:
    too_many_rows = int(tree.leaf_count.sum()) > _LARGEST_COUNT
    leaf_count = _scale_counts(tree.leaf_count) if too_many_rows else tree.leaf_count
    internal_count = tree.sum_below_splits(leaf_count) if too_many_rows else tree.internal_count
    lines = [
        f"num_leaves={tree.num_leaves}",
        f"num_cat={0 if tree.cat_boundaries is None else len(tree.cat_boundaries) - 1}",
        _line("split_feature", "%d", tree.split_feature),
        _line("split_gain", "%g", tree.split_gain),
        _line("threshold", "%.17g", tree.threshold),
        _line("decision_type", "%d", tree.decision_type),
        _line("left_child", "%d", tree.left_child),
        _line("right_child", "%d", tree.right_child),
        _line("leaf_value", "%.17g", tree.leaf_value),
        _line("leaf_weight", "%.17g", tree.leaf_weight if tree.num_leaves > 1 else np.empty(0)),
        _line("leaf_count", "%d", leaf_count),
        _line("internal_value", "%g", tree.internal_value),
        _line("internal_weight", "%g", tree.internal_weight),
        _line("internal_count", "%d", internal_count),
    ]
    if tree.cat_boundaries is not None and tree.cat_threshold is not None:
        lines += [_line("cat_boundaries", "%d", tree.cat_boundaries), _line("cat_threshold", "%d", tree.cat_threshold)]
    lines += ["is_linear=0", f"shrinkage={tree.shrinkage:g}"]
    if too_many_rows:
        lines.append(_line("leaf_rows", "%d", tree.leaf_count))
    return "\n".join(lines) + "\n"


def _line(name: str, number_format: str, values: np.ndarray) -> str:
    return f"{name}=" + " ".join([number_format] * len(values)) % tuple(values.tolist())


def _scale_counts(counts: np.ndarray) -> np.ndarray:
    """Divide counts by the least power of two that fits their total in int32, rounding up so that none is zero."""
    while counts.sum() > _LARGEST_COUNT:
        counts = np.maximum((counts + 1) // 2, 1)
    return counts
